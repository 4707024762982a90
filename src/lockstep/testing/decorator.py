"""`on_ranks`: a pytest test whose body runs on every rank of a grid."""

import functools
import importlib
import inspect
import itertools
import pickle
import sys
import unittest
import warnings
from collections.abc import Callable, ItemsView, Iterator, Sequence, ValuesView
from typing import Any, NamedTuple, cast

import pytest

from lockstep.comm.grid import ParallelContext
from lockstep.launch.pool import WorkerPool
from lockstep.testing import ranks
from lockstep.testing.ranks import Outcome
from lockstep.testing.worker import Grid

_GRACE_SECONDS = 2  # After one rank fails, for the others to fail in their own words.
# By size too: Hypothesis draws the same examples only on ranks that have the same modules loaded.
_pools: dict[tuple[int, str], WorkerPool] = {}


class _Parameter(NamedTuple):
    """Stands for a parametrized value that cannot be pickled. Each rank has its own copy."""

    position: int


class _Verdict(Exception):
    """Carries `pytest.skip` or `pytest.xfail`, which cannot be pickled, out of a rank."""


def on_ranks(
    n: int | Sequence[int] | None = None,
    *,
    dp: int | None = None,
    tp: int = 1,
    pp: int = 1,
    device: str | Sequence[str] = "cpu",
    timeout: float = 120,
    group_timeout: float = 60,
    fresh: bool = False,
) -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """Run the decorated test on each rank, with that rank's `ParallelContext` as `ctx`.

    Args:
        n: The number of ranks, or several numbers for one test each. By default dp x tp x pp.
        dp: The data-parallel size, as another way to give `n`.
        tp: As in `lockstep.init`.
        pp: As in `lockstep.init`.
        device: "cpu", "cuda", or a list for one test each. "cuda" marks the test `gpu`.
        timeout: Seconds after which the test fails and shows where each rank is.
        group_timeout: The process group's time-out, in seconds.
        fresh: Use new processes and end them afterwards, for a test that changes global state.
    """
    if callable(n) or (n is None and (dp, tp, pp) == (None, 1, 1)):
        raise TypeError("on_ranks needs the number of ranks, as in @on_ranks(2).")
    if n is not None and dp is not None:
        raise TypeError("Give on_ranks either the number of ranks or dp, not both.")
    if n is None:
        n = (1 if dp is None else dp) * tp * pp
    sizes = n if isinstance(n, Sequence) else [n]
    devices = [device] if isinstance(device, str) else device
    cases = []
    for kind, size in itertools.product(devices, sizes):
        grid = Grid(size, kind, tp, pp)
        ranks.check_grid(grid)
        marks = [pytest.mark.gpu] if kind == "cuda" else []
        cases.append(pytest.param(grid, id=f"{size}x{kind}", marks=marks))

    def decorate(function: Callable[..., Any]) -> Callable[..., None]:
        if "ctx" not in inspect.signature(function).parameters:
            raise TypeError(f"{function.__name__} runs on ranks, so it must take a `ctx` argument.")
        # Hypothesis's @given renames a function, and keeps the original here.
        path = getattr(getattr(function, "hypothesis", None), "inner_test", function).__qualname__
        if "<locals>" in path:
            raise TypeError(f"Ranks cannot import {path}. Move it out of the function.")
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise TypeError(f"on_ranks needs a plain function, which {function.__name__} is not.")

        # Only the marks are taken over: other plugins must not think that the body runs here.
        @functools.wraps(function, updated=())
        def test(*args: Any, ctx: Grid, **kwargs: Any) -> None:
            __tracebackhide__ = True
            sent = {name: _portable(name, value, test) for name, value in kwargs.items()}
            call = pickle.dumps((_call, (function.__module__, path, args, sent, _filters())))
            pool = ranks.start_pool(ctx) if fresh else _shared_pool(ctx)
            try:
                module = ranks.module_under_pytest(function)
                outcomes = ranks.run_call(
                    pool, call, module, ctx, group_timeout, timeout, grace=_GRACE_SECONDS
                )
            finally:
                if fresh:
                    pool.close(ranks.EXIT_SECONDS)
            _check_outcomes(outcomes, timeout)

        vars(test).update(rank_body=function, pytestmark=list(getattr(function, "pytestmark", [])))
        vars(test)["patchings"] = getattr(function, "patchings", None)  # They are no fixtures.
        return pytest.mark.parametrize("ctx", cases)(test)

    return decorate


def _shared_pool(grid: Grid) -> WorkerPool:
    key = grid.world_size, grid.device
    if key in _pools and not _pools[key].alive:
        _pools.pop(key).close(ranks.EXIT_SECONDS)
    if key not in _pools:
        _pools[key] = ranks.start_pool(grid)
    return _pools[key]


def _parameters(test: Callable[..., Any]) -> Iterator[object]:
    """Every value in the `parametrize` marks of `test`, in an order that all processes share."""

    def walk(value: object) -> Iterator[object]:
        yield value
        if isinstance(value, list | tuple | ValuesView | ItemsView):
            for item in value:
                yield from walk(item)
        elif isinstance(value, type(pytest.param())):
            yield from walk(value.values)

    for mark in getattr(test, "pytestmark", []):
        if mark.name == "parametrize":
            yield from walk([*mark.args, *mark.kwargs.values()])


def _portable(name: str, value: object, test: Callable[..., Any]) -> object:
    __tracebackhide__ = True
    try:
        pickle.dumps(value)
    except Exception as error:
        for position, known in enumerate(_parameters(test)):
            if known is value:
                return _Parameter(position)
        raise TypeError(
            f"The argument {name!r} cannot be pickled, so it cannot be sent to the ranks: {error}. "
            "Make the object inside the test."
        ) from None
    if isinstance(value, pytest.MonkeyPatch | pytest.CaptureFixture):
        raise TypeError(
            f"The fixture {name!r} acts on pytest's process, not on the ranks. Inside the test, "
            "use pytest.MonkeyPatch.context() or contextlib.redirect_stdout()."
        )
    return value


def _filters() -> list[Any]:
    """This test's warning filters, if they can fail it. Loading them may import modules."""
    filters = [each for each in warnings.filters if "<locals>" not in repr(each[2])]
    return filters if any(action == "error" for action, *_ in filters) else []


def _call(
    ctx: ParallelContext,
    module: str,
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    filters: list[Any],
) -> None:
    """Run a test's body, on a rank."""
    test: Any = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    for key, value in kwargs.items():
        if isinstance(value, _Parameter):
            kwargs[key] = list(_parameters(test))[value.position]
    try:
        with warnings.catch_warnings():
            cast(list[Any], warnings.filters)[:0] = filters
            test.rank_body(*args, ctx=ctx, **kwargs)
    except (pytest.skip.Exception, unittest.SkipTest) as verdict:
        raise _Verdict("skip", str(verdict)) from None
    except pytest.xfail.Exception as verdict:
        raise _Verdict("xfail", verdict.msg) from None
    except pytest.fail.Exception as verdict:
        raise AssertionError(verdict.msg).with_traceback(verdict.__traceback__) from None


def _check_outcomes(outcomes: list[Outcome], timeout: float) -> None:
    __tracebackhide__ = True
    for outcome in outcomes:
        for line in outcome.output.splitlines():
            sys.stdout.write(f"[rank {outcome.rank}] {line}\n")
    failures = sorted((each for each in outcomes if not each.ok), key=lambda each: each.failed_at)
    if not failures:
        return
    # One rank's skip explains its peers' waits and lost connections, but no other failure.
    explained = all(
        each.hung or isinstance(each.error, _Verdict | RuntimeError) for each in failures
    )
    if isinstance(failures[0].error, _Verdict) and explained:
        action, reason = failures[0].error.args
        getattr(pytest, action)(reason)
    waited = f"after {timeout:g} s" if failures[0].hung else "when the test was stopped"
    pytest.fail("\n".join(_describe(each, waited) for each in failures), pytrace=False)


def _describe(outcome: Outcome, waited: str) -> str:
    if outcome.hung:
        headline = f"was still running {waited}"
    elif outcome.error is not None:
        headline = f"raised {type(outcome.error).__name__}"
    else:
        headline = f"died with exit code {outcome.exitcode}"
    return f"rank {outcome.rank} {headline}\n{outcome.traceback or ''}"
