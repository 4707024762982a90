"""Where the ranks run, and at which of its addresses each can be reached."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import psutil
import torch.distributed as dist

from lockstep.comm import loopback, rendezvous

INTERFACE = "GLOO_SOCKET_IFNAME"


@dataclass
class Host:
    """What a rank says of where it runs."""

    host: str
    pid: int
    kernel: str  # Equal for ranks on one computer, in whatever containers.
    machine: str  # Equal for ranks that also share a network and a process table.
    address: str = loopback.ADDRESS  # Its end of the route to the store.
    gpu: str = ""  # The PCI address of its GPU.


def this_host() -> Host:
    kernel = machine = name = socket.gethostname()
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        kernel = f"{name} {boot.read().strip()}"
        machine = " ".join([kernel, *(os.readlink(f"/proc/self/ns/{n}") for n in ("net", "pid"))])
    return Host(name, os.getpid(), kernel, machine)


def introduce(
    store: dist.Store, rank: int, ranks: Sequence[int], what: str, patience: float, gpu: str = ""
) -> tuple[dist.Store, list[Host]]:
    """Wait for `ranks`. Returns an empty part of `store`, and where each of them runs."""
    own, server = this_host(), store
    while isinstance(server, dist.PrefixStore):
        server = server.underlying_store
    own.gpu = gpu
    if len(ranks) > 1:
        own.address = address_towards(
            server.host if isinstance(server, dist.TCPStore) else own.host
        )
    store, found = rendezvous.all_gather(store, rank, ranks, what, patience, astuple(own))
    return store, [Host(*fields) for fields in found]


def are_one_machine(hosts: Sequence[Host]) -> bool:
    return len({host.machine for host in hosts}) == 1


def listening_address(hosts: Sequence[Host], rank: int) -> str:
    """The address at which `rank` should wait for the others to connect."""
    if are_one_machine(hosts):
        return loopback.ADDRESS
    # The store's own host may know it as localhost, or by a name that stands for 127.0.1.1.
    outside = (host.address for host in (hosts[rank], *hosts) if not is_loopback(host.address))
    return address_towards(next(outside, loopback.ADDRESS))


def address_towards(host: str) -> str:
    """This machine's end of its route to `host`, or loopback if it has none."""
    with contextlib.suppress(OSError, UnicodeError):
        # Sorted, so that hosts which have both kinds of address all take IPv4.
        for family, kind, _, _, target in sorted(socket.getaddrinfo(host, 1, 0, socket.SOCK_DGRAM)):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # For UDP this only looks up the route.
                return str(probe.getsockname()[0])
    return loopback.ADDRESS


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interface_settings(hosts: Sequence[Host], rank: int) -> dict[str, str]:
    """The variables that have torch's own groups listen there too, less those that are set."""
    if are_one_machine(hosts):
        return loopback.interface_settings()
    address = listening_address(hosts, rank)
    for name, entries in psutil.net_if_addrs().items():
        if INTERFACE not in os.environ and any(entry.address == address for entry in entries):
            return {INTERFACE: name}
    return {}
