"""The reference has every argument, option and variable. `make docs` checks the public names."""

import inspect
import re

import pytest
import typer
from pages import ROOT, sections

from lockstep import cli
from lockstep.launch import options

MODULES = ["", ".amp", ".amp.casts", ".compat", ".optim", ".testing"]
TRAINERS = ["accelerate", "lightning", "transformers"]


def undescribed(name, value):
    """The arguments that the docstring neither lists nor quotes."""
    if not value.__doc__:
        return [name]
    listed = " ".join(re.findall(r"^ +([\w*, ]+):", value.__doc__, re.MULTILINE))
    known = {
        *re.findall(r"\w+", listed),
        *re.findall(r"`(\w+)", value.__doc__),
        "self",
        "args",
        "kwargs",
    }
    return [f"{name}({p})" for p in inspect.signature(value).parameters if p not in known]


@pytest.mark.parametrize("module", [*MODULES, *(f".integrations.{name}" for name in TRAINERS)])
def test_every_argument_is_described(module):
    module = pytest.importorskip(f"lockstep{module}")
    missing = []
    for name in module.__all__:
        value = getattr(module, name)
        if not (inspect.isclass(value) and issubclass(value, Exception)):
            missing += undescribed(name, value)
        for key, method in inspect.getmembers(value, inspect.isfunction):
            # The adapters' methods are their trainers' own.
            if key[0] != "_" and re.match(r"lockstep\.(?!integrations)", method.__module__):
                missing += undescribed(f"{name}.{key}", method)
    assert missing == []


def test_every_command_and_option_is_described():
    page = sections("reference/commands.md")
    for name, command in typer.main.get_command(cli.app).commands.items():
        flags = {flag for param in command.params for flag in param.opts if flag.startswith("-")}
        if name == "run":
            flags = set(
                re.findall(r"^  (--?[\w-]{2,}|-n)", options._our_options().format_help(), re.M)
            )
        assert [flag for flag in flags if f"`{flag}" not in page[f"`lockstep {name}`"]] == []


def test_the_variables_are_those_of_the_source():
    source = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    page = (ROOT / "docs" / "reference" / "environment.md").read_text()
    assert {*re.findall(r"LOCKSTEP_\w+", page)} == {*re.findall(r"LOCKSTEP_\w+", source)}
    assert [name for name in re.findall(r"`([A-Z]+_[A-Z_]+)`", page) if name not in source] == []
