"""Keeping a single-host run off the network."""

import os
import socket
from typing import Any

import torch.distributed as dist

from lockstep.errors import LockstepError

ADDRESS = "127.0.0.1"


def interface_settings() -> dict[str, str]:
    """The variables that keep Gloo and NCCL on loopback, less those that the user has set."""
    names = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    unset = [key for key in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if key not in os.environ]
    return dict.fromkeys(unset, names[0]) if names else {}


def serve_store(port: int = 0) -> dist.TCPStore:
    """Serve a store on loopback, on a free port by default, for as long as the result lives."""
    # Left to itself, TCPStore listens on every interface, whatever host it is given.
    try:
        listener = socket.create_server((ADDRESS, port), backlog=socket.SOMAXCONN)
    except (OSError, OverflowError) as error:
        raise LockstepError(
            f"cannot listen on port {port} ({error}). Choose another with --master-port or "
            "MASTER_PORT; `lockstep run` takes a free one by default."
        ) from None
    port = listener.getsockname()[1]
    # Multi-tenant, so that an `init_process_group` on this port finds it, and not a taken port.
    options: Any = {"multi_tenant": True, "master_listen_fd": listener.detach()}
    return dist.TCPStore(ADDRESS, port, is_master=True, wait_for_workers=False, **options)
