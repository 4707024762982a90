"""The page of errors and notices quotes the source, and leaves out none that training can meet."""

import ast
import re

from pages import ROOT

SOURCE = ROOT / "src" / "lockstep"
PAGE = (ROOT / "docs" / "troubleshooting.md").read_text()
ROWS = [line.split("|")[1] for line in PAGE.splitlines() if line.startswith("| *")]
QUOTES = [quote for row in ROWS for quote in re.findall(r"\*([^*]+)\*", row)]
TRAINING = "amp capturing comm data ddp engine guard optim parallel params".split()  # noqa: SIM905


def strings(node):
    found = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
    return [value for value in found if isinstance(value, str)]


def test_every_quote_is_in_the_source():
    source = "\0".join(
        s for file in SOURCE.rglob("*.py") for s in strings(ast.parse(file.read_text()))
    )
    assert [quote for quote in QUOTES if quote not in source] == []


def test_every_notice_and_every_error_of_training_is_quoted():
    missing = []
    for file in SOURCE.rglob("*.py"):
        kinds = {"notice"}
        if file.relative_to(SOURCE).parts[0] in TRAINING:
            kinds |= {"LockstepError", "OutOfStepError", "DivergenceError"}
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) in kinds:
                message = "\0".join(strings(node.args[0]))
                is_spelled_out = len(message.split()) > 3 and "please report" not in message
                if is_spelled_out and not any(quote in message for quote in QUOTES):
                    missing.append(f"{file.name}: {message}")
    assert missing == []
