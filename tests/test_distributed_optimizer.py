"""`DistributedOptimizer` over real RPC workers, against torch.optim in one process."""

import contextlib
import copy
import ctypes
import io
import itertools
import logging
import math
import os
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.autograd as dist_autograd
from rpc_pool import OWNERS, at, backward, fetch, on_trainer, place, step
from torch.distributed import rpc
from torch.optim import lr_scheduler
from torch.testing import assert_close

import scriptoptim as so
from scriptoptim._optim import BUILT_IN
from scriptoptim.distributed import DistributedOptimizer, _owners

SHAPES = [(5, 3), (4, 4), (7, 2), (3, 6)]
RULES = [name for name in BUILT_IN if name != "LBFGS"]
kernels = pytest.mark.parametrize("kernel", ["native", "portable"])
# With the Python fallback, which shares no step with them.
paths = pytest.mark.parametrize("kernel", ["native", "portable", "python"])
placements = pytest.mark.parametrize("owners", [["left"], OWNERS], ids=["one owner", "two owners"])


class PythonSGD(torch.optim.SGD):
    pass


class PythonAdam(torch.optim.Adam):
    pass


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
    return [
        grad if grad is None else torch.sparse_coo_tensor(rows, grad[:3], grad.shape, check_invariants=True)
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


# The same answers as torch.optim.


@kernels
@pytest.mark.parametrize("name", RULES)
@on_trainer
def test_every_rule_equals_torch_with_its_defaults_and_unused_parameters(name, kernel):
    params, rrefs = twins()
    if name in ("Adafactor", "Muon") and kernel == "native":
        kernel = "portable"
        optimizer = DistributedOptimizer(getattr(torch.optim, name), rrefs)
    else:
        optimizer = DistributedOptimizer(getattr(torch.optim, name), rrefs, kernel=kernel)
    assert optimizer.kernels == {"left": kernel, "right": kernel}
    reference = getattr(torch.optim, name)(params)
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


# It is a torch.optim.Optimizer.


@paths
@pytest.mark.parametrize("scheduler", ["StepLR", "OneCycleLR"])
@on_trainer
def test_torchs_schedulers(scheduler, kernel):
    params, rrefs = twins()
    pair = distribute("Adam", kernel, grouped(rrefs), lr=0.1), torch.optim.Adam(grouped(params), lr=0.1)
    args = {"StepLR": (2, 0.5), "OneCycleLR": ([0.1, 0.3], 8)}[scheduler]
    schedulers = [getattr(lr_scheduler, scheduler)(optimizer, *args) for optimizer in pair]
    for _ in range(6):
        step_both(*pair, dense())
        for each in schedulers:
            each.step()
    assert_same_state(pair[0].state_dict(), pair[1].state_dict())


@paths
@on_trainer
def test_a_tensor_rate_changed_in_place(kernel):
    params, rrefs = twins()
    lr = torch.tensor(0.5)
    pair = distribute("SGD", kernel, rrefs, lr=lr), torch.optim.SGD(params, lr=lr)
    for _ in range(3):
        step_both(*pair, dense())
        lr.mul_(0.5)


@kernels
@on_trainer
def test_a_schedule_runs_alike_on_all_owners(kernel):
    params, rrefs = twins()
    schedule = so.schedules.OneCycleLR([0.1, 0.3], 8)
    optimizer = distribute("Adam", kernel, grouped(rrefs), schedule=schedule, skip_nonfinite=True)
    reference = torch.optim.Adam(grouped(params))
    scheduler = lr_scheduler.OneCycleLR(reference, [0.1, 0.3], 8)
    for unused in [(), (1, 3), (), (0, 2), ()]:
        assert not step(optimizer, rrefs, [torch.full(SHAPES[0], math.nan), None, None, None])
        step_both(optimizer, reference, dense(unused))
        scheduler.step()
        for ours, theirs in zip(optimizer.param_groups, reference.param_groups, strict=True):
            assert (ours["lr"], *ours["betas"]) == pytest.approx((theirs["lr"], *theirs["betas"]))


@on_trainer
def test_a_reported_metric_reaches_all_owners():
    params, rrefs = twins()
    optimizer = DistributedOptimizer(so.SGD, rrefs, 0.1, schedule=so.schedules.ReduceLROnPlateau(patience=0))
    reference = torch.optim.SGD(params, 0.1)
    scheduler = lr_scheduler.ReduceLROnPlateau(reference, patience=0)
    for metric in (1.0, 2.0, 0.5):
        optimizer.report(metric)
        scheduler.step(metric)
        step_both(optimizer, reference, dense())
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01)


@paths
@on_trainer
def test_a_group_added_on_a_new_owner(kernel):
    params, rrefs = twins()
    schedule = {} if kernel == "python" else {"schedule": so.schedules.StepLR(2, 0.5)}
    optimizer = distribute("Adam", kernel, rrefs[:1], lr=0.1, **schedule)
    reference = torch.optim.Adam(params[:1], lr=0.1)
    scheduler = lr_scheduler.StepLR(reference, 2, 1.0 if kernel == "python" else 0.5)
    for count in (1, 1, 1, 4, 4, 4, 4):
        if count == 4 and len(reference.param_groups) == 1:
            optimizer.add_param_group({"params": rrefs[1:], "lr": 0.2})
            reference.add_param_group({"params": params[1:], "lr": 0.2})
        step_both(optimizer, reference, dense()[:count])
        scheduler.step()
    assert list(optimizer.kernels) == OWNERS


@on_trainer
def test_a_group_that_one_owner_refuses_is_added_on_none():
    params, rrefs = twins()
    optimizer = DistributedOptimizer(so.Adam, rrefs[:2])
    with pytest.raises(ValueError, match="on right: parameter 3 is listed twice"):
        optimizer.add_param_group({"params": [rrefs[2], rrefs[1]]})
    optimizer.add_param_group({"params": rrefs[2:]})
    run_both(optimizer, torch.optim.Adam([{"params": params[:2]}, {"params": params[2:]}]))


@paths
@on_trainer
def test_a_checkpoint_moves_between_placements_and_to_one_process(kernel):
    params, rrefs = twins()
    reference = torch.optim.Adam(grouped(params), lr=0.1, amsgrad=True)
    step_locally(reference, dense((1,)))
    saved = reference.state_dict()
    for owners in (OWNERS, ["right", "right", "left"], ["left"]):
        optimizer = distribute("Adam", kernel, grouped(place(params, owners)), lr=7.0)
        optimizer.load_state_dict(saved)
        run_both(optimizer, reference)
        file = io.BytesIO()
        torch.save(optimizer.state_dict(), file)
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert_same_state(saved, reference.state_dict())
    for cls in (torch.optim.Adam, so.Adam):
        local = cls(grouped(copies := copy.deepcopy(params)))
        local.load_state_dict(copy.deepcopy(saved))
        optimizer.load_state_dict(saved)
        grads = dense()
        step_locally(local, grads)
        rrefs = [rref for group in optimizer.param_groups for rref in group["params"]]
        before = fetch(rrefs)
        step(optimizer, rrefs, grads)
        moves = [after - old for after, old in zip(fetch(rrefs), before, strict=True)]
        assert_close(moves, [new - old for new, old in zip(copies, params, strict=True)])


@on_trainer
def test_a_checkpoint_carries_the_schedule():
    params, rrefs = twins()
    options = {"lr": 0.1, "schedule": so.schedules.CosineAnnealingLR(9)}
    optimizer, reference = DistributedOptimizer(so.Adam, rrefs, **options), so.Adam(params, **options)
    run_both(optimizer, reference)
    resumed = DistributedOptimizer(so.Adam, place(params, OWNERS[::-1]), **options)
    resumed.load_state_dict(optimizer.state_dict())
    run_both(resumed, reference)
    assert_same_state(resumed.state_dict(), reference.state_dict())


@kernels
@on_trainer
def test_a_checkpoint_that_one_owner_refuses_is_loaded_on_none(kernel):
    params, rrefs = twins()
    pair = distribute("Adam", kernel, rrefs, lr=0.1), torch.optim.Adam(params, lr=0.1)
    step_both(*pair, dense())
    saved = pair[0].state_dict()
    step_both(*pair, dense())
    saved["param_groups"][0]["lr"] = 5.0
    saved["state"][3]["exp_avg"] = torch.zeros(2)
    with pytest.raises(ValueError, match=r"on right: state 'exp_avg' of parameter 3 .*nothing was loaded"):
        pair[0].load_state_dict(saved)
    saved["param_groups"][0]["params"].pop()
    with pytest.raises(ValueError, match="has 3 parameters, but the optimizer's has 4"):
        pair[0].load_state_dict(saved)
    run_both(*pair)


@on_trainer
def test_state_hooks_and_names():
    params, rrefs = twins()
    optimizer = DistributedOptimizer(so.Adam, zip("abcd", rrefs, strict=True))
    assert isinstance(optimizer, torch.optim.Optimizer)
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append("step"))
    optimizer.register_state_dict_pre_hook(lambda *_: calls.append("save"))
    optimizer.register_load_state_dict_post_hook(lambda *_: calls.append("load"))
    optimizer.zero_grad()
    step_both(optimizer, reference := torch.optim.Adam(zip("abcd", params, strict=True)), dense())
    optimizer.load_state_dict(saved := optimizer.state_dict())
    assert calls == ["step", "save", "load"]
    assert_same_state(saved, reference.state_dict())
    assert_close(optimizer.state[rrefs[3]]["exp_avg"], reference.state[params[3]]["exp_avg"])
    with pytest.raises(TypeError):
        optimizer.state[rrefs[3]]["exp_avg"] = None
    with pytest.raises(RuntimeError, match=r"on right: gradient 3 \(d\) is sparse"):
        step(optimizer, rrefs, sparse((0, 1, 2)))


@on_trainer
def test_the_manuals_example():
    page = (Path(__file__).parents[1] / "docs/distributed.md").read_text()
    exec(page.split("```python")[1].split("```")[0], names := {})
    params = [torch.nn.Parameter(torch.ones(size)) for size in (3, 1)]
    reference = torch.optim.Adam(params, lr=0.1)
    for _ in range(10):
        step_locally(reference, torch.autograd.grad(sum(params).square().mean(), params), clip=1.0)
    assert_close(fetch([names["weight"], names["bias"]]), params)
    assert_same_state(names["checkpoint"], reference.state_dict())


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


@pytest.mark.parametrize("name", ["PythonAdam", "Halved", "Rebinding"])
@on_trainer
def test_another_class_runs_in_python_with_one_warning_and_no_stale_gradients(name):
    params, rrefs = twins()
    cls = globals()[name]
    with mock.patch.object(logging.getLogger("scriptoptim"), "handle") as handle:
        optimizer = DistributedOptimizer(cls, grouped(rrefs), lr=0.1)
        run_both(optimizer, reference := cls(grouped(params), lr=0.1))
    (record,) = [call.args[0] for call in handle.call_args_list if name in call.args[0].getMessage()]
    assert record.levelno == logging.WARNING and "run in Python" in record.getMessage()
    assert set(optimizer.kernels.values()) == {"python"}
    assert [at(rref, _grad_of) for rref in rrefs] == [None] * 4
    assert_same_state(optimizer.state_dict(), reference.state_dict())


# The GIL.


def _hold_gil(path):
    def hold():
        with open(path, "wb") as pipe:
            # A call through PyDLL keeps the GIL, and this one lasts until the reader has drained the pipe.
            ctypes.PyDLL(None).write(pipe.fileno(), bytes(2**22), 2**22)

    threading.Timer(0.05, hold).start()


@contextlib.contextmanager
def gil_held(worker):
    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(path := f"{folder}/pipe")
        rpc.rpc_sync(worker, _hold_gil, (path,))
        with open(path, "rb", buffering=0) as pipe:
            pipe.read(1)
            try:
                yield
            finally:
                pipe.readall()


@kernels
@placements
@on_trainer
def test_steps_complete_while_the_owners_gil_is_held(owners, kernel):
    params, rrefs = twins(owners)
    options = {"lr": 0.1, "max_grad_norm": 1.0, "schedule": so.schedules.ExponentialLR(0.9)}
    optimizer = distribute("NAdam", kernel, rrefs, **options)
    reference, grads = so.NAdam(params, **options), dense((0,))
    with dist_autograd.context() as context:
        backward(context, rrefs, grads)
        with gil_held("left"):
            for momentum_decay in (0.1, 0.2, 0.2, 0.3):
                for each in (optimizer, reference):
                    each.param_groups[0]["momentum_decay"] = momentum_decay
                assert optimizer.step(context)
                step_locally(reference, grads)
    assert_close(fetch(rrefs), params)


@on_trainer
def test_the_fallback_waits_for_the_owners_gil():
    params, rrefs = twins(["left"])
    optimizer, grads = DistributedOptimizer(PythonSGD, rrefs, lr=0.1), dense()
    with dist_autograd.context() as context, ThreadPoolExecutor(1) as pool:
        backward(context, rrefs, grads)
        with gil_held("left"):
            stepping = pool.submit(optimizer.step, context)
            assert not wait([stepping], timeout=1).done
        assert stepping.result()
    step_locally(torch.optim.SGD(params, lr=0.1), grads)
    assert_close(fetch(rrefs), params)


@placements
@on_trainer
def test_round_trips(owners):
    _, rrefs = twins(owners)
    optimizer = DistributedOptimizer(so.Adam, rrefs, max_grad_norm=1.0, schedule=so.schedules.StepLR(1))
    optimizer.param_groups[0]["eps"] = 0.1
    with (
        dist_autograd.context() as context,
        mock.patch.object(rpc.api, "_invoke_rpc_torchscript", wraps=rpc.api._invoke_rpc_torchscript) as sent,
        mock.patch.object(rpc.api, "_invoke_rpc_python_udf", side_effect=AssertionError),
    ):
        optimizer.step(context)
    assert [call.args[0] for call in sent.call_args_list] == owners * len(owners)


@on_trainer
def test_a_step_shows_in_the_profiler():
    _, rrefs = twins()
    optimizer = DistributedOptimizer(so.SGD, rrefs)
    with dist_autograd.context() as context, torch.autograd.profiler.profile() as profile:
        optimizer.step(context)
    names = [event.name for event in profile.function_events]
    assert "Optimizer.step#DistributedOptimizer.step" in names
    assert any(name.startswith("rpc_async_jit") for name in names)


# Several trainers.


def step_at_once(optimizers, rrefs, all_grads, repeats=1):
    ready = threading.Barrier(len(optimizers), timeout=100)

    def train(optimizer, grads):
        with dist_autograd.context() as context:
            backward(context, rrefs, grads)
            ready.wait()
            for _ in range(repeats):
                optimizer.step(context)

    with ThreadPoolExecutor(len(optimizers)) as pool:
        list(pool.map(train, optimizers, all_grads))


@kernels
@pytest.mark.parametrize("shared", [True, False], ids=["one optimizer", "one each"])
@on_trainer
def test_eight_threads_equal_their_steps_in_some_order(shared, kernel):
    rrefs = place([torch.zeros(1_000_000)])
    # Each step doubles p and adds the thread's number, so that p spells out the order exactly.
    options = {"lr": 1.0, "weight_decay": 1.0, "kernel": kernel}
    optimizers = [DistributedOptimizer(so.SGD, rrefs, **options) for _ in range(1 if shared else 8)]
    for optimizer in optimizers:
        optimizer.param_groups[0]["weight_decay"] = -7.0
        step(optimizer, rrefs, [None])
    grads = [[torch.full((1_000_000,), -float(thread))] for thread in range(8)]
    step_at_once(optimizers * (8 if shared else 1), rrefs, grads)
    (values,) = fetch(rrefs)
    assert values.min() == values.max()
    assert sorted(f"{int(values[0]):08o}") == list("01234567")


def _count_down(kernel, rrefs, repeats, start):
    optimizer = distribute("SGD", kernel, rrefs, lr=1.0)
    with dist_autograd.context() as context:
        backward(context, rrefs, [torch.ones(1_000_000)])
        start.rpc_sync().wait()
        for _ in range(repeats):
            optimizer.step(context)


@pytest.mark.parametrize(
    "pair", list(itertools.combinations_with_replacement(["native", "portable", "python"], 2)), ids="+".join
)
@on_trainer
def test_two_trainers_with_their_own_optimizers_lose_no_update(pair):
    rrefs, start = place([torch.zeros(1_000_000)]), rpc.RRef(threading.Barrier(2, timeout=100))
    other = rpc.rpc_async("second", _count_down, (pair[0], rrefs, 100, start))
    _count_down(pair[1], rrefs, 100, start)
    other.wait()
    assert fetch(rrefs)[0].unique().tolist() == [-200]


@kernels
@pytest.mark.parametrize("consistency", ["serialized", "hogwild"])
@on_trainer
def test_two_first_steps_of_adam_count_two(consistency, kernel):
    for _ in range(10):
        rrefs = place([torch.zeros(50_000)])
        optimizer = distribute("Adam", kernel, rrefs, consistency=consistency)
        step_at_once([optimizer] * 2, rrefs, [[torch.ones(50_000)]] * 2)
        state = optimizer.state[rrefs[0]]
        assert state["step"] == 2
        assert_close(state["exp_avg"], torch.full((50_000,), 0.19))


@kernels
@on_trainer
def test_hogwild_keeps_every_optimizers_state_whole(kernel):
    _, rrefs = twins()
    optimizers = [distribute("Adam", kernel, rrefs, consistency="hogwild") for _ in range(2)]
    step_at_once(optimizers * 2, rrefs, [[torch.ones(shape) for shape in SHAPES]] * 4, repeats=10)
    for optimizer in optimizers:
        for state in optimizer.state.values():
            assert state["step"] == 20
            assert_close(state["exp_avg"], torch.full_like(state["exp_avg"], 1 - 0.9**20))


def _squared_error(param):
    # Its backward pass needs the parameter itself, which a step may have written since.
    return (param * param - 4).square().sum()


def _train(optimizer, rrefs, iterations):
    if isinstance(optimizer, tuple):
        optimizer = distribute("SGD", optimizer[0], rrefs, lr=0.01, consistency=optimizer[1])
    for _ in range(iterations):
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [at(rrefs[0], _squared_error)])
            optimizer.step(context)


@paths
@pytest.mark.parametrize("consistency", ["serialized", "hogwild"])
@on_trainer
def test_two_trainers_from_forward_to_step_never_fail(consistency, kernel):
    rrefs = place([torch.ones(1000)])
    other = rpc.rpc_async("second", _train, ((kernel, consistency), rrefs, 200))
    _train((kernel, consistency), rrefs, 200)
    other.wait()
    assert_close(fetch(rrefs)[0], torch.full((1000,), 2.0))


def _version_of(param):
    return param._version


@paths
@on_trainer
def test_a_step_leaves_version_counters_alone(kernel):
    params, rrefs = twins()
    versions = [at(rref, _version_of) for rref in rrefs]
    run_both(distribute("Adam", kernel, rrefs), torch.optim.Adam(params))
    assert [at(rref, _version_of) for rref in rrefs] == versions


@paths
@on_trainer
def test_an_optimizer_sent_to_another_trainer_shares_its_state(kernel):
    rrefs = place([torch.ones(100_000)])
    optimizer = distribute("Adam", kernel, rrefs, betas=(0.0, 0.0))
    other = rpc.rpc_async("second", _train, (optimizer, rrefs, 30))
    while not other.done():  # A checkpoint never shows half a step.
        for state in optimizer.state.values():
            assert_close(state["exp_avg"].square(), state["exp_avg_sq"])
    other.wait()
    _train(optimizer, rrefs, 3)
    assert optimizer.state[rrefs[0]]["step"] == 33


@on_trainer(fatal=True)
def test_a_worker_that_hangs_or_dies_in_a_step():
    params, rrefs = twins()
    optimizer, pid = DistributedOptimizer(so.SGD, rrefs, lr=1.0), rpc.rpc_sync("right", os.getpid)
    phase, grads = _owners._phase, dense()

    def strike(number):
        def between_phases(links, name, *args):
            if name == "step":
                os.kill(pid, number)
                time.sleep(0.5)
            return phase(links, name, *args)

        return mock.patch.object(_owners, "_phase", between_phases)

    with dist_autograd.context() as context:
        backward(context, rrefs, grads)
        optimizer.step(context)
        rpc._set_rpc_timeout(3.0)
        for number in (signal.SIGSTOP, signal.SIGKILL):
            message = "(?s)^no answer from right: .*; left stepped, and right may or may not have$"
            with strike(number), pytest.raises(RuntimeError, match=message):
                optimizer.step(context)
            os.kill(pid, signal.SIGCONT)
        with pytest.raises(RuntimeError, match=r"(?s)^no answer from right: .*; no worker stepped$"):
            optimizer.step(context)
    assert_close(fetch(rrefs[:1])[0], params[0] - 3 * grads[0])
