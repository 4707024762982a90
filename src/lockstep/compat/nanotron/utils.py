"""`nanotron.utils`."""

import random
import socket

from lockstep.comm import loopback
from lockstep.errors import LockstepError


def find_free_port(min_port: int = 2000, max_port: int = 65000) -> int:
    """A port in that range, ends included, on which nothing on this host is listening now."""
    ports = list(range(min_port, max_port + 1))
    random.Random().shuffle(ports)  # Not the global generator: tests seed it alike.
    for port in ports:
        with socket.socket() as probe:
            try:
                probe.bind((loopback.ADDRESS, port))
            except OSError:
                continue
        return port
    raise LockstepError(f"no port from {min_port} to {max_port} is free. Give a wider range.")
