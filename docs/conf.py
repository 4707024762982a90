"""Sphinx's settings. `make docs` builds the site in build/site."""

from importlib import import_module
from pathlib import Path

from sphinx.util import logging

import lockstep

PUBLIC = ["lockstep"] + [
    f"lockstep.{name}"
    for name in (
        "amp",
        "amp.casts",
        "compat",
        "optim",
        "testing",
        "integrations.accelerate",
        "integrations.lightning",
        "integrations.transformers",
    )
]

project, release = "lockstep", lockstep.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title = "furo", f"lockstep {release}"
html_show_copyright = html_show_sourcelink = False
html_theme_options = {"light_css_variables": {"code-font-size": "72%"}}  # 100 columns fit.
pygments_style = "default"  # It colours a diff's lines red and green.
smartquotes = False  # A message must be found as it is printed.

myst_heading_anchors = 3
default_role = "py:obj"  # A name in backticks links to its entry, if it has one.
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
napoleon_use_param = False
toc_object_entries_show_parents = "hide"


def link_to_the_home_page(app, name, source):
    """The pages link to the README and the changelog where a repository shows them."""
    text = source[0].replace("(../README.md", "(index.md")
    source[0] = text.replace("(../CHANGELOG.md", "(changelog.md")
    if name in ("index", "changelog"):
        file = Path(__file__).parents[1] / ("README.md" if name == "index" else "CHANGELOG.md")
        text = file.read_text(encoding="utf-8").replace("](docs/", "](")
        source[0] = text.replace("(CHANGELOG.md", "(changelog.md") + source[0]


def warn_of_names_with_no_entry(app, env):
    entries = env.get_domain("py").objects
    for module in PUBLIC:
        for name in import_module(module).__all__:
            if f"{module}.{name}" not in entries:
                logging.getLogger(__name__).warning(f"{module}.{name} is not in reference/api.md")


def setup(app):
    app.connect("env-check-consistency", warn_of_names_with_no_entry)
    app.connect("source-read", link_to_the_home_page)
