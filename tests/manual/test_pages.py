"""The guides' Python blocks run as they stand, and links work where a repository shows the pages.

A page's blocks run in turn, in one folder. Each has two ranks,
unless the line before it is `<!-- ranks: N -->`.
"""

import re

import pytest
from pages import ROOT, run_script

from lockstep.testing import run_ranks

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = [page for page in PAGES if page.stem not in ("recipes", "tutorial")]  # Tested apart.
BLOCK = re.compile(r"(?:<!-- ranks: (\d+) -->\n)?```python\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in GUIDES if BLOCK.search(page.read_text())], ids=lambda page: page.stem
)
def test_the_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for ranks, code in BLOCK.findall(page.read_text()):
        (script := tmp_path / "block.py").write_text(code)
        for outcome in run_ranks(run_script, int(ranks or 2), str(script)):
            assert outcome.ok, outcome.traceback or outcome.output


def test_the_readme_prints_one_fingerprint_on_any_number_of_ranks(tmp_path):
    (script := tmp_path / "block.py").write_text(BLOCK.findall(PAGES[0].read_text())[0][1])
    outputs = [run_ranks(run_script, size, str(script))[0].output for size in (1, 3)]
    assert len({re.search(r"[0-9a-f]{32}", output).group() for output in outputs}) == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
