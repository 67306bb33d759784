"""What `state_dtype` and `stochastic_rounding` store, bit for bit, and how well rules train with it."""

import math

import pytest
import torch
from narrow import KERNELS, Copying, expanded, noise, state_bytes, to_8bit, to_half
from reference import RULES, assert_ran, assert_same, build, cases, described, gradient, sparse_gradient

import scriptoptim as so
from scriptoptim.scripted.state import rounding

kernels = pytest.mark.parametrize("kernel", KERNELS)
BF16, FP16 = torch.bfloat16, torch.float16
# Whole blocks, ragged rows, short rows, a vector, and for the portable kernel several parts of each kind.
SHAPES = [(64, 64), (300, 27), (20, 7, 5, 9), (1500, 3), (4099,), (700, 100), (2, 70001), (23000, 3)]


def wild(shape):
    """Values of every size, with neighbours that differ a lot or a little, zeros, infinities and NaNs."""
    count = math.prod(shape)
    sizes = torch.randint(-150, 120, (count // 24 + 1,)).repeat_interleave(24)[:count]
    values = torch.randn(count) * 2.0 ** (sizes + torch.randint(-20, 3, (count,))).double()
    specials = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, 65504.0, 1e-45])
    values[::13] = specials[torch.randint(len(specials), values[::13].shape)].double()
    return values.float().view(shape)


def step(opt, kernel, grads):
    opt.step(grads=grads)
    assert described(opt._driver.module())["last_step"][kernel] == len(grads)


@kernels
def test_8_bit_state_is_the_documented_format(kernel):
    params = [torch.zeros(shape) for shape in SHAPES]
    opt = Copying(params, state_dtype="8bit", kernel=kernel)
    for count in (1, 2, 3):
        step(opt, kernel, grads := [wild(shape) for shape in SHAPES])
        saved = opt.state_dict(expand=True)["state"]
        for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
            for name, values in (("signed", grad), ("größe", grad.abs())):
                held, scales = to_8bit(values, name == "signed", noise(grad.numel(), count, index, name))
                assert_same(opt.state[param][name + "_scale"], scales)
                assert_same(saved[index][name], held)
            size = saved[index]["größe"]
            assert torch.equal(size == 0, grad == 0)
            assert torch.equal(size.isfinite(), grad.isfinite())
            assert state_bytes(opt.state[param]) <= 2 * 1.13 * param.numel()


@kernels
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_halves_are_rounded_with_the_documented_bits(kernel, dtype):
    shapes = [(), (5,), (3, 4), (17,), (2, 2, 2), (4096,), (3, 30000)]  # The small ones make a pack.
    params = [torch.zeros(shape, dtype=dtype) for shape in shapes]
    opt = Copying(params, stochastic_rounding=True, kernel=kernel)
    for count in (1, 2, 3):
        step(opt, kernel, grads := [wild(shape) for shape in shapes])
        for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
            state = opt.state[param]
            for name, found, values in ("", param, grad), ("größe", state["größe"], grad.abs()):
                assert_same(found, to_half(values, dtype, noise(grad.numel(), count, index, name)))


@kernels
@pytest.mark.parametrize("shape", [(3, 5, 2, 2), (40, 30, 8, 8)])
def test_elements_count_in_the_order_of_memory(kernel, shape):
    param, grad = (
        t.to(memory_format=torch.channels_last) for t in (torch.zeros(shape).to(BF16), wild(shape))
    )
    step(Copying([param], stochastic_rounding=True, kernel=kernel), kernel, [grad])
    wanted = to_half(grad.permute(0, 2, 3, 1), BF16, noise(grad.numel(), 1, 0, ""))
    assert_same(param.permute(0, 2, 3, 1), wanted)


@kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("stochastic", [False, True])
def test_bfloat16_state_of_a_wider_parameter(kernel, dtype, stochastic):
    params = [torch.zeros(count, dtype=dtype) for count in (3, 4, 5, 6, 70000)]
    opt = Copying(params, state_dtype=BF16, stochastic_rounding=stochastic, kernel=kernel)
    grads = [wild(param.shape).to(dtype) for param in params]
    step(opt, kernel if dtype == torch.float32 else "portable", grads)
    for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
        wanted = to_half(grad, BF16, noise(len(grad), 1, index, "signed")) if stochastic else grad.to(BF16)
        assert_same([param, opt.state[param]["signed"]], [grad, wanted])


@kernels
@pytest.mark.parametrize("shape", [(50, 3, 5, 7), (2000, 3, 5, 7), (40000, 2)])
def test_8_bit_state_does_not_depend_on_strides(kernel, shape):
    params = [torch.zeros(shape), torch.zeros(shape[::-1]).permute(*reversed(range(len(shape))))]
    opts, grad = [Copying([param], state_dtype="8bit", kernel=kernel) for param in params], wild(shape)
    for opt in opts:
        opt.step(grads=[grad])
    assert_same(*params)
    assert_same(*map(expanded, opts))


@kernels
@pytest.mark.parametrize(
    ("shape", "sparse_dims"), [((300, 27), 1), ((300, 32), 2), ((1501, 3), 1), ((4099,), 1), ((70, 8, 8), 2)]
)
def test_a_sparse_step_stores_what_a_dense_one_would(kernel, shape, sparse_dims):
    params = [torch.zeros(shape, dtype=BF16) for _ in range(2)]
    sparse, dense = (
        Copying([p], state_dtype="8bit", stochastic_rounding=True, kernel=kernel) for p in params
    )
    touched = torch.rand(shape[:sparse_dims]) < 0.1
    touched.view(-1)[-1] = True
    for _ in range(3):
        grad = torch.zeros(shape)
        grad[touched] = torch.randn_like(grad[touched])
        sparse.step(grads=[grad.to_sparse(sparse_dims)])
        dense.step(grads=[grad])
        assert_same(*params)
        assert_same(expanded(sparse), expanded(dense))
    before = expanded(sparse)["signed"]
    sparse.step(grads=[torch.zeros(shape).to_sparse(sparse_dims)])
    assert_same(expanded(sparse)["signed"], before)


@kernels
def test_what_must_not_be_negative_turns_into_nan(kernel):
    opt = so.Adagrad([param := torch.zeros(4096)], state_dtype="8bit", kernel=kernel)
    opt.state[param]["sum"] = torch.tensor([-1.0, 4.0]).repeat(2048)
    step(opt, kernel, [torch.zeros(4096)])
    assert_same(expanded(opt)["sum"], torch.tensor([math.nan, 4.0]).repeat(2048))


def test_a_second_moment_too_small_for_float32_is_not_zero():
    opt = Copying([torch.zeros(4096, dtype=torch.float64)], state_dtype="8bit", kernel="portable")
    opt.step(grads=[torch.full([4096], 1e-100, dtype=torch.float64)])
    assert (expanded(opt)["größe"] > 0).all()


@kernels
def test_the_bits_do_not_depend_on_threads_or_the_generator(kernel):
    results, threads = [], torch.get_num_threads()
    grads = [torch.randn(300, 500).to(BF16) for _ in range(3)]
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            generator = torch.manual_seed(count).get_state()
            param = torch.ones(300, 500, dtype=BF16)
            opt = so.AdamW([param], state_dtype="8bit", stochastic_rounding=True, kernel=kernel)
            for grad in grads:
                step(opt, kernel, [grad])
            results.append([param, expanded(opt)])
            assert torch.equal(torch.get_rng_state(), generator)
    finally:
        torch.set_num_threads(threads)
    assert_same(*results)


@kernels
@pytest.mark.parametrize(
    ("dtype", "stochastic", "mean"), [(BF16, True, 0.9), (FP16, True, 0.9), (BF16, False, 1)]
)
def test_small_steps_add_up(kernel, dtype, stochastic, mean):
    param = torch.ones(4096, dtype=dtype)
    opt = so.SGD([param], lr=1e-4, stochastic_rounding=stochastic, kernel=kernel)
    for _ in range(1000):
        opt.step(grads=[torch.ones_like(param)])
    assert_ran(opt, kernel, [param])
    assert param.float().mean().item() == pytest.approx(mean, abs=1e-3)


@kernels
def test_adam_takes_float32s_steps_where_8_bits_are_hardest(kernel):
    """The kinds of gradient lie in rows of one tensor, since no block spans two rows."""
    sizes = torch.ones(3, 2048)
    sizes[0, 1::2], sizes[1], sizes[2] = 1e-3, 1e-7, 1e-3
    sizes[2, ::16] = 1.0
    often_zero = torch.zeros(3, 2048, dtype=torch.bool)
    often_zero[2] = sizes[2] < 1
    params = [torch.zeros(3, 2048) for _ in range(2)]
    opts = [
        so.Adam(params[:1], lr=1.0, state_dtype="8bit", kernel=kernel),
        torch.optim.Adam(params[1:], lr=1.0),
    ]
    squares, largest = torch.zeros(2, 3, 2048), torch.zeros(2, 3, 2048)
    for _ in range(3000):
        grad = (torch.randn(3, 2048) * sizes).masked_fill(often_zero & (torch.rand(3, 2048) < 0.95), 0)
        for param, opt in zip(params, opts, strict=True):
            param.zero_().grad = grad
            opt.step()
        updates = torch.stack(params)
        squares, largest = squares + updates.square(), torch.maximum(largest, updates.abs())
    assert_ran(opts[0], kernel, [grad])
    for row in range(3):
        for size in sizes[row].unique():
            ours, theirs = squares[:, row, sizes[row] == size].mean(1).sqrt()
            assert 0.85 < ours / theirs < 1.15
            ours, theirs = largest[:, row, sizes[row] == size].amax(1)
            assert 0.5 < ours / theirs < 2


@kernels
@pytest.mark.parametrize("state_dtype", ["8bit", BF16])
def test_a_slow_average_does_not_stall(kernel, state_dtype):
    opt = so.Adam([torch.zeros(4096)], state_dtype=state_dtype, stochastic_rounding=True, kernel=kernel)
    for size, wanted in ((1.0, 1 - 0.999**300), (0.0, (1 - 0.999**300) * 0.999**300)):
        for _ in range(300):
            opt.step(grads=[torch.full([4096], size)])
        assert expanded(opt)["exp_avg_sq"].mean().item() == pytest.approx(wanted, rel=0.02)


@pytest.mark.parametrize("name", RULES)
def test_every_rule_follows_its_float32_self(name):
    """The kernels share no code that knows a rule, so the portable one stands for both."""
    options = {**cases(name)[-1], "kernel": "portable"}
    starts = [torch.randn(shape).to(BF16) for shape in [(96, 50), (4, 3)]]
    ours, wide = [start.clone() for start in starts], [start.float() for start in starts]
    opts = build(name, ours, state_dtype="8bit", master_weights=True, **options), build(name, wide, **options)
    for _ in range(4):
        grads = [gradient(name, start) for start in starts]
        opts[0].step(grads=grads)
        opts[1].step(grads=[grad.float() for grad in grads])
    large, small = (opts[0].state[param] for param in ours)
    moved = (wide[0] - starts[0]).norm()
    assert (large["master_param"] - wide[0]).norm() < 0.1 * moved
    torch.testing.assert_close(
        small["master_param"], wide[1], rtol=0, atol=0.05 * (wide[1] - starts[1]).abs().max()
    )
    kept = {
        "master_param",
        *getattr(opts[0]._spec.rule, "weights", ()),
        *getattr(opts[0]._spec.rule, "_cancelling", ()),
    }
    for key, value in large.items():
        if torch.is_tensor(value) and value.shape == ours[0].shape:
            assert value.itemsize == (4 if key in kept else 1), key
    assert opts[0].state_dict(expand=True)["state"][0].keys() - kept == opts[1].state[wide[0]].keys() - kept


@kernels
@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(torch.float32, "8bit"), (torch.float32, BF16), (BF16, None)]
)
def test_centred_rmsprop_keeps_the_averages_that_it_subtracts_wide(kernel, dtype, state_dtype):
    """Rounded apart, they leave a negative variance where the gradients are steady."""
    params = [torch.zeros(4096, dtype=dtype), torch.zeros(4096)]
    options = {"lr": 1e-3, "alpha": 0.9, "momentum": 0.5, "centered": True}
    ours = so.RMSprop(params[:1], **options, state_dtype=state_dtype, kernel=kernel)
    theirs = torch.optim.RMSprop(params[1:], **options)
    for count in range(80):
        ours.param_groups[0]["stochastic_rounding"] = count > 0
        params[1].grad = (1 + 0.03 * torch.randn(4096)).to(dtype).float()
        step(ours, kernel, [params[1].grad.to(dtype)])
        theirs.step()
    assert params[0].float().mean().item() == pytest.approx(params[1].mean().item(), rel=0.02)
    plain = so.RMSprop(params[:1], state_dtype="8bit", kernel=kernel)
    step(plain, kernel, params[:1])
    assert "square_avg_codes" in plain.state[params[0]]


@pytest.mark.parametrize("name", ["Adagrad", "RowWiseAdagrad"])
@pytest.mark.parametrize("state_dtype", [None, "8bit"])
def test_sparse_rows_of_a_half_are_rounded_without_bias(name, state_dtype):
    ours, wide = torch.ones(200, 64, dtype=BF16), torch.ones(200, 64)
    narrow = build(
        name, [ours], lr=1e-3, state_dtype=state_dtype, stochastic_rounding=True, kernel="portable"
    )
    reference = build(name, [wide], lr=1e-3, kernel="portable")
    for _ in range(20):
        grad = sparse_gradient(wide, 100).coalesce().abs()
        narrow.step(grads=[grad])
        reference.step(grads=[grad])
    assert (1 - ours.float()).mean().item() == pytest.approx((1 - wide).mean().item(), rel=0.03)


@so.rule(lr=0.1)
class Normalised:
    """Reaches over the batch, and starts from a norm."""

    def init(self, param: torch.Tensor, options: dict[str, float]) -> dict[str, torch.Tensor]:
        return {"m": torch.zeros_like(param), "seen": torch.zeros_like(param, dtype=torch.uint8)}

    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        torch._foreach_lerp_(batch.state["m"], batch.grads, 0.5)
        torch._foreach_add_(batch.state["seen"], 1)
        norm = torch.stack([m.square().sum() for m in batch.state["m"]]).sum().sqrt()
        for p, m in zip(batch.params, batch.state["m"]):  # noqa: B905
            p.sub_(m / norm * options["lr"])


def test_a_rule_that_reaches_over_the_batch_still_gets_all_of_it():
    ours, wide = ([torch.zeros(shape) for shape in [(64, 64), (5,), (100, 50)]] for _ in range(2))
    opts = Normalised(ours, state_dtype="8bit"), Normalised(wide)
    for _ in range(3):
        grads = [torch.randn_like(param) for param in ours]
        for opt in opts:
            opt.step(grads=grads)
    for found, wanted in zip(ours, wide, strict=True):
        assert (found - wanted).norm() < 0.05 * wanted.norm()
    assert opts[0].state[ours[0]].keys() == {"step", "m_codes", "m_scale", "seen"}
    assert (expanded(opts[0])["seen"] == 3).all()


@so.rule(lr=0.1)
class FromTheMean:
    def init(self, param: torch.Tensor, options: dict[str, float]) -> dict[str, torch.Tensor]:
        return {"mean": torch.zeros_like(param) + param.mean()}

    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        torch._foreach_add_(batch.params, batch.grads, alpha=-options["lr"])


def test_an_init_that_reads_the_whole_tensor_gets_it():
    param = torch.tensor([1.0, 3.0]).repeat_interleave(100000)
    opt = FromTheMean([param], state_dtype="8bit", kernel="portable")
    opt.step(grads=[torch.zeros_like(param)])
    assert (expanded(opt)["mean"] == 2).all()


@kernels
def test_each_group_has_its_own_formats_and_complex_state_stays_wide(kernel):
    dtypes = [BF16, BF16, torch.float32, FP16, torch.complex64]
    params = [torch.ones(4096, dtype=dtype) for dtype in dtypes]
    own = [{"state_dtype": None}, {"state_dtype": torch.float32}, {}, {"state_dtype": BF16}, {}]
    groups = [{"params": [param], **options} for param, options in zip(params, own, strict=True)]
    opt = so.Adam(groups[:3], lr=0.25, state_dtype="8bit", kernel=kernel)
    for group in groups[3:]:
        opt.add_param_group(group)
    step(opt, kernel, [torch.ones_like(param) for param in params])
    found = [state.get("exp_avg", state.get("exp_avg_codes")).dtype for state in map(opt.state.get, params)]
    assert found == [BF16, torch.float32, torch.int8, BF16, torch.complex64]
    for param in params:
        torch.testing.assert_close(param, torch.full_like(param, 0.75))


@pytest.mark.parametrize("value", [FP16, torch.int8, "int8", 8, ["8bit"]])
def test_other_formats_are_refused(value):
    words = (
        r"state_dtype is .*, but must be None, torch.float32, torch.bfloat16, '8bit', 'float32' or 'bfloat16'"
    )
    with pytest.raises(ValueError, match=words):
        so.Adam([torch.ones(1)], state_dtype=value, kernel="portable")
    opt = so.Adam([param := torch.ones(1)], kernel="portable")
    with pytest.raises(ValueError, match=words):
        opt.add_param_group({"params": [torch.ones(1)], "state_dtype": value})
    opt.param_groups[0]["state_dtype"] = value
    with pytest.raises(ValueError, match=words):
        opt.step(grads=[param])
    assert param == 1


@pytest.mark.parametrize("option", [{"state_dtype": BF16}, {"stochastic_rounding": True}])
def test_lbfgs_refuses(option):
    for params, common in ([torch.ones(1)], option), ([{"params": [torch.ones(1)], **option}], {}):
        with pytest.raises(ValueError, match=f"LBFGS cannot use {min(option)}"):
            so.LBFGS(params, **common)


def test_the_native_kernel_never_rounds_to_the_nearest_in_place_of_at_random():
    params = [torch.ones(4096, dtype=BF16) for _ in range(2)]
    for param, kernel in zip(params, ("portable", "native"), strict=True):
        so.SGD([param], lr=1e-3, stochastic_rounding=True, kernel=kernel).step(grads=[torch.ones_like(param)])
    assert_same(*params)
    assert (params[0] < 1).any()


def test_the_random_bits_of_two_steps_are_unrelated():
    offsets, seeds = torch.arange(16384), [rounding.seed_of(step, 0) for step in range(1, 200)]
    counters = [rounding.counters_at(offsets, seed, rounding.first_counter(seed, 0, 0)) for seed in seeds]
    correlations = torch.corrcoef(rounding.random_bits(torch.stack(counters), 16).double())
    assert correlations.fill_diagonal_(0).abs().max() < 0.05
