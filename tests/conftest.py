import pytest


@pytest.fixture(scope="session")
def runner():
    """The path of scriptoptim-run. C++ that does not build fails the test."""
    from scriptoptim._runner.build import build_runner

    return build_runner()
