"""The same parameters on RPC workers and in this process, stepped side by side."""

import pytest
import torch
import torch.distributed.autograd as dist_autograd
from rpc_pool import OWNERS
from torch.distributed import rpc
from torch.testing import assert_close

import scriptoptim as so
from scriptoptim.distributed import DistributedOptimizer

SHAPES = [(5, 3), (4, 4), (7, 2), (3, 6)]
kernels = pytest.mark.parametrize("kernel", ["native", "portable"])
# With the Python fallback, which shares no step with them.
paths = pytest.mark.parametrize("kernel", ["native", "portable", "python"])
placements = pytest.mark.parametrize("owners", [["left"], OWNERS], ids=["one owner", "two owners"])


class PythonSGD(torch.optim.SGD):
    pass


class PythonAdam(torch.optim.Adam):
    pass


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


def distribute(name, kernel, params, **options):
    if kernel == "python":
        return DistributedOptimizer({"SGD": PythonSGD, "Adam": PythonAdam}[name], params, **options)
    return DistributedOptimizer(getattr(so, name), params, kernel=kernel, **options)


def twins(owners=OWNERS):
    """The same parameters, here and on the owners."""
    params = [torch.nn.Parameter(torch.randn(shape)) for shape in SHAPES]
    return params, place(params, owners)


def grouped(params):
    """The second group has nothing on "left"."""
    return [{"params": params[:3]}, {"params": params[3:], "lr": 0.03}]


def dense(unused=()):
    return [None if index in unused else torch.randn(shape) for index, shape in enumerate(SHAPES)]


def sparse(unused=()):
    rows = torch.tensor([[2, 0, 2]])
    with torch.sparse.check_sparse_tensor_invariants():
        return [
            grad if grad is None else torch.sparse_coo_tensor(rows, grad[:3], grad.shape)
            for grad in dense(unused)
        ]


def step_locally(reference, grads, clip=None):
    params = [param for group in reference.param_groups for param in group["params"]]
    for param, grad in zip(params, grads, strict=True):
        param.grad = None if grad is None else grad.clone()
    if clip is not None:
        torch.nn.utils.clip_grad_norm_(params, clip)
    with torch.sparse.check_sparse_tensor_invariants():
        reference.step()


def step_both(optimizer, reference, grads, clip=None):
    rrefs, params = ([p for g in each.param_groups for p in g["params"]] for each in (optimizer, reference))
    assert step(optimizer, rrefs, grads) is True
    step_locally(reference, grads, clip)
    assert_close(fetch(rrefs), params)


def run_both(optimizer, reference, make=dense, clip=None):
    # The third step leaves "right" out of the context altogether.
    for unused in [(0,), (), (1, 3), (), (0, 1, 2, 3), (2,)]:
        step_both(optimizer, reference, make(unused), clip)


def assert_same_state(ours, theirs):
    assert ours["state"].keys() == theirs["state"].keys()
    assert_close(ours["state"], theirs["state"], check_dtype=False)
    for group, other in zip(ours["param_groups"], theirs["param_groups"], strict=True):
        assert {key: group[key] for key in other} == other
