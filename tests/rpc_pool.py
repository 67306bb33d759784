"""Real RPC workers for tests, shared by all cases. pytest's own process stays out of RPC."""

import functools
import importlib
import inspect
import multiprocessing
import os
import tempfile
import traceback
import warnings

import torch
import torch.distributed.autograd as dist_autograd
from torch.distributed import rpc

WORKERS = ["trainer", "second", "left", "right"]
OWNERS = WORKERS[2:]
TIMEOUT = 300


def _serve(rank, folder, pipe):
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # Sockets, as between machines. The shared-memory transport polls, and takes a core while it waits.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{folder}/store", rpc_timeout=120, _transports=["uv"]
    )
    warnings.filterwarnings("ignore", message=".* as a ProcessGroup")  # init_rpc warns of its own code.
    rpc.init_rpc(WORKERS[rank], rank=rank, world_size=len(WORKERS), rpc_backend_options=options)
    warnings.simplefilter("error")
    while True:
        try:
            module, name, kwargs = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            torch.manual_seed(0)
            getattr(importlib.import_module(module), name).body(**kwargs)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


class RpcPool:
    def __init__(self):
        self._workers = []

    def run(self, case, kwargs):
        if not self._workers:
            self._start()
        pipe = self._workers[0][1]
        try:
            pipe.send((case.__module__, case.__name__, kwargs))
            assert pipe.poll(TIMEOUT), "the case hangs"
            failure = pipe.recv()
        except BaseException:
            self.close()
            raise
        assert failure is None, f"on the trainer:\n{failure}"

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("spawn")
        for rank in range(len(WORKERS)):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self._folder.name, theirs), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def close(self):
        for process, _ in self._workers:
            process.kill()
        for process, pipe in self._workers:
            process.join()
            pipe.close()
        if self._workers:
            self._folder.cleanup()
        self._workers.clear()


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


def _parameter(value):
    return rpc.RRef(torch.nn.Parameter(value))


def place(values, owners=OWNERS):
    """Copies of the values as parameters, dealt out to the owners in turn."""
    return [
        rpc.rpc_sync(owners[index % len(owners)], _parameter, (value.detach(),))
        for index, value in enumerate(values)
    ]


def _apply(function, rref, *args):
    return function(rref.local_value(), *args)


def at(rref, function, *args):
    """Calls `function(parameter, *args)` on the parameter's owner."""
    return rpc.rpc_sync(rref.owner(), _apply, (function, rref, *args))


def fetch(rrefs):
    return [at(rref, torch.detach) for rref in rrefs]


def _linear(param, grad):
    if grad.is_sparse:
        return (torch.nn.functional.embedding(grad._indices()[0], param, sparse=True) * grad._values()).sum()
    return (param * grad).sum()


def backward(context, rrefs, grads):
    """A real backward pass that gives the parameters these gradients. None leaves one unused."""
    losses = [at(rref, _linear, grad) for rref, grad in zip(rrefs, grads, strict=True) if grad is not None]
    if losses:
        dist_autograd.backward(context, [sum(losses)])


def step(optimizer, rrefs, grads):
    with dist_autograd.context() as context:
        backward(context, rrefs, grads)
        return optimizer.step(context)
