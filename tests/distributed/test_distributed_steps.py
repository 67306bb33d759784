"""The steps of `DistributedOptimizer` over real RPC workers, against torch.optim in one process."""

import logging
import math
from unittest import mock

import pytest
import torch
from reference import plain_loop
from rpc_pool import on_trainer
from rpc_twins import (
    PythonAdam,
    PythonSGD,
    assert_same_state,
    at,
    dense,
    distribute,
    fetch,
    grouped,
    kernels,
    paths,
    placements,
    run_both,
    sparse,
    step,
    step_both,
    twins,
)
from torch.distributed import rpc
from torch.testing import assert_close

import scriptoptim as so
from scriptoptim._optim import BUILT_IN
from scriptoptim.distributed import DistributedOptimizer

RULES = [name for name in BUILT_IN if name != "LBFGS" and hasattr(torch.optim, name)]


# The same answers as torch.optim.


@kernels
@pytest.mark.parametrize("name", RULES)
@on_trainer
def test_every_rule_equals_torch_with_its_defaults_and_unused_parameters(name, kernel):
    params, rrefs = twins()
    if name == "Muon" and kernel == "native":
        kernel = "portable"
        optimizer = DistributedOptimizer(getattr(torch.optim, name), rrefs)
    else:
        optimizer = DistributedOptimizer(getattr(torch.optim, name), rrefs, kernel=kernel)
    assert optimizer.kernels == {"left": kernel, "right": kernel}
    # `plain_loop` sets `foreach`, and here the defaults are compared too. Muon has no such option.
    reference = plain_loop(name, params) if name == "Muon" else getattr(torch.optim, name)(params)
    run_both(optimizer, reference, sparse if name == "SparseAdam" else dense)
    assert_same_state(optimizer.state_dict(), reference.state_dict())


@kernels
@placements
@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {}), ("SparseAdam", {})]
)
@on_trainer
def test_sparse_gradients(name, options, owners, kernel):
    params, rrefs = twins(owners)
    optimizer = distribute(name, kernel, grouped(rrefs), lr=0.1, **options)
    run_both(optimizer, getattr(torch.optim, name)(grouped(params), lr=0.1, **options), sparse)


@so.rule(lr=0.1)
class SignDescent:
    def init(self, param: torch.Tensor, options: dict[str, float]) -> dict[str, torch.Tensor]:
        return {}

    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        torch._foreach_add_(batch.params, torch._foreach_sign(batch.grads), alpha=-options["lr"])


@kernels
@on_trainer
def test_a_users_rule(kernel):
    params, rrefs = twins()
    optimizer = DistributedOptimizer(SignDescent, rrefs, 0.5, kernel=kernel)
    assert set(optimizer.kernels.values()) == {kernel}
    for _ in range(3):
        grads = dense()
        step(optimizer, rrefs, grads)
        params = [param - 0.5 * grad.sign() for param, grad in zip(params, grads, strict=True)]
    assert_close(fetch(rrefs), params)


@paths
@on_trainer
def test_the_trainer_may_own_parameters(kernel):
    params, rrefs = twins(["left"])
    rrefs[1] = rpc.RRef(torch.nn.Parameter(params[1].detach().clone()))
    run_both(distribute("Adam", kernel, rrefs, lr=0.1), torch.optim.Adam(params, lr=0.1))


@paths
@placements
@on_trainer
def test_the_norm_is_over_all_workers(owners, kernel):
    params, rrefs = twins(owners)
    optimizer = distribute("SGD", kernel, rrefs, lr=0.1, max_grad_norm=0.5)
    run_both(optimizer, torch.optim.SGD(params, lr=0.1), clip=0.5)


@paths
@on_trainer
def test_one_workers_infinity_skips_the_step_on_all(kernel):
    params, rrefs = twins()
    optimizer = distribute("Adam", kernel, rrefs, lr=0.1, skip_nonfinite=True)
    reference = torch.optim.Adam(params, lr=0.1)
    for bad in (math.inf, math.nan, -math.inf):
        grads = dense()
        grads[1][0, 0] = bad
        assert step(optimizer, rrefs, grads) is False
        step_both(optimizer, reference, dense())


# Bad input.


@kernels
@placements
@on_trainer
def test_invalid_gradients_on_one_worker_stop_the_step_on_all(owners, kernel):
    params, rrefs = twins(owners)
    pair = distribute("Adam", kernel, rrefs, lr=0.1), torch.optim.Adam(params, lr=0.1)
    for _ in range(3):
        with pytest.raises(RuntimeError) as caught:
            step(pair[0], rrefs, [*dense()[:3], sparse()[3]])
        assert str(caught.value) == (
            f"on {owners[-1]}: gradient 3 is sparse, but Adam takes dense gradients only; no worker stepped"
        )
        step_both(*pair, dense())


@on_trainer
def test_an_edit_can_be_taken_back_after_it_failed_a_step():
    params, rrefs = twins()
    optimizer = DistributedOptimizer(so.SGD, rrefs, lr=0.1)
    optimizer.param_groups[0]["weight_decay"] = 0.5
    with pytest.raises(RuntimeError, match="weight_decay"):
        step(optimizer, rrefs, sparse())
    optimizer.param_groups[0]["weight_decay"] = 0
    run_both(optimizer, torch.optim.SGD(params, lr=0.1))


@on_trainer
def test_bad_arguments():
    params, rrefs = twins()
    schedule = so.schedules.StepLR(1)
    for kind, message, cls, given, options in [
        (ValueError, "LBFGS needs a closure", torch.optim.LBFGS, rrefs, {}),
        (ValueError, "LBFGS needs a closure", BUILT_IN.get("LBFGS", torch.optim.LBFGS), rrefs, {}),
        (ValueError, "must be 'serialized' or 'hogwild'", so.SGD, rrefs, {"consistency": "eventual"}),
        (ValueError, "on left: lr is -1, but must be at least 0", so.SGD, rrefs, {"lr": -1}),
        (TypeError, "unexpected keyword argument 'rate'", so.SGD, rrefs, {"rate": 1}),
        (TypeError, "must be a class", torch.optim.SGD(params), rrefs, {}),
        (TypeError, "takes no schedule", PythonSGD, rrefs, {"schedule": schedule}),
        (ValueError, "empty parameter list", so.SGD, [], {}),
        (ValueError, "empty parameter list", so.SGD, [{"params": []}], {}),
        (TypeError, "in a set", so.SGD, set(rrefs), {}),
        (TypeError, "parameter 4 is a Parameter, but must be an RRef", so.SGD, rrefs + params, {}),
        (TypeError, "on trainer: parameter 4 is an RRef to a str", so.SGD, [*rrefs, rpc.RRef("x")], {}),
        (ValueError, "parameter 4 is not a leaf", so.SGD, [*rrefs, rpc.RRef(params[0] * 2)], {}),
        (ValueError, "on right: parameter 4 is listed twice", so.SGD, [*rrefs, rrefs[1]], {}),
    ]:
        with pytest.raises(kind, match=message):
            DistributedOptimizer(cls, given, **options)

    optimizer = DistributedOptimizer(so.SGD, rrefs)
    with pytest.raises(RuntimeError, match="Could not find autograd context"):
        optimizer.step(123456)
    with pytest.raises(TypeError, match="takes the id of a"):
        optimizer.step(lambda: 0.0)
    with pytest.raises(RuntimeError, match="no schedule"):
        optimizer.report(1.0)
    optimizer.param_groups[0]["params"].pop()
    with pytest.raises(RuntimeError, match="use add_param_group"):
        step(optimizer, rrefs, dense())
    assert_close(fetch(rrefs), params, rtol=0, atol=0)


# The Python fallback.


class Halved(so.SGD):
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.grad = None if param.grad is None else param.grad / 2
        super().step()


class Rebinding(torch.optim.Optimizer):
    """Steps by assigning `.data`, keeps a count in its groups, and expects none of them to be empty."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "count": 0})

    def step(self):
        for group in self.param_groups:
            assert group["params"]
            group["count"] += 1
            for param in group["params"]:
                if param.grad is not None:
                    param.data = param.data - group["lr"] * param.grad / group["count"]


def _grad_of(param):
    return param.grad


@pytest.mark.parametrize("cls", [PythonAdam, Halved, Rebinding])
@on_trainer
def test_another_class_runs_in_python_with_one_warning_and_no_stale_gradients(cls):
    params, rrefs = twins()
    with mock.patch.object(logging.getLogger("scriptoptim"), "handle") as handle:
        optimizer = DistributedOptimizer(cls, grouped(rrefs), lr=0.1)
        run_both(optimizer, reference := cls(grouped(params), lr=0.1))
    (record,) = [call.args[0] for call in handle.call_args_list if cls.__name__ in call.args[0].getMessage()]
    assert record.levelno == logging.WARNING and "run in Python" in record.getMessage()
    assert set(optimizer.kernels.values()) == {"python"}
    assert [at(rref, _grad_of) for rref in rrefs] == [None] * 4
    assert_same_state(optimizer.state_dict(), reference.state_dict())
