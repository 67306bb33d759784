"""Real RPC workers for tests, shared by all cases. pytest's own process stays out of RPC."""

import functools
import importlib
import inspect
import tempfile
import traceback
import warnings

import torch
from process_pool import ProcessPool
from torch.distributed import rpc

WORKERS = ["trainer", "second", "left", "right"]
OWNERS = WORKERS[2:]
TIMEOUT = 300


def _serve(rank, pipe, store):
    # Sockets, as between machines. The shared-memory transport polls, and takes a core while it waits.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{store}", rpc_timeout=120, _transports=["uv"]
    )
    warnings.filterwarnings("ignore", message=".* as a ProcessGroup")  # init_rpc warns of its own code.
    rpc.init_rpc(WORKERS[rank], rank=rank, world_size=len(WORKERS), rpc_backend_options=options)
    warnings.simplefilter("error")
    while True:
        module, name, kwargs = pipe.recv()
        try:
            torch.manual_seed(0)
            getattr(importlib.import_module(module), name).body(**kwargs)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


class RpcPool(ProcessPool):
    def __init__(self, folder):
        super().__init__(_serve)
        self._folder = folder

    def run(self, case, kwargs):
        if not self.pipes:
            # Killed workers leave their store behind, so each start needs its own.
            self.grow(len(WORKERS), f"{tempfile.mkdtemp(dir=self._folder)}/store")
        pipe = self.pipes[0]
        try:
            pipe.send((case.__module__, case.__name__, kwargs))
            assert pipe.poll(TIMEOUT), "the case hangs"
            failure = pipe.recv()
        except BaseException:
            self.close()
            raise
        assert failure is None, f"on the trainer:\n{failure}"


def on_trainer(case=None, *, fatal=False):
    """Makes a test whose body runs on the worker "trainer". A `fatal` one leaves the workers unusable."""
    if case is None:
        return functools.partial(on_trainer, fatal=fatal)

    @functools.wraps(case)
    def test(workers, **kwargs):
        try:
            workers.run(case, kwargs)
        finally:
            if fatal:
                workers.close()

    own = inspect.signature(case).parameters.values()
    test.__signature__ = inspect.Signature([inspect.signature(lambda workers: 0).parameters["workers"], *own])
    test.body = case
    return test
