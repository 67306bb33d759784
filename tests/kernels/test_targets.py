"""The contract's main cases on each instruction set of this CPU, and on a GPU."""

import itertools

import pytest
import torch
from notebook import all_functions
from reference import (
    LONG,
    NATIVE,
    VARIED,
    Twins,
    assert_close,
    assert_same,
    build,
    cases,
    described,
    reloaded,
    sparse_gradient,
)
from targets import TARGETS, assert_stepped, rendered

import scriptoptim as so
from scriptoptim._native import cpu, toolchain

# Around a register, a GPU's block, and the length from which a CPU walks two halves at once.
SIZES = [1, 3, 15, 16, 17, 67, 2047, 2048, 2049, 4096, 5003, 40_001]
HALVES = [torch.bfloat16, torch.float16]


def views(sizes, dtype, device):
    """Every other one is not aligned. Returns them, and the buffers, whose ends must stay as they are."""
    buffers = [torch.randn(size + 2, dtype=dtype, device=device) for size in sizes]
    return [buffer[1:-1] if i % 2 else buffer[:-2] for i, buffer in enumerate(buffers)], buffers


def run(twins, steps=3):
    for _ in range(steps):
        twins.step()
        assert_stepped(twins.ours, "native", len(twins.params))
    twins.check()


def rules_on_targets():
    """The widest instruction set runs every rule."""
    for target, name in itertools.product(TARGETS, NATIVE):
        is_slow = name not in VARIED and target.values[0] != cpu.usable_sets()[0]
        yield pytest.param(name, *target.values, marks=[*target.marks, *[pytest.mark.slow] * is_slow])


@pytest.mark.parametrize(("name", "target"), list(rules_on_targets()), indirect=["target"])
def test_every_rule_before_and_after_save_and_load(name, target):
    groups = [{"params": views(SIZES, torch.float32, target)[0], **case} for case in cases(name)]
    if name == "Adagrad":  # torch ignores a group's own first value.
        del groups[-1]["initial_accumulator_value"]
    twins = Twins(name, groups, "native")
    run(twins, 7)
    module = reloaded(twins.ours, "native")
    for missing in range(3):
        grads = twins.gradients()
        grads[missing] = None
        twins.step_theirs(grads)
        module.step(grads)
        assert_stepped(module, "native", len(grads) - 1)
    for param, copy in zip(module.params(), twins.copies, strict=True):
        assert_close(param, copy)


def test_wide_and_complex_dtypes_in_one_group(target):
    dtypes = (torch.float64, torch.complex64, torch.float32, torch.complex128)
    params, buffers = [], []
    for dtype in dtypes:
        more = views(SIZES, dtype, target)
        params, buffers = params + more[0], buffers + more[1]
    ends = [buffer[-1].clone() for buffer in buffers]
    params.append(torch.randn(2, 3, 4, 5, device=target).contiguous(memory_format=torch.channels_last))
    twins = Twins("Adam", params, "native", **cases("Adam")[1])
    for _ in range(3):
        twins.step([torch.randn_like(param) for param in params])
        assert_stepped(twins.ours, "native", len(params))
    twins.check()
    assert_same([buffer[-1] for buffer in buffers], ends)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("master_weights", [False, True])
def test_a_half_step_is_the_float32_step_rounded_once(dtype, master_weights, target):
    params, buffers = views(SIZES, dtype, target)
    ends, copies = [buffer[-1].clone() for buffer in buffers], [param.float() for param in params]
    ours = so.Adam(params, lr=0.01, eps=1e-2, master_weights=master_weights, kernel="native")
    wide = so.Adam(copies, lr=0.01, eps=1e-2, kernel="native")
    for step in range(4):
        if step == 2:  # The program's own value wins over the master's.
            params[-1][5] = copies[-1][5] = 0.25
        grads = [torch.randn_like(param) for param in params]
        ours.step(grads=grads)
        wide.step(grads=[grad.float() for grad in grads])
        assert_stepped(ours, "native", len(params))
        for copy in [] if master_weights else copies:
            for tensor in (copy, wide.state[copy]["exp_avg"], wide.state[copy]["exp_avg_sq"]):
                tensor.copy_(tensor.to(dtype))
        assert_same(params, [copy.to(dtype) for copy in copies])
    assert_same([buffer[-1] for buffer in buffers], ends)


@pytest.mark.parametrize("share", [0.5, 0.5 - 2**-16, 0.5 + 2**-16, -0.5])
def test_every_bfloat16_is_rounded_as_torch_rounds_near_a_tie(share, target):
    """Each moves by a share of its last place, in an even position and in an odd one."""
    bits = torch.arange(-(2**15), 2**15 + 1, device=target).repeat(2).short()
    param, grad = bits.view(torch.bfloat16).clone(), (bits & -128).view(torch.bfloat16)
    wanted = (param.double() + grad.double() * share / 128).float().bfloat16()
    opt = so.SGD([param], lr=abs(share) / 128, maximize=share > 0, kernel="native")
    opt.step(grads=[grad])
    assert_stepped(opt, "native", 1)
    torch.testing.assert_close(param, wanted, rtol=0, atol=0, equal_nan=True)


def test_clipping_over_every_format_and_more_tensors_than_a_launch_holds(target):
    dtypes = [torch.float32, torch.float64, *HALVES, torch.complex64]
    params = [p for dtype in dtypes for p in views([*SIZES, *[5] * 35], dtype, target)[0]]
    own = {"max_grad_norm": 3.0, "master_weights": True}
    twins = Twins("SGD", params, "native", own=own, lr=1.0)
    for _ in range(3):
        grads = twins.gradients()
        factor = 3.0 / (sum(float(grad.abs().double().square().sum()) for grad in grads) ** 0.5 + 1e-6)
        twins.step_theirs([(grad.float() if grad.dtype in HALVES else grad) * factor for grad in grads])
        twins.ours.step(grads=grads)
        assert_stepped(twins.ours, "native", len(params))
    for param, copy in zip(params, twins.copies, strict=True):
        found = twins.ours.state[param].get("master_param", param)
        torch.testing.assert_close(found, copy, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_sparse_rows_beside_a_dense_tensor(dtype, target):
    params = [torch.randn(shape, dtype=dtype, device=target) for shape in [(50, 19), (7,), (30,), (4, 5, 3)]]
    twins = Twins("Adagrad", params, "native", own={"master_weights": True}, lr=0.1)
    for _ in range(3):
        in_two_dimensions = (
            torch.randn_like(params[3]).mul_(torch.rand(4, 5, 1, device=target) < 0.5).to_sparse(2)
        )
        grads = [sparse_gradient(params[0], 70), torch.randn_like(params[1]), sparse_gradient(params[2], 9)]
        twins.step([*grads, in_two_dimensions])
        assert_stepped(twins.ours, "native", 4)
    for param, copy in zip(params, twins.copies, strict=True):
        assert_close(twins.ours.state[param].get("master_param", param), copy)


def test_tensors_that_come_to_overlap_are_left_to_the_portable_kernel(target):
    params = [torch.zeros(8, device=target) for _ in range(3)]
    opt = so.SGD(params, lr=1.0, kernel="native")
    for step in range(4):
        if step == 1:
            params[2].data = params[0].data
        if step == 3:
            params[2].data = params[2].data.clone()
        opt.step(grads=[torch.ones_like(param) for param in params])
        shared = 2 * (step in (1, 2))
        assert described(opt.module)["last_step"] == {"native": 3 - shared, "portable": shared}
    assert [param[0].item() for param in params] == [-6, -4, -6]


@pytest.mark.parametrize("instruction_set", [n for n in cpu.INSTRUCTION_SETS if n not in cpu.usable_sets()])
def test_the_instruction_sets_that_this_cpu_lacks_build_and_link(instruction_set, tmp_path):
    optimizers = [build(name, [torch.ones(1)], kernel="portable") for name in (NATIVE if LONG else VARIED)]
    for opt in [*optimizers, all_functions()([torch.ones(1)], kernel="portable")]:
        cpu.compile_kernel(rendered(opt), instruction_set, tmp_path / "kernel.so")
        assert toolchain.is_whole(tmp_path / "kernel.so")
