"""Rules in ordinary tensor code, with reductions: each target against the rule's own text, run by torch."""

import math

import pytest
import torch
from notebook import define
from reference import Twins, assert_close, assert_same, cases, described, source_of, sparse_gradient
from targets import assert_same_on_any_threads, assert_stepped
from torch import Tensor

import scriptoptim as so
from scriptoptim._native.forms import forms_of
from scriptoptim._native.stages import Stages

# Around a register, a chunk and a share, with rows and columns both short and long.
SHAPES = [(), (1,), (515,), (70_001,), (1, 1), (1, 37), (37, 1), (19, 33), (3, 40_003), (20_011, 5)]
SHAPES += [(300, 257), (5, 1, 7), (7, 130, 131), (600, 3, 4, 4), (2, 3, 2, 3, 2)]


def assert_kernels_agree(rule, device, shapes=SHAPES, dtype=torch.float64, **options):
    starts = [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]
    grads = [[torch.randn_like(start) for start in starts] for _ in range(3)]
    results = []
    for kernel in ("native", "portable"):
        params = [start.clone() for start in starts]
        opt = rule(params, kernel=kernel, **options)
        for given in grads:
            opt.step(grads=given)
            assert_stepped(opt, kernel, len(params))
        results.append([(param, opt.state[param]) for param in params])
    for (found, state), (wanted, wanted_state) in zip(*results, strict=True):
        assert_close(found, wanted, f"the parameter of shape {found.shape}")
        assert state.keys() == wanted_state.keys()
        for key in state:
            assert_close(state[key], wanted_state[key], f"{key} of shape {found.shape}")


@so.rule(lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.01)
class LAMB:
    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return {"exp_avg": torch.zeros_like(param), "exp_avg_sq": torch.zeros_like(param)}

    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        beta1, beta2 = options["beta1"], options["beta2"]
        for p, g, m, v in zip(batch.params, batch.grads, batch.state["exp_avg"], batch.state["exp_avg_sq"]):  # noqa: B905
            m.lerp_(g, 1.0 - beta1)
            v.lerp_(g * g, 1.0 - beta2)
            u = m / (1.0 - beta1**batch.step) / ((v / (1.0 - beta2**batch.step)).sqrt() + options["eps"])
            u = u + options["weight_decay"] * p
            size, length = torch.linalg.vector_norm(p), torch.linalg.vector_norm(u)
            p.sub_(u * (options["lr"] * torch.where((size > 0) & (length > 0), size / length, 1.0)))


def test_lamb_as_a_user_writes_it_equals_timm(target):
    params = [torch.randn(shape, device=target) for shape in SHAPES] + [torch.zeros(9, device=target)]
    params.append(torch.randn(2, 3, 4, 5, device=target).contiguous(memory_format=torch.channels_last))
    twins = Twins("LAMB", params, "portable", lr=0.1)
    ours = LAMB(params, lr=0.1, kernel="native")
    for _ in range(3):
        grads = [torch.randn_like(param) for param in params]
        twins.step_theirs(grads)
        ours.step(grads=grads)
        assert_stepped(ours, "native", len(params))
    for param, copy in zip(params, twins.copies, strict=True):
        assert_close(param, copy)


@pytest.mark.parametrize("name", ["Adafactor", "RowWiseAdagrad"])
def test_rows_and_columns_of_every_shape(name, target):
    params = [torch.randn(shape, device=target) for shape in SHAPES]
    Twins(name, params, "native", **cases(name)[-1]).run()


@pytest.mark.parametrize("kernel", ["native", "portable"])
@pytest.mark.parametrize("eps1", [1e-30, 0.0])
def test_adafactor_leaves_a_row_without_gradient_where_the_square_of_eps1_is_zero(eps1, kernel):
    ours, grad = torch.randn(5, 7), torch.randn(5, 7)
    grad[2] = 0.0
    start, theirs = ours.clone(), ours.clone()
    theirs.grad = grad
    torch.optim.Adafactor([theirs], eps=(1e-15, 1e-3)).step()  # With these, it makes that row NaN.
    opt = so.Adafactor([ours], eps=(eps1, 1e-3), kernel=kernel)
    opt.step(grads=[grad])
    assert_stepped(opt, kernel, 1)
    assert_close(ours, theirs)
    assert_same(ours[2], start[2])


RULES = {
    "over a tensor, in sequence": (
        [
            "for a, b, m in zip(p, g, batch.state['m']):",
            "    c = (b - b.mean()) / (b.abs().max() + b.norm(p=1) / b.numel())",
            "    m.copy_(0.5 * m + c.square().sum() - c.amin())",
            "    if bool(m > 2.0) and bool((c != 0.0).any()):",
            "        a.mul_(0.75)",
            "    a.sub_(torch.atan2(c, m) + (c * a).sum().tanh() * torch.linalg.vector_norm(c, 3))",
        ],
        '{"m": param.new_zeros(())}',
        SHAPES,
    ),
    "over rows and columns in one pass": (
        [
            "for a, b, m in zip(p, g, batch.state['m']):",
            "    rows, columns = b.abs().amax(-1, keepdim=True), b.sum(-2, keepdim=True)",
            "    m.copy_(torch.maximum(m, b.amax(-2, keepdim=True)))",
            "    c = b / rows - columns.tanh() + m",
            "    a.sub_(c * c.norm(2, -1, True).tanh() + c.mean([-1, -2], keepdim=True))",
        ],
        '{"m": param.sum(-2, keepdim=True) * 0.0}',
        [shape for shape in SHAPES if len(shape) > 1],
    ),
    "over the batch": (
        [
            "total, most = 0.0, 0.0",
            "for b in g:",
            "    total += float(b.square().sum())",
            "    most = max(most, float(b.abs().max()))",
            "torch._foreach_add_(batch.state['m'], g, alpha=most / math.sqrt(total))",
            "norm = torch.stack(torch._foreach_norm(batch.state['m'])).norm()",
            "for a, m in zip(p, batch.state['m']):",
            "    a.sub_(m * len(p) / norm)",
        ],
        '{"m": torch.zeros_like(param)}',
        [*SHAPES, *[(3,)] * 300],
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_reductions(name, target):
    lines, init, shapes = RULES[name]
    assert_kernels_agree(define(*lines, init=init, maximize=True), target, shapes, max_grad_norm=300.0)


def test_selects_and_masks_in_a_plain_loop(target):
    rule = define(
        "for a, b, m in zip(p, g, batch.state['m']):",
        "    agrees = (a * b > 0) | ((m <= 0.1) & ~b.isnan())",
        "    m.add_(b.clamp(-0.5, 0.5) * agrees).masked_fill_(b >= 1.0, 0.25)",
        "    a.sub_(torch.where(agrees ^ (m == 0.25), m.relu(), b.clamp(min=m)) + (a < b).to(a.dtype))",
    )
    assert_kernels_agree(rule, target, SHAPES[:4])


# As ports of AdamP, ADOPT, Fromage and gradient centralisation write them, and then Adan's clipping.
IDIOMS = [
    [
        "for a, b, m in zip(p, g, batch.state['m']):",
        "    if batch.step == 1.0:",
        "        m.copy_(b.nan_to_num())",
        "        continue",
        "    u = b - b.mean(list(range(1, b.dim())), keepdim=True) if b.dim() > 1 else b.clone()",
        "    u[u * m < 0.0] = 0.25",
        "    cosine = torch.cosine_similarity(a.view(1, -1), b.view(1, -1), dim=1).squeeze()",
        "    m.lerp_(u, 0.5).add_(cosine.expand(a.shape) / torch.count_nonzero(u).clamp(min=1))",
        "    a.sub_(m * torch.norm(a) / (torch.norm(b, p=1) + 1.0))",
    ],
    [
        "least = min([float(b.sum()) for b in g])",
        "some, every = any([bool(b.max() > 2.0) for b in g]), all([bool(b.max() > 2.0) for b in g])",
        "total, count = torch.zeros(1, dtype=p[0].dtype), 0",
        "for b in g:",
        "    if b.numel() == 1:",
        "        continue",
        "    total.add_(b.pow(2).sum())",
        "    count += 1",
        "for a, b in zip(p, g):",
        "    a.sub_(b * least / total.sqrt().item() + count + 2.0 * float(some) + float(every))",
    ],
]


@pytest.mark.parametrize("lines", IDIOMS, ids=["tensor", "batch"])
def test_idioms_equal_their_text_in_plain_python(lines):
    rule = define(*lines)
    params = [torch.randn(shape, dtype=torch.float64) for shape in [(), (515,), (6, 6), (9, 1), (4, 3, 2, 2)]]
    copies, state = [param.clone() for param in params], [torch.zeros_like(param) for param in params]
    opt = rule(params, kernel="native")
    for step in (1.0, 2.0, 3.0):
        grads = [torch.randn_like(param) for param in params]
        opt.step(grads=grads)
        assert_stepped(opt, "native", len(params))
        rule._spec.rule().update(so.Batch(copies, grads, {"m": state}, {}, step), {})
    for param, copy in zip(params, copies, strict=True):
        assert_close(param, copy)


def test_a_batch_is_a_group_of_one_dtype_and_one_count(target):
    rule = define("torch._foreach_sub_(p, g, alpha=1.0 / float(torch.stack(torch._foreach_norm(g)).norm()))")
    dtypes = [torch.float32, torch.float64, torch.float32, torch.float32, torch.float32]
    params = [torch.zeros(1, dtype=dtype, device=target) for dtype in dtypes]
    opt = rule([{"params": params[:4]}, {"params": params[4:]}], kernel="native")
    grads = [torch.full_like(param, value) for param, value in zip(params, (3, 7, 4, 12, 9), strict=True)]
    opt.step(grads=[*grads[:3], None, grads[4]])
    opt.step(grads=grads)
    assert_stepped(opt, "native", 5)
    assert [param.item() for param in params] == pytest.approx([-1.2, -2, -1.6, -1, -2])

    # One tensor that the kernel cannot take sends its whole batch to the portable one.
    params = [torch.zeros(1, device=target), torch.zeros(4, device=target)[::2]]
    opt = rule(params, kernel="native")
    opt.step(grads=[torch.tensor([3.0], device=target), torch.tensor([4.0, 0.0], device=target)])
    assert_stepped(opt, "portable", 2)
    assert [param[0].item() for param in params] == pytest.approx([-0.6, -0.8])


def test_a_maximum_is_nan_if_any_term_is(target):
    lines, init, _ = RULES["over rows and columns in one pass"]
    param, grad = (torch.ones(300, 257, dtype=torch.float64, device=target) for _ in range(2))
    grad[150, 100] = math.nan
    opt = define(*lines, init=init)([param], kernel="native")
    opt.step(grads=[grad])
    assert_stepped(opt, "native", 1)
    assert opt.state[param]["m"].isnan().nonzero().tolist() == [[0, 100]]


@pytest.mark.parametrize("name", ["LAMB", "Adafactor", "Prodigy"])
def test_the_bits_do_not_depend_on_the_number_of_threads(name):
    starts = [torch.randn(shape) for shape in [*SHAPES, (700, 999)]]
    assert_same_on_any_threads(name, starts)


def test_a_long_sum_keeps_its_precision():
    param = torch.zeros(2**22, 4)
    rule = define("for a, b in zip(p, g):", "    a.add_(b.mean(0, keepdim=True) + b.mean())")
    opt = rule([param], kernel="native")
    opt.step(grads=[torch.full_like(param, 0.1)])
    assert_stepped(opt, "native", 1)
    assert param[-1].tolist() == pytest.approx([0.2] * 4, rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sparse_rows_of_a_rule_that_reduces_them(dtype, target):
    params = [torch.randn(shape, dtype=dtype, device=target) for shape in [(3000, 19), (30,), (40, 5, 4)]]
    own, options = {"master_weights": True}, cases("RowWiseAdagrad")[-1]
    twins = Twins("RowWiseAdagrad", params, "native", own=own, **options)
    for _ in range(3):
        twins.step([sparse_gradient(param, len(param)) for param in params])
        assert_stepped(twins.ours, "native", 3)
    for param, copy in zip(params, twins.copies, strict=True):
        assert_close(twins.ours.state[param].get("master_param", param), copy)
        assert_close(twins.ours.state[param]["sum"], twins.theirs.state[copy]["sum"])


def test_state_of_another_shape_than_the_kernel_expects_is_never_touched():
    """A kernel's file is named after `update` alone, so these two rules share one."""
    lines = ["for a, b, m in zip(p, g, batch.state['m']):", "    a.sub_(m.add_(b.sum()))"]
    counts = []
    for init in ("torch.zeros_like(param)", "param.new_zeros(())"):
        param = torch.zeros(100)
        opt = define(*lines, init=f'{{"m": {init}}}')([param], kernel="native")
        for _ in range(3):
            opt.step(grads=[torch.ones(100)])
        assert param.tolist() == [-600] * 100
        counts.append(described(opt.module)["last_step"]["native"])
    assert counts[0] == 1


@pytest.mark.parametrize(("rule", "count"), [(so.Adafactor, 3), (LAMB, 2), (so.LARS, 2), (so.Lion, 1)])
def test_a_matrix_is_read_in_the_fewest_passes(rule, count):
    forms = forms_of(source_of(rule([torch.ones(3, 5)], lr=0.1, kernel="portable")).module)
    program = forms.programs[2]
    assert sum(each.axes == program.grad.axes for each in Stages(program).passes) == count
