import pytest

from lockstep.amp.frontend import _reset
from lockstep.errors import forget_notices


@pytest.fixture(autouse=True)
def _fresh_amp():
    forget_notices()
    yield
    _reset()
