"""Making room for the sockets and files that a large job keeps open."""

import resource

import psutil

from lockstep.errors import LockstepError

_SPARE = 16


def room(count: int) -> int:
    """How many of `count` more descriptors may be opened, once the soft limit has been raised."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    taken = psutil.Process().num_fds() + _SPARE
    # Twice as many, so that the rest of the program is not left with nothing.
    if 0 <= soft < (wanted := 2 * (taken + count)):
        soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return count if soft == resource.RLIM_INFINITY else min(count, soft - taken)


def reserve(count: int, ranks: int) -> None:
    """Raise unless the `count` descriptors that a group of `ranks` needs here can be opened."""
    if (short := count - room(count)) > 0:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        raise LockstepError(
            f"among {ranks} ranks this process needs {limit + short} file descriptors, but may "
            f"have only {limit}. Raise the hard limit: `ulimit -n`, or `--ulimit nofile` in Docker."
        )
