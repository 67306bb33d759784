"""From a rule's graph to its reach, its program and its text."""

import pytest
import torch
from expecttest import assert_expected_inline
from notebook import define
from reference import KERNELS
from targets import assert_stepped, rendered

import scriptoptim as so
from scriptoptim._native.tensors import is_pointwise
from scriptoptim._optim import BUILT_IN
from scriptoptim._optim.engines import traits_of


def reach(kind):
    return traits_of(kind._spec.rule, kind._spec.name).reach


def test_the_reach_of_the_built_in_rules():
    wider = {name: reach(kind) for name, kind in BUILT_IN.items() if reach(kind) != "element"}
    by_tensor = ("Adafactor", "Muon", "LBFGS", "LAMB", "LARS", "StableAdamW", "NorMuon", "SOAP")
    assert wider == {**dict.fromkeys(by_tensor, "tensor"), "RowWiseAdagrad": "row"}


def test_the_foreach_operators_that_are_not_pointwise():
    names = {
        name.removeprefix("_foreach_").removesuffix("_")
        for name in dir(torch)
        if name.startswith("_foreach_")
    }
    others = {name for name in names if not is_pointwise(name)}
    assert {"max", "norm"} <= others <= {"max", "norm", "powsum", "mm", "copy", "zero"}
    assert others >= names & {"powsum", "mm"}


LOOP = "for a, b in zip(p, g):"
REACHES = {
    "element": [
        ["torch._foreach_sub_(p, g)"],
        ["torch._foreach_sub_(p, torch._foreach_sinh(g))"],  # No target has it.
        [LOOP, "    a.sub_(torch.where(b > 0.0, b, a).clamp(-1.0, 1.0))"],
        [LOOP, "    a.sub_(b.sinh())"],
        ["for i in range(len(p)):", "    p[i] -= g[i]"],
        [LOOP, "    a.sub_(b.to(p[0].dtype))"],  # A batch has one dtype.
        [LOOP, "    if batch.step == 1.0:", "        continue", "    a[b > 0.0] = 0.0"],
    ],
    "row": [
        [LOOP, "    a.sub_(b / b.flatten(1).norm(2, dim=1).unsqueeze(1) if a.dim() == 2 else b)"],
    ],
    "tensor": [
        ["torch._foreach_sub_(p, torch._foreach_div(g, torch._foreach_norm(g)))"],
        [LOOP, "    a.sub_(b / b.norm())"],
        ["for i in range(len(p)):", "    p[i].sub_(g[i] / batch.state['m'][i].max())"],
        ["norms = [b.norm() for b in g]", "torch._foreach_sub_(p, torch._foreach_div(g, norms))"],
        ["torch._foreach_sub_(p, torch._foreach_max(g))"],
        ["for i in range(len(p)):", "    p[i] -= g[i].median()"],
        ["p[0].sub_(g[0] / g[0].norm())"],
        [
            *(LOOP, "    u = b.clone()", "    if b.dim() > 1:", "        u = b * 2.0"),
            *("        if b.numel() < 3:", "            continue", "    a.sub_(u.sub_(b.median()))"),
        ],
        [LOOP, "    if b.numel() < 3:", "        continue", "    a.data.view(-1)[0].sub_(b.median())"],
        ["torch._foreach_sub_(p, g, alpha=1.0 / float(g[0].norm()))"],
    ],
    "batch": [
        ["torch._foreach_sub_(p, g, alpha=1.0 / float(torch.stack(torch._foreach_norm(g)).norm()))"],
        [
            "total = 0.0",
            LOOP,
            "    total += float(b.square().sum())",
            "torch._foreach_sub_(p, g, alpha=total)",
        ],
        ["total = torch.zeros(())", LOOP, "    total.add_(b.sum())", LOOP, "    a.sub_(total)"],
        ["total = sum([float(b.sum()) for b in g])", "torch._foreach_sub_(p, total)"],
        ["torch._foreach_sub_(p, g, alpha=1.0 / len(p))"],
        [LOOP, "    a.sub_(b / g[1].norm())"],
        [
            "total = 0.0",
            *(LOOP, "    total += float(b.sum()) if b.dim() == 1 else 0.0"),
            *(LOOP, "    a.sub_(total if b.dim() == 2 else 0.0)"),
        ],
        [LOOP, "    for c in g:", "        a.sub_(c.sum())"],
        ["for i in range(len(p)):", "    p[i].sub_(g[i - 1].sum())"],
        ["for i in range(1, len(p)):", "    p[i].sub_(g[i])"],
        ["n = 0", LOOP, "    n += 1", "    a.sub_(b.median() / n)"],
        ["n, t = 0, 0.0", LOOP, "    t = t + 1.0 if n > 0 else t", "    n += 1", "torch._foreach_sub_(p, t)"],
        ["sums = torch.zeros(2)", LOOP, "    sums[0] += b.sum()", LOOP, "    a.sub_(sums[0])"],
        ["top = torch.zeros(())", LOOP, "    torch.max(b.median(), top, out=top)", "    a.sub_(top)"],
        [LOOP, "    if bool(b.sum() > 0.0):", "        break", "    a.sub_(b)"],
        ["seen: list[float] = []", LOOP, "    a.sub_(b * len(seen))", "    seen.append(1.0)"],
        [
            "bad: list[Tensor] = []",
            *(LOOP, "    if bool(b.isnan().any()):", "        bad.append(b)"),
            *("if len(bad) == 0:", "    torch._foreach_sub_(p, g)"),
        ],
    ],
}


@pytest.mark.parametrize(
    ("wanted", "lines"), [(key, lines) for key, cases in REACHES.items() for lines in cases]
)
def test_reach(wanted, lines):
    assert reach(define(*lines)) == wanted


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("for a in p: a.sub_(a.cumsum(0))", "it uses aten::cumsum"),
        ("torch._foreach_sub_(p, torch._foreach_sinh(g))", "it uses torch._foreach_sinh"),
        ("torch._foreach_sub_(p, math.gamma(batch.step))", "it uses aten::gamma"),
        ("for a in p: a.copy_(torch.nn.functional.softmax(a, 0))", "it uses aten::softmax"),
        ("for a in p: a.sub_(float(a.is_cuda))", "it uses prim::is_cuda"),
        ("for a in p: a.sub_(a.view(len(p), -1).sum())", "it uses aten::view"),
        # torch holds these as integers or bools, which do not keep a half.
        ("for a in p: a.sub_(torch.full_like((a > 0).sum(), 0.5))", "it uses aten::full_like"),
        ("for a in p: a.sub_((a > 0).sum().copy_(a.mean()))", "it uses aten::copy_"),
        ("for a in p: a.mul_((a > 0).masked_fill(a > 1, 0.5))", "it uses aten::masked_fill"),
        (
            "for a in p: a.clamp_(0.0, 1.0 if batch.step > 2.0 else None)",
            "it chooses by an `if` between things of different kinds or shapes",
        ),
        ("while float(batch.step) < 0.0: torch._foreach_mul_(p, 0.5)", "it has a loop"),
    ],
)
def test_a_rule_with_no_kernel_is_told_which_line_stood_in_the_way(line, reason):
    with pytest.raises(RuntimeError) as caught:
        define("torch._foreach_sub_(p, g)", line)([torch.ones(3)], kernel="native")
    assert f"Own has no native kernel: {reason} (<cell " in str(caught.value)
    assert str(caught.value).endswith(f", line 7: {line})")


@pytest.mark.parametrize(
    "lines",
    [
        ["own = [a for a in p]", "torch._foreach_mul_(own, 0.5)"],
        ["torch._foreach_mul_([p[0]], 0.5)"],
        ["torch._foreach_mul_(p[:1], 0.5)"],
        ["a, b = list(p), list(g)", "torch._foreach_mul_(a, b)"],
        ["if options['lr'] > 5.0:", "    for a in p:", "        torch._foreach_mul_([a], 0.5)"],
    ],
)
def test_a_write_that_torchscript_would_delete_is_refused(lines):
    with pytest.raises(
        ValueError, match=r"in-place foreach operator on a list that it built .*_foreach_mul_"
    ):
        define("torch._foreach_sub_(p, g)", *lines)([torch.ones(3)], kernel="portable")


def test_a_loop_is_named_by_its_first_line():
    with pytest.raises(RuntimeError, match=r"it has a loop .*, line 6: for a in p:\)"):
        define("for a in p:", "    a.mul_(0.5)", "    break")([torch.ones(3)], kernel="native")


def test_a_count_of_the_batch_does_not_mix_with_dimensions():
    rule = define("n = 0", LOOP, "    n += 1", LOOP, "    a.sub_(b / n if b.dim() > 1 else b)")
    with pytest.raises(RuntimeError, match="it mixes the batch's tensors"):
        rule([torch.ones(3)], kernel="native")


def test_the_dimensions_that_have_no_kernel_are_told(caplog):
    rule = define(LOOP, "    a.sub_(b.cumsum(0) if b.dim() == 2 else b)")
    rule([torch.ones(3)])
    assert "has no native kernel" not in caplog.text
    rule([torch.ones(3), torch.ones(3, 3)])
    assert "Own has no native kernel for 2-dimensional tensors: it uses aten::cumsum (<cell " in caplog.text


@pytest.mark.parametrize("test", ["options['lr'] > 0.0", "options['lr'] == options['other']"])
def test_state_whose_shape_an_option_decides_is_not_packed(test):
    lines = ["for a, b, m in zip(p, g, batch.state['m']):", "    a.sub_(b * m)"]
    assert (
        reach(define(*lines, init=f'{{"m": param.abs() if {test} else param.norm()}}', other=0.5)) == "tensor"
    )


def test_rules_that_differ_in_a_tuple_do_not_share_a_kernel():
    params = [torch.zeros(3), torch.zeros(3)]
    for param, y in zip(params, (2.0, 3.0), strict=True):
        rule = define(
            f"x, y = (1.0, {y}) if batch.step > 0.0 else (0.0, 0.0)", "torch._foreach_add_(p, x * y)"
        )
        rule([param], kernel="native").step(grads=[torch.ones(3)])
    assert [param[0].item() for param in params] == [2, 3]


def halve(tensors: list[torch.Tensor]) -> None:
    torch._foreach_mul_(tensors, 0.5)


@so.rule()
class HalvesThroughACall:
    def init(self, param: torch.Tensor, options: dict[str, float]) -> dict[str, torch.Tensor]:
        return {}

    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        halve(batch.params)
        halve([param for param in batch.params])  # noqa: C416


def test_a_write_that_inlining_would_lose_is_refused():
    with pytest.raises(ValueError, match="on a list that it built"):
        HalvesThroughACall([torch.ones(3)], kernel="portable")


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("lr", "wanted"), [(1.0, (-6.0, 0.0)), (0.0, (1.0, 3.0))])
def test_a_list_chosen_by_an_if_is_that_very_list(kernel, lr, wanted):
    rule = define(
        "m = batch.state['m']",
        "chosen = p if options['lr'] > 0.0 else m",
        "torch._foreach_add_(chosen, g)",
        "torch._foreach_sub_(p, 1.0 * options['lr'])",
        "torch._foreach_mul_(chosen, 1.0 + options['lr'])",
        "torch._foreach_sub_(p, 2.0 * options['lr'])",
    )
    param = torch.ones(3)
    opt = rule([param], lr=lr, kernel=kernel)
    for _ in range(3):
        opt.step(grads=[torch.ones(3)])
    assert_stepped(opt, kernel, 1)
    assert (param[0].item(), opt.state[param]["m"][0].item()) == wanted


def test_names_stay_text():
    key = 'a", \\n "??/'
    rule = define(f"torch._foreach_add_(batch.state[{key!r}], g)", init=f"{{{key!r}: param.clone()}}")
    param = torch.ones(3)
    opt = rule([param], kernel="native")
    opt.step(grads=[torch.ones(3)])
    assert_stepped(opt, "native", 1)
    assert opt.state[param][key].tolist() == [2, 2, 2]


def test_the_text_of_sgd():
    rule = rendered(so.SGD([torch.ones(1)], kernel="portable"))
    assert (rule.scalars, rule.state) == (["moving"], ["momentum_buffer"])
    assert_expected_inline(
        rule.text,
        """\
namespace scriptoptim::native {
struct Rule {
  static constexpr int kStreams = 4, kOptions = 5, kScalars = 1;
  static constexpr bool kHasOperands = false;
  static constexpr unsigned hashed_name(int stream) { return stream == 3 ? 3245680071u : 0; }
};

template <>
struct Numbers<0> {
  static constexpr int kPasses = 1;

  static void prepare(const double* options, double step, double* scalars, double* facts,
                      Coefficients& out) {
    const double s2 = options[0];
    const double s3 = options[1];
    const bool s4 = s3 != 0.0;
    const bool s6 = s2 != 0.0;
    const double s9 = options[2];
    const double s10 = scalars[0];
    double s11{}; double s12{};
    if (s6) {
      s11 = s9 * s10;
      s12 = 1.0 - s11;
    }
    const double s15 = options[3];
    bool s16{};
    if (s6) {
      s16 = s15 != 0.0;
    }
    const bool s19 = s6 ? true : false;
    const double s21 = s6 ? 1.0 : s10;
    const double s22 = options[4];
    const double s23 = -s22;
    out.value[0] = s3;
    out.value[1] = s12;
    out.value[2] = s2;
    out.value[3] = s23;
    out.branches = Word(s6) << 0 | Word(s16) << 1 | Word(s4) << 2;
    out.read = 1 << kGrad | unsigned(true) << 0 | unsigned(s19) << 3;
    out.written = unsigned(true) << 0 | unsigned(s19) << 3;
    out.passes = unsigned(true) << 0;
    scalars[0] = s21;
  }
};

template <>
struct Elements<0, 0> {
  static constexpr int kStreams = Rule::kStreams, kInputs = 0, kOutputs = 0;
  static constexpr int kCoefficients = 4;
  static constexpr unsigned kAlwaysRead = 0b11, kEverRead = 0b1011;
  static constexpr unsigned kAlwaysWritten = 0b1, kEverWritten = 0b1001;
  static constexpr Axes kAxes = 4;
  static constexpr Operand kOperands[kMaxOperands] = {};

  template <class V>
  static SCRIPTOPTIM_INLINE void update(V* x, const V* c, Word branches) {
    const V v0 = x[0];
    const V v1 = x[1];
    V v5{};
    if ((branches >> 2 & 1)) {
      v5 = fma(v0, c[0], v1);
    }
    const V v7 = x[3];
    V v8{}; V v13{}; V v14{};
    if ((branches >> 0 & 1)) {
      v8 = v7 * c[2];
      v13 = (branches >> 2 & 1) ? v5 : v1;
      v14 = fma(v13, c[1], v8);
    }
    V v17{}; V v18{};
    if ((branches >> 0 & 1) && (branches >> 1 & 1)) {
      v17 = (branches >> 2 & 1) ? v5 : v1;
      v18 = fma(v14, c[2], v17);
    }
    const V v20 = (branches >> 0 & 1) ? v14 : v7;
    const V v24 = (branches >> 1 & 1) ? v18 : v20;
    const V v25 = (branches >> 2 & 1) ? v5 : v1;
    const V v26 = (branches >> 0 & 1) ? v24 : v25;
    const V v27 = fma(v26, c[3], v0);
    x[0] = v27;
    x[3] = v20;
  }
};
}  // namespace scriptoptim::native
""",
    )
