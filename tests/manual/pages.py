"""Reading and running the manual's code."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def sections(page):
    """The text under each second-level heading."""
    _, *parts = re.split(r"^## (.*)\n", (ROOT / "docs" / page).read_text(), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def run_script(ctx, path):
    runpy.run_path(path, run_name="__main__")


def edited(script, diff):
    """`script` after the changes of a `diff` block, whose parts are separated by `@@`."""
    for part in diff.split("@@\n"):
        lines = part.splitlines()
        old, new = ("".join(f"{x[1:]}\n" for x in lines if x[:1] != sign) for sign in "+-")
        assert script.count(old) == 1, old
        script = script.replace(old, new)
    return script
