"""`ema_decay`, beside torch's `AveragedModel`."""

import copy

import pytest
import torch
from reference import (
    DEVICES,
    KERNELS,
    PORTABLE_ONLY,
    RULES,
    assert_ran,
    assert_same,
    build,
    cases,
    gradient,
    reloaded,
    slow,
    sparse_gradient,
)
from runner_support import classifier, examples, python_loop, report, save_data, save_job, train
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import scriptoptim as so

DECAY = 0.8
NATIVELY = ["AdamW", "SGD", "SparseAdam", "Adafactor", "Prodigy"]


def averaging(module):
    return AveragedModel(module, multi_avg_fn=get_ema_multi_avg_fn(DECAY))


def weights(shapes=((6, 5), (4, 3), (6, 5), (2, 2), (3, 3), (5, 2)), **kind):
    return nn.ParameterList(torch.randn(shape, **kind) for shape in shapes)


def copied(params, device):
    """The stand-in for a GPU has no `deepcopy`."""
    return nn.ParameterList(param.detach().to(device, copy=True) for param in params)


@pytest.mark.parametrize(
    ("name", "kernel", "device"),
    [
        *((name, "portable", "cpu") for name in RULES if name != "ScheduleFreeAdamW"),
        *((name, "native", "cpu") for name in NATIVELY),
        *(
            slow(name, "native", "cpu")
            for name in RULES
            if name not in {*NATIVELY, *PORTABLE_ONLY, "ScheduleFreeAdamW"}
        ),
        *(pytest.param("AdamW", kernel, "cuda", marks=pytest.mark.gpu) for kernel in KERNELS),
    ],
)
def test_it_is_torch_s_average_of_the_same_steps(name, kernel, device):
    model, options = weights(device=device), cases(name)[-1] | {"kernel": kernel, "max_grad_norm": 5.0}
    twin, average = copied(model, device), averaging(copied(model, "cpu"))
    opt, plain = build(name, model, **options, ema_decay=DECAY), build(name, twin, **options)
    for step in range(12):
        if step == 4:
            saved, opt = opt.state_dict(), build(name, model, **options, ema_decay=DECAY)
            opt.load_state_dict(saved)
        if step == 8:
            opt = reloaded(opt, kernel)
        grads = [gradient(name, param) for param in model]
        for index in {0: [0, 1], 1: [0], 5: [2], 9: [2, 3]}.get(step, []):  # Some join late, or miss a step.
            grads[index] = None
        opt.step(grads=grads), plain.step(grads=grads)
        assert_ran(opt, kernel, grads)
        average.update_parameters(copied(twin, "cpu"))
        torch.testing.assert_close([each.cpu() for each in opt.eval_params()], list(average.module))
    torch.testing.assert_close(opt.params(), list(twin))


@pytest.mark.parametrize("kernel", KERNELS)
def test_rows_that_a_sparse_gradient_leaves_go_on_moving(kernel):
    model = weights([(9, 4)])
    opt, average = so.SGD(model, lr=0.5, ema_decay=DECAY, kernel=kernel), averaging(model)
    for _ in range(4):
        opt.step(grads=[sparse_gradient(model[0], 4)])
        average.update_parameters(model)
    torch.testing.assert_close(opt.eval_params(), list(average.module))


def test_lbfgs():
    model = weights([(3,), (2, 2)])
    opt, average = so.LBFGS(model, lr=0.1, max_iter=2, ema_decay=DECAY), averaging(model)

    def closure():
        opt.zero_grad()
        (loss := sum(param.cosh().sum() for param in model)).backward()
        return loss

    for _ in range(4):
        opt.step(closure)
        opt.load_state_dict(copy.deepcopy(opt.state_dict()))
        average.update_parameters(model)
    torch.testing.assert_close(opt.eval_params(), list(average.module))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_it_stays_in_float32_beside_halves_and_compact_state(kernel, device):
    param = torch.ones(64, 128, dtype=torch.bfloat16, device=device)
    opt = so.AdamW([param], 0.25, weight_decay=0, ema_decay=0.999, state_dtype="8bit", kernel=kernel)
    for _ in range(3):
        opt.step(grads=[torch.ones_like(param)])
    average = opt.state[param]["ema_param"]
    assert (average.dtype, opt.eval_params()[0].dtype) == (torch.float32, torch.bfloat16)
    assert average.mean().item() == pytest.approx(0.75 - 0.001 * 0.25 - 0.001 * 0.5, abs=2e-3)
    assert param.float().mean().item() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_average_goes_into_the_parameters_and_out_again_even_through_a_checkpoint(kernel):
    model, options = weights(), {"ema_decay": DECAY, "kernel": kernel}
    opt, grads = so.AdamW(model, 0.1, **options), list(weights())
    for _ in range(3):
        opt.step(grads=grads)
    trained, averages = copy.deepcopy(list(model)), opt.eval_params()
    opt.use_average(True)
    assert_same(list(model), averages)
    resumed = so.AdamW(model, **options)
    resumed.load_state_dict(copy.deepcopy(opt.state_dict()))
    for each in (opt, resumed):
        with pytest.raises(RuntimeError, match=r"call use_average\(False\)"):
            each.step(grads=grads)
    resumed.use_average(False)
    assert_same(list(model), trained)
    resumed.step(grads=grads)
    assert_ran(resumed, kernel, grads)


def test_each_group_and_each_part_has_its_own():
    a, b, c = weights([(2, 2)] * 3)
    part = so.AdamW([{"params": [a], "ema_decay": 0.5}, {"params": [b]}], 0.1, kernel="portable")
    opt = so.combine([part, so.SGD([c], kernel="portable")])
    for _ in range(3):
        opt.step(grads=[torch.ones(2, 2)] * 3)
    assert [torch.equal(*pair) for pair in zip(opt.eval_params(), (a, b, c), strict=True)] == [
        False,
        True,
        True,
    ]
    opt.param_groups[2]["ema_decay"] = 0.5
    with pytest.raises(ValueError, match=r"built without: build one with ema_decay=0\.5"):
        opt.step(grads=[torch.ones(2, 2)] * 3)


def test_refusals():
    with pytest.raises(ValueError, match="an average of its own"):
        so.ScheduleFreeAdamW(weights(), ema_decay=0.9)
    with pytest.raises(ValueError, match=r"ema_decay is 1\.5"):
        so.AdamW(weights(), ema_decay=1.5)


def test_the_runner_evaluates_predicts_and_exports_it(runner, tmp_path):
    model, (inputs, labels), out = classifier(), examples(), tmp_path / "out"
    job = save_job(tmp_path / "job.pt", model, rule=so.AdamW, native=True, ema_decay=DECAY)
    data = save_data(tmp_path / "data.pt", (inputs, labels))
    flags = "--epochs", 2, "--batch-size", 10, "--no-shuffle", "--eval", data, "--kernel", "native"
    last = train(runner, job, data, job, *flags)[-1]

    reference, average = torch.optim.AdamW(model.parameters(), lr=0.01), averaging(model)
    reference.register_step_post_hook(lambda *_: average.update_parameters(model))
    python_loop(model, reference, (inputs, labels), 2, 10)
    assert last["eval_loss"] == pytest.approx(
        nn.functional.cross_entropy(average(inputs), labels).item(), rel=1e-5
    )
    report(runner, "predict", job, "--data", data, "--out", out)
    torch.testing.assert_close(load_file(out)["output"], average(inputs))
    torch.testing.assert_close(so.load(job).eval()(inputs), average(inputs))
    report(runner, "export", job, "--out", out)
    torch.testing.assert_close(load_file(out), dict(average.module.state_dict()))


def descending(params, steps, **options):
    opt = so.SGD(params, lr=1.0, **{"ema_decay": DECAY, "kernel": "portable", **options})
    return descend(opt, steps)


def descend(opt, steps):
    for _ in range(steps):
        opt.step(grads=[torch.ones_like(param) for param in opt.param_groups[0]["params"]])
    return opt


@pytest.mark.parametrize("expand", [False, True])
def test_a_state_dict_carries_the_decay_and_the_average_goes_on(expand):
    opt = descending([torch.zeros(3)], 5)
    resumed = descending(copy.deepcopy(opt.param_groups[0]["params"]), 0, ema_decay=0.0)
    resumed.load_state_dict(opt.state_dict(expand=expand))
    assert resumed.param_groups[0]["ema_decay"] == DECAY
    assert_same(descend(resumed, 2).eval_params(), descend(opt, 2).eval_params())


def test_an_optimizer_with_no_average_refuses_the_state_of_one_that_is_in_use():
    opt = descending([torch.zeros(3)], 5)
    opt.use_average(True)
    with pytest.raises(ValueError, match="held their moving average"):
        so.SGD([torch.zeros(3)]).load_state_dict(opt.state_dict())


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("again", [lambda param: param, torch.Tensor.detach])
def test_parameters_that_share_memory(kernel, again):
    param = torch.zeros(3)
    opt = descending([param, again(param)], 5, kernel=kernel)
    wanted = 2 * descending([torch.zeros(3)], 5).eval_params()[0]
    torch.testing.assert_close(opt.eval_params(), [wanted, wanted])
    opt.use_average(True)
    opt.use_average(False)
    assert param.tolist() == [-10.0] * 3


def test_after_a_decay_of_zero_it_starts_from_the_weights():
    opt = descending([torch.zeros(())], 2)
    opt.param_groups[0]["ema_decay"] = 0.0
    descend(opt, 8).param_groups[0]["ema_decay"] = 0.75
    assert descend(opt, 1).eval_params()[0].item() == -10.25
