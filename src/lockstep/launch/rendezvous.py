"""The store through which the ranks find each other, which is new for each attempt."""

import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import WorkerGroup
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
    rendezvous_handler_registry,
)
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from lockstep.comm import hosts, loopback

BACKEND = "lockstep-loopback"


class LoopbackRendezvous(RendezvousHandler):
    """Serves a store on loopback, a new one for each restart so that no stale key is read."""

    def __init__(self, parameters: RendezvousParameters) -> None:
        self._run_id = parameters.run_id
        self._port = parameters.get_as_int("port") or 0
        self._store: dist.TCPStore | None = None

    def next_rendezvous(self) -> RendezvousInfo:
        self._store = None  # Frees the port, if the user chose one.
        self._store = loopback.serve_store(self._port)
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


def replace_store(group: WorkerGroup, endpoint: str) -> dist.Store | None:
    """After a c10d rendezvous, give the ranks an empty store. Returns it where it is served.

    torch keeps one store through all attempts, and sends the ranks to its host by a name that other
    hosts may not know.
    """
    assert group.store is not None and group.group_rank is not None
    if not group.spec.rdzv_handler.use_agent_store:
        return None  # Rank 0 serves one.
    route = hosts.address_towards(parse_rendezvous_endpoint(endpoint, 0)[0])
    address = group.spec.local_addr or (group.master_addr if hosts.is_loopback(route) else route)
    store = None
    if group.group_rank == 0:
        store = dist.TCPStore(loopback.ADDRESS, 0, is_master=True, wait_for_workers=False)
    agents = dist.PrefixStore("lockstep", group.store)
    found = RendezvousStoreInfo.build(group.group_rank, agents, address, store.port if store else 0)
    group.master_addr, group.master_port = found.master_addr, found.master_port
    return store


rendezvous_handler_registry.register(BACKEND, LoopbackRendezvous)
