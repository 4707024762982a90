import importlib.util

import pytest


@pytest.fixture(autouse=True)
def trainers_installed():
    for name in ("accelerate", "lightning", "transformers"):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed")
