import gc
import os

import pytest

# Threads that spin between operators make a busy machine many times slower. Read when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_collection_modifyitems(config, items):
    """Leaves out what this machine cannot run, and what is marked slow unless it is asked for."""
    import standin
    import torch
    from reference import LONG

    has_real_gpu = torch.cuda.is_available() and not standin.is_wanted()

    def runs(item):
        marks = {mark.name for mark in item.iter_markers()}
        if not marks & {"gpu", "real_gpu", "stand_in"}:
            return not standin.is_wanted() and (LONG or "slow" not in marks)
        if has_real_gpu:
            return "stand_in" not in marks
        return standin.is_wanted() and "real_gpu" not in marks and (LONG or "slow" not in marks)

    config.hook.pytest_deselected(items=[item for item in items if not runs(item)])
    items[:] = filter(runs, items)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection, and each save, walks all that has been imported.


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture(scope="session")
def runner():
    """The path of scriptoptim-run. C++ that does not build fails the test."""
    from scriptoptim._runner.build import build_runner

    return build_runner()


@pytest.fixture(scope="session")
def ranks():
    """A pool of real ranks: `ranks.run(case, *args, size=2)`."""
    from rank_pool import RankPool

    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture
def processes(runner, tmp_path):
    from serving import Processes

    with Processes(runner, tmp_path) as started:
        yield started


@pytest.fixture(scope="session")
def workers(tmp_path_factory):
    """A pool of real RPC workers, for tests marked `rpc_pool.on_trainer`."""
    from rpc_pool import RpcPool

    pool = RpcPool(tmp_path_factory.mktemp("rpc"))
    yield pool
    pool.close()
