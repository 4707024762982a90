"""How the ranks of a single host find each other."""

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
    rendezvous_handler_registry,
)

from lockstep.comm import loopback
from lockstep.errors import LockstepError

BACKEND = "lockstep-loopback"


class LoopbackRendezvous(RendezvousHandler):
    """Serves a store on loopback, a new one for each restart so that no stale key is read."""

    def __init__(self, parameters: RendezvousParameters) -> None:
        self._run_id = parameters.run_id
        self._port = parameters.get_as_int("port") or 0
        self._store: dist.TCPStore | None = None

    def next_rendezvous(self) -> RendezvousInfo:
        self._store = None  # Frees the port, if the user chose one.
        try:
            self._store = loopback.serve_store(self._port)
        except (OSError, OverflowError) as error:
            raise LockstepError(
                f"cannot listen on port {self._port} ({error}). "
                "Leave out --master-port to use a free one."
            ) from None
        address = RendezvousStoreInfo(loopback.ADDRESS, self._store.port)
        # The agent has no other agent to talk to, and must not keep the ranks' store alive.
        return RendezvousInfo(dist.HashStore(), 0, 1, address)

    @property
    def use_agent_store(self) -> bool:
        return True

    def get_backend(self) -> str:
        return BACKEND

    def get_run_id(self) -> str:
        return self._run_id

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        """No other host could join anyway."""

    def shutdown(self) -> bool:
        self._store = None
        return True


rendezvous_handler_registry.register(BACKEND, LoopbackRendezvous)
