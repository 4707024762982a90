"""The pytest plugin. Every pytest run in the environment loads it, so it imports torch late."""

import sys

import pytest


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU, and is skipped without one")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    # A project that has not imported torch means something else by its own `gpu` marker.
    torch = sys.modules.get("torch")
    if torch is not None and item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, and torch sees none")
