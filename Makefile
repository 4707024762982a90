# Each target first builds .venv, if it is missing or its requirements have changed.
PYTHON ?= python3
RANKS ?= 2
JOBS ?= 2
BIN := .venv/bin
READY := .venv/.ready
INSTALL := $(BIN)/pip install --disable-pip-version-check
# For a torch that brings no Triton of its own.
TRITON := triton==3.6.0
# The tests start hundreds of processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs bench venv

demo: $(READY)
	$(BIN)/lockstep run -n $(RANKS) examples/train_gpt.py $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -n $(JOBS) -m "not slow" $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Any warning, such as a broken link or a public name with no entry, fails it.
docs: $(READY)
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --keep-going docs build/site

bench: $(READY)
	$(BIN)/python benchmarks/run.py $(ARGS)

venv: $(READY)

# torch goes first, alone, so that it chooses Triton and nothing else chooses torch.
$(READY): requirements-dev.txt pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) $$(grep '^torch==' requirements-dev.txt)
	test $$(uname) != Linux || $(BIN)/pip show --quiet triton 2>/dev/null || $(INSTALL) $(TRITON)
	$(INSTALL) -r requirements-dev.txt -e .
	touch $@
