"""`apex.x` and `nanotron.x` as second names of the modules `lockstep.compat.apex.x` and so on."""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, ModuleType
from typing import Any

from lockstep.errors import LockstepError

PACKAGES = ("apex", "nanotron")
_HOME = "lockstep.compat."


def install() -> None:
    """Put the finder ahead of Python's own, so that it also hides an installed apex or nanotron."""
    for package in PACKAGES:
        module = sys.modules.get(package)
        if module is not None and module.__name__ != _HOME + package:
            raise LockstepError(
                f"another {package} is imported already. Call lockstep.compat.install() before "
                "importing it, or start the program with `lockstep exec --compat`."
            )
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        alias = name.removeprefix(_HOME)
        package = alias.partition(".")[0]
        if package not in PACKAGES:
            return None
        if alias != name:
            spec = PathFinder.find_spec(name, path)
        elif (spec := _home_spec(name, path)) is not None:
            is_package = spec.submodule_search_locations is not None
            spec = ModuleSpec(name, _Loader(spec), origin=spec.origin, is_package=is_package)  # type: ignore[arg-type]
        # Code that only asks whether a module exists expects None, not an error.
        if spec is None and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(
                f"lockstep does not provide {alias}. Its docs/from-{package}.md lists the parts "
                f"of {package} that it has.",
                name=alias,
            )
        return spec


def _home_spec(alias: str, path: Sequence[str] | None) -> ModuleSpec | None:
    name = _HOME + alias
    if path is None or name in sys.modules:
        return importlib.util.find_spec(name)
    return PathFinder.find_spec(name, path)


class _Loader:
    def __init__(self, home: ModuleSpec) -> None:
        self._home = home

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        importlib.import_module(self._home.name)
        # Submodules too: importing one later would overwrite a same-named attribute of its parent.
        for name, module in list(sys.modules.items()):
            if f"{name}.".startswith(f"{self._home.name}."):
                sys.modules[name.removeprefix(_HOME)] = module

    def get_code(self, name: str) -> CodeType:
        """The module's code, for `python -m`."""
        loader: Any = self._home.loader
        return loader.get_code(self._home.name)
