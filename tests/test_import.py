"""Importing lockstep, and touching its names, changes nothing in the process."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import lockstep

PROBE = """
import os, pkgutil, sys
import lockstep
assert "torch" not in sys.modules, "import lockstep imported torch"

import torch, torch.distributed, torch.nn.parallel, torch.optim

def snapshot():
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "torch"]
    classes = [torch.Tensor, torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer,
               torch.amp.GradScaler, torch.nn.parallel.DistributedDataParallel]
    return {(owner.__name__, name): value for owner in modules + classes
            for name, value in list(vars(owner).items()) if callable(value)}

before, environment, finders = snapshot(), dict(os.environ), list(sys.meta_path)
for name in lockstep.__all__:
    getattr(lockstep, name)
for found in {each.name for each in pkgutil.iter_modules(lockstep.__path__)} & {"amp", "optim"}:
    package = getattr(lockstep, found)
    for name in getattr(package, "__all__", ()):
        getattr(package, name)
after = snapshot()

patched = [key for key, value in before.items() if after.get(key) is not value]
assert not patched, f"patched {patched}"
assert dict(os.environ) == environment, "changed the environment"
assert sys.meta_path == finders, "installed an import hook"
assert "triton" not in sys.modules, "imported triton"
assert not torch.cuda.is_initialized(), "started CUDA"
assert not torch.distributed.is_initialized(), "made a process group"
"""


def test_importing_starts_nothing_and_patches_nothing():
    result = subprocess.run([sys.executable, "-c", PROBE], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_type_checkers_see_every_public_name():
    nodes = ast.walk(ast.parse(Path(lockstep.__file__).read_text()))
    imported = {node.asname for node in nodes if isinstance(node, ast.alias)}
    assert set(lockstep.__all__) <= imported


def test_the_package_and_the_command_have_one_version():
    printed = subprocess.check_output([sys.executable, "-m", "lockstep", "--version"], text=True)
    assert printed == f"lockstep {lockstep.__version__}\n"
    assert f"## {lockstep.__version__}" in (Path(__file__).parents[1] / "CHANGELOG.md").read_text()


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'nothing'"):
        _ = lockstep.nothing


def test_no_module_imports_a_package_that_it_is_in():
    """That would be a circle through an `__init__`, which `make lint` cannot see."""
    graph = pytest.importorskip("grimp").build_graph("lockstep", cache_dir=None)
    for module in graph.modules:
        for imported in graph.find_modules_directly_imported_by(module):
            assert not module.startswith(f"{imported}."), module
