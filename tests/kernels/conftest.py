import pytest
from targets import TARGETS, enter_target


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """Runs the test with each native kernel. Its value is the device."""
    return enter_target(request.param, monkeypatch)
