"""The helpers in nanotron's `tests/helpers` that its data-parallel tests use."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from lockstep.comm import loopback
from lockstep.compat.nanotron.distributed import get_rank
from lockstep.compat.nanotron.parallel import ParallelContext
from lockstep.compat.nanotron.utils import find_free_port

__all__ = [
    "assert_fail_except_rank_with",
    "assert_fail_with",
    "available_gpus",
    "init_distributed",
    "rerun_if_address_is_in_use",
]

Function = Callable[..., Any]
_BUSY = re.compile("address already in use|EADDRINUSE", re.IGNORECASE)


def available_gpus() -> int:
    """The number of GPUs, real or emulated."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def init_distributed(tp: int, dp: int, pp: int) -> Callable[[Function], Function]:
    """`init_distributed(...)(func)(**kwargs)` runs `func(context, **kwargs)` on new ranks."""

    def decorate(func: Function) -> Function:
        def run(**kwargs: Any) -> None:
            mp.spawn(_run_rank, (find_free_port(), tp, dp, pp, func, kwargs), nprocs=tp * dp * pp)

        return run

    return decorate


def _run_rank(
    rank: int, port: int, tp: int, dp: int, pp: int, func: Function, kwargs: dict[str, Any]
) -> None:
    size = tp * dp * pp
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR=loopback.ADDRESS, MASTER_PORT=str(port))
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # Rank 0 serves the store here.
    func(ParallelContext(tp, pp, dp), **kwargs)


def rerun_if_address_is_in_use(max_try: int = 500) -> Callable[[Function], Function]:
    """Run the decorated test again if another process took its port, up to `max_try` times."""
    if max_try < 1:
        raise ValueError(f"max_try must be 1 or more, but got {max_try}.")

    def decorate(test: Function) -> Function:
        @functools.wraps(test)
        def run(*args: Any, **kwargs: Any) -> Any:
            for _ in range(max_try - 1):
                try:
                    return test(*args, **kwargs)
                except mp.ProcessRaisedException as error:
                    if not _BUSY.search(str(error)):
                        raise
            return test(*args, **kwargs)

        return run

    return decorate


@contextmanager
def assert_fail_with(
    exception_class: type[BaseException], error_msg: str | None = None
) -> Iterator[None]:
    """The body must raise `exception_class`, with exactly `error_msg` if that is given."""
    try:
        yield
    except exception_class as error:
        if error_msg is not None and str(error) != error_msg:
            raise AssertionError(
                f"expected the message {error_msg!r}, got {str(error)!r}"
            ) from error
    except Exception as error:
        raise AssertionError(f"expected {exception_class.__name__}, got {error!r}") from error
    else:
        raise AssertionError(f"expected {exception_class.__name__}, but nothing was raised")


@contextmanager
def assert_fail_except_rank_with(
    exception_class: type[BaseException],
    rank_exception: int,
    pg: dist.ProcessGroup,
    error_msg: str | None = None,
) -> Iterator[None]:
    """As `assert_fail_with`, except on rank `rank_exception` of `pg`, which must not raise."""
    if get_rank(pg) != rank_exception:
        with assert_fail_with(exception_class, error_msg):
            yield
        return
    try:
        yield
    except Exception as error:
        raise AssertionError(f"rank {rank_exception} should not raise, got {error!r}") from error
