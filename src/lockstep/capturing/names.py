"""Which globals and attributes a piece of code can use, going by its bytecode."""

import dis
import functools
import inspect
import itertools
import types

# Methods that run without being named.
IMPLICIT = {"forward", "backward", "setup_context", "__call__", "__enter__", "__exit__"}


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[list[str], frozenset[str]]:
    """The globals and the attributes that `code` uses, with the functions that it defines."""
    found: dict[bool, set[str]] = {True: set(), False: set()}
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname:
            found[instruction.opname.endswith("_GLOBAL")].add(instruction.argval)
    if not found[True].isdisjoint(("getattr", "hasattr", "setattr")):
        found[False].update(value for value in code.co_consts if isinstance(value, str))
    for inner in filter(inspect.iscode, code.co_consts):
        found[True].update(names_in(inner)[0])
        found[False].update(names_in(inner)[1])
    return sorted(found[True]), frozenset(found[False])


@functools.lru_cache(maxsize=4096)
def _own_names_in(code: types.CodeType) -> set[str]:
    """The attributes that a method's `code` looks up on its first argument."""
    found, first = set(), code.co_varnames[:1]
    for before, instruction in itertools.pairwise(dis.get_instructions(code)):
        loaded = before.argval if isinstance(before.argval, tuple) else (before.argval,)
        on_first = before.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and loaded[-1:] == first
        if on_first and instruction.opcode in dis.hasname:
            found.add(instruction.argval)
    return found


def names_in_methods(kind: type, names: set[str]) -> set[str]:
    """The object's attributes that the methods with these `names` use, directly or not."""
    found: set[str] = set()
    waiting = names | IMPLICIT | {"__getitem__"}
    while waiting:
        members = (vars(base).get(name) for base in kind.__mro__ for name in waiting)
        functions = (m.fget if isinstance(m, property) else m for m in members)
        unwrapped = map(inspect.unwrap, filter(inspect.isfunction, functions))
        codes = [function.__code__ for function in unwrapped if inspect.isfunction(function)]
        waiting = {name for code in codes for name in _own_names_in(code)} - found
        found |= waiting
    return found
