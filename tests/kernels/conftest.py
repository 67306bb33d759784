import pytest
from targets import GPUS, TARGETS, EmulatedGpu, enter_gpu, enter_target


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """Runs the test with each native kernel. Its value is the device."""
    return enter_target(request.param, monkeypatch)


@pytest.fixture(params=GPUS)
def gpu(request, monkeypatch):
    return enter_gpu(request.param, monkeypatch)


@pytest.fixture
def emulated(monkeypatch):
    return EmulatedGpu(monkeypatch)
