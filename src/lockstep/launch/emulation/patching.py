"""The few ways in which emulation changes a function of torch."""

import ctypes
import functools
import gc
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]

_SEE_THE_MACHINE = ("torch", "triton", "lockstep")
# These only pass on what a script asks for.
_SPEAK_FOR_SCRIPTS = ("lockstep.compat", "torch.distributed.run")
_TP_NEW = 65  # The slot's number in Python's stable ABI.


def called_by_script() -> bool:
    """Whether the patched function that is running was called by code that is to be deceived."""
    frame: Any = sys._getframe(1)
    while frame is not None and (frame.f_globals.get("__package__") == __package__):
        frame = frame.f_back
    module = "" if frame is None else frame.f_globals.get("__name__", "")
    return module.partition(".")[0] not in _SEE_THE_MACHINE or module.startswith(_SPEAK_FOR_SCRIPTS)


def wrap(owner: Any, name: str, function: Function) -> None:
    """Have `owner.name(...)` run `function(original, ...)`, if this version of torch has it."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return function(original, *args, **kwargs)

    if inspect.isbuiltin(original):
        patched.__module__, patched.__qualname__ = owner.__name__, name  # For pickle.
    hide_from_compile(patched)
    if operator := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(patched, operator)
    for home in _homes(owner, name, original):
        setattr(home, name, patched)


def replace(owner: Any, name: str, function: Function) -> None:
    """Have `owner.name(...)` run `function(...)`."""
    wrap(owner, name, lambda _, *args, **kwargs: function(*args, **kwargs))


def answer_scripts(owner: Any, name: str, function: Function) -> None:
    """Like `replace`, but not for callers that must see the real machine."""

    def choose(original: Function, *args: Any, **kwargs: Any) -> Any:
        return (function if called_by_script() else original)(*args, **kwargs)

    wrap(owner, name, choose)


def convert(owner: Any, name: str, **converters: Function) -> None:
    """Pass each named argument of a Python function, or its default, through its converter."""
    if not hasattr(owner, name):
        return
    signature = inspect.signature(getattr(owner, name))

    def call(original: Function, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        for key in converters.keys() & bound.arguments.keys():
            bound.arguments[key] = converters[key](bound.arguments[key])
        return original(*bound.args, **bound.kwargs)

    wrap(owner, name, call)


def convert_first_argument(
    cls: type, converter: Function, shared: Function = lambda *args: None
) -> None:
    """Convert what a built-in class of torch is given first, or as `device`.

    `shared` sees the positional arguments, and may return an object to use instead of a new one.

    Such a class cannot be patched from Python, and a substitute would fail the tests of identity in
    TorchScript and `torch.compile`. So this does what `cls.__new__ = ...` does to other classes.
    """
    api, anything = ctypes.pythonapi, ctypes.py_object
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, anything, ctypes.c_int)(("PyType_GetSlot", api))
    address = get_slot(cls, _TP_NEW)
    original = ctypes.PYFUNCTYPE(anything, anything, anything, anything)(address)

    def new(kind: type, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and (known := shared(*args)) is not None:
            return known
        if args:
            args = converter(args[0]), *args[1:]
        elif "device" in kwargs:
            kwargs["device"] = converter(kwargs["device"])
        return original(kind, args, kwargs)

    hide_from_compile(new)
    words = type.__basicsize__ // ctypes.sizeof(ctypes.c_void_p)
    slots = (ctypes.c_void_p * words).from_address(id(cls))
    position = next(index for index in range(words) if slots[index] == address)
    gc.get_referents(vars(cls))[0]["__new__"] = staticmethod(new)
    slots[position] = get_slot(type("Donor", (), {"__new__": new}), _TP_NEW)
    api.PyType_Modified(anything(cls))


def _homes(owner: Any, name: str, original: object) -> list[Any]:
    """`owner`, and the modules of torch that hold the same Python function under that name."""
    if not (inspect.ismodule(owner) and inspect.isfunction(inspect.unwrap(original))):  # type: ignore[arg-type]
        return [owner]
    return [owner, *(module for module in _torch_modules() if vars(module).get(name) is original)]


@functools.cache
def _torch_modules() -> list[Any]:
    packages = ("torch.cuda", "torch.accelerator", "torch.amp", "torch.distributed", "torch.nn.par")
    return [module for name, module in sys.modules.items() if name.startswith(packages) and module]


def hide_from_compile(function: Any) -> None:
    """Keep `torch.compile` from taking a patch for a frame of the model."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
