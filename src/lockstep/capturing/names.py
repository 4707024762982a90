"""Which globals and attributes a piece of code can use, going by its bytecode."""

import dis
import functools
import inspect
import itertools
import types
from typing import NamedTuple

# These stand among the attributes, for code that does so.
ITERATES, COMPUTES_NAMES = "<iterates>", "<computes names>"

_SPECIAL = "call enter exit getattr getattribute getitem iter len contains bool int float index neg"
_OPERATORS = [side + name for name in ("add", "sub", "mul", "truediv", "pow") for side in ("", "r")]
# Methods that run without being named.
IMPLICIT = {f"__{name}__" for name in (*_SPECIAL.split(), *_OPERATORS)}
IMPLICIT |= {"forward", "backward", "setup_context"}


class Names(NamedTuple):
    globals: list[str]
    attributes: frozenset[str]
    imports: list[str]


@functools.lru_cache(maxsize=4096)
def used_by(code: types.CodeType) -> Names:
    """Those of `code`, and of the functions that it defines."""
    outer, attributes, imports = set[str](), set[str](), set[str]()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            imports.add(instruction.argval)
        elif instruction.opcode in dis.hasname:
            is_global = instruction.opname.endswith("_GLOBAL")
            (outer if is_global else attributes).add(instruction.argval)
    everything = outer | attributes
    if everything & {"getattr", "hasattr", "setattr"}:
        attributes.update(value for value in code.co_consts if isinstance(value, str))
    if everything & {"getattr", "vars", "asdict", "__dict__"}:
        attributes.add(COMPUTES_NAMES)
    if everything & {"next", "__next__", "islice", "send"}:
        attributes.add(ITERATES)
    for inner in map(used_by, filter(inspect.iscode, code.co_consts)):
        outer.update(inner.globals)
        attributes.update(inner.attributes)
        imports.update(inner.imports)
    return Names(sorted(outer), frozenset(attributes), sorted(imports))


def used_by_methods(kind: type, names: set[str]) -> set[str]:
    """The object's attributes that the methods with these `names` use, directly or not."""
    found: set[str] = set()
    waiting = names | IMPLICIT
    while waiting:
        members = (own[name] for own in map(vars, kind.__mro__) for name in waiting & own.keys())
        functions = (m.fget if isinstance(m, property) else m for m in members)
        unwrapped = map(inspect.unwrap, filter(inspect.isfunction, functions))
        codes = [function.__code__ for function in unwrapped if inspect.isfunction(function)]
        waiting = {name for code in codes for name in _used_on_self(code)} - found
        found |= waiting
    return found


@functools.lru_cache(maxsize=4096)
def _used_on_self(code: types.CodeType) -> set[str]:
    """The attributes that a method's `code` looks up on its first argument."""
    found, first = set(), code.co_varnames[:1]
    for before, instruction in itertools.pairwise(dis.get_instructions(code)):
        loaded = before.argval if isinstance(before.argval, tuple) else (before.argval,)
        on_first = before.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and loaded[-1:] == first
        if on_first and instruction.opcode in dis.hasname:
            found.add(instruction.argval)
    return found
