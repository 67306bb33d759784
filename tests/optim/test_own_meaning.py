"""A user's rule does what its text does in Python, or is refused with the cause."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from notebook import define, live_then_loaded
from reference import KERNELS, assert_close, assert_ran, assert_same, reloaded
from torch import Tensor

import scriptoptim as so
from scriptoptim._optim.own import as_in_python

LOOP = 'for a, b, m in zip(p, g, batch.state["m"]):'
STEP = "torch._foreach_sub_(p, g)"
# No trial gets here, so only the graph can show what follows it.
LATER = "if batch.step > 1000.0:"
kernels = pytest.mark.parametrize("kernel", KERNELS)


def refusal(rule, shape=(3,), **options):
    """The message, which a second attempt gets too."""
    param, messages = torch.ones(shape), []
    for _ in range(2):
        with pytest.raises(ValueError, match=f"^the rule {rule.__name__} is not valid: ") as caught:
            rule([param], kernel="portable", **options)
        messages.append(re.sub(r"own\d+", "", str(caught.value)))
    assert messages[0] == messages[1]
    assert_same(param, torch.ones(shape))
    return messages[0]


def root(tensor: Tensor) -> None:
    tensor **= 0.5


@so.rule(limit=None, rate=0.0)
class InPlace:
    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return {key: torch.full_like(param, 2.0**64) for key in ("named", "listed", "passed")}

    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        for i, (p, g, v) in enumerate(zip(batch.params, batch.grads, batch.state["named"])):  # noqa: B905
            v **= 0.5
            batch.state["listed"][i] **= 0.5
            root(batch.state["passed"][i])
            mask = g > -9.0
            same = mask
            mask &= g > 0.0
            mask |= g < -1.5
            mask ^= g > 1.5
            turn = -batch.step
            turn %= 4.0  # 3, 2, 1, 0, 3, 2
            p -= same * turn * min(1.0, options["limit"]) * (options["rate"] or 0.5)


@kernels
def test_operators_mean_what_they_mean_in_python(kernel):
    opt = InPlace([torch.zeros(4), torch.zeros(4)], kernel=kernel)
    module = live_then_loaded(opt, [torch.tensor([-2.0, -1.0, 1.0, 2.0])] * 2)
    assert [param.tolist() for param in module.params()] == [[-5.5, 0, -5.5, 0]] * 2
    for key in ("named", "listed", "passed"):
        assert module.get_state()[f"state.1.{key}"].tolist() == [2] * 4


@kernels
def test_a_mask_assigns_a_number_in_a_tensor_of_no_dimensions_too(kernel):
    rule = define(LOOP, "    m[b > 0.0] = 0.1 * batch.step", "    a -= m")
    grads = [torch.tensor(grad, dtype=torch.float64) for grad in (1.0, -1.0, [1.0, -1.0])]
    module = live_then_loaded(rule([torch.zeros_like(grad) for grad in grads], kernel=kernel), grads)
    for param, grad in zip(module.params(), grads, strict=True):
        assert_close(param, -2.1 * grad.relu())


def test_operators_that_only_the_portable_kernel_has():
    rule = define(
        LOOP,
        "    m &= b > 0.0",
        "    a -= b",
        "    a[m] %= 4.0",
        "    a[0] //= 0.75",
        init='{"m": torch.ones_like(param, dtype=torch.bool)}',
    )
    opt = rule([torch.zeros(3)], kernel="portable")
    module = live_then_loaded(opt, [torch.tensor([-1.0, 1.0, -1.0])])
    assert module.params()[0].tolist() == [13, 2, 6]
    assert module.get_state()["state.0.m"].tolist() == [False, True, False]


def test_other_script_keeps_torchs_own_compiler():
    define(STEP)([torch.ones(1)], kernel="portable")
    assert torch.jit.frontend.parse_def is torch._sources.parse_def


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m **= 2.0", "step 1, gives 'm' other values"),
        ("a %= -0.5 if batch.step > 4.0 else 1e9", "parameters"),
    ],
)
def test_the_trial_refuses_what_script_reads_differently(line, words, monkeypatch):
    monkeypatch.setattr(as_in_python, "_IN_PLACE", {})
    message = refusal(define(LOOP, "    m += b", "    a -= m", f"    {line}"))
    assert words in message
    assert "than as plain Python" in message


def test_the_trial_switches_on_what_is_off(monkeypatch):
    monkeypatch.setattr(as_in_python, "_IN_PLACE", {})
    rule = define(STEP, "if options['root'] != 0.0:", "    for a in p: a **= 2.0", root=False)
    assert "than as plain Python" in refusal(rule)


def test_the_trial_draws_no_random_numbers_and_allows_a_rule_to():
    rule, before = define(LOOP, "    a -= torch.randn_like(b)"), torch.get_rng_state()
    rule([torch.ones(3)], kernel="portable")
    assert torch.equal(torch.get_rng_state(), before)


def test_a_shape_that_update_fails_on_is_refused_and_any_other_taken():
    rule = define(LOOP, "    a -= b @ b")
    assert "update fails on a parameter of shape [2, 4], with RuntimeError" in refusal(rule, (2, 4))
    square, frozen = torch.zeros(2, 2, requires_grad=True), torch.zeros(2, 4)
    opt = rule([square, frozen], kernel="portable")
    with pytest.raises(ValueError, match=r"shape \[2, 4\]"):
        opt.add_param_group({"params": [torch.ones(2, 4)]})
    opt.step(grads=[torch.ones(2, 2), None])
    assert square.tolist() == [[-2, -2]] * 2


FAULTS = {
    "writes nothing to the state 'm'": [
        [LOOP, "    m = 0.9 * m + b", "    a = a - options['lr'] * m"],
        [LOOP, "    a -= m", "    square = b * b", "    m = m.lerp(square, 0.1)"],
        ["m = batch.state['m']", "m = torch._foreach_add(m, g)", "torch._foreach_sub_(p, m)"],
    ],
    "writes nothing to the parameters": [[LOOP, "    m += b", "    a = a - m"]],
    "update writes nothing": [["pass"], ["new = torch._foreach_sub(p, g)"]],
    "drops the result of `(add|_foreach_sub)`": [
        [LOOP, "    m.mul_(0.9).add(b)", "    a -= m"],
        ["torch._foreach_add_(batch.state['m'], g)", "torch._foreach_sub(p, g)"],
    ],
    "writes batch.grads in place": [
        [LOOP, "    if options['decay'] != 0.0:", "        b.add_(a, alpha=options['decay'])", "    a -= b"],
        [STEP, LATER, "    torch._foreach_mul_(g, 2.0)"],
        [STEP, LATER, "    for b in g: b **= 2.0"],
        [STEP, LATER, "    g[0].data.float().view(-1)[1:].zero_()"],
        [STEP, LATER, "    g[0].type_as(p[0]).chunk(2)[0].zero_()"],
        [STEP, LATER, "    torch.add(p[0], g[0], out=g[0])"],
        [STEP, LATER, "    for b in g: b[b > 0.0] = 0.0"],
        [STEP, LOOP, "    u = b if batch.step > 1000.0 else b.clone()", "    u *= 2.0"],
        [STEP, LATER, "    for _, x in {'g': g[0]}.items(): x.zero_()"],
        [STEP, "x = p[0]", "for _ in range(int(batch.step / 1000.0)):", "    x.zero_()", "    x = g[0]"],
        [STEP, "kept = [p[0]]", LATER, "    kept.insert(0, g[0])", "kept[0].mul_(0.5)"],
    ],
    "new tensors into the batch": [
        [
            STEP,
            "if batch.step % 2.0 == 0.0:",
            "    for i in range(len(p)): batch.state['m'][i] = p[i].clone()",
        ],
        [STEP, LATER, "    batch.state['m'] = torch._foreach_add(p, g)"],
        [STEP, LATER, "    for i in range(len(p)): p[i] = p[i] - g[i]"],
        [STEP, LATER, "    p[0] = batch.state['m'][0].add_(1.0)"],
        [STEP, LATER, "    batch.params = g"],
        [STEP, LATER, "    p.pop()"],
    ],
    "changes the shape or the memory": [[STEP, LATER, "    p[0].set_(g[0])"], [STEP, LATER, "    p[0].t_()"]],
    "writes its options": [[STEP, LATER, "    options['lr'] = 0.0"]],
    "reads 'rate', which is not among its options .*; it has lr, decay": [
        [STEP, LATER, "    torch._foreach_mul_(p, options['rate'])"]
    ],
    "reads 'v', which is not among its state .*; it has m": [
        [STEP, LATER, "    torch._foreach_add_(p, batch.state['v'])"]
    ],
    "sets the scalar 'count": [
        [STEP, LATER, "    batch.scalars['count'] = 1.0"],
        [STEP, "batch.scalars['count' + str(len(p))] = 1.0"],
    ],
    r"reads a tensor's \.grad": [[LOOP, "    a -= a.grad"]],
    r"write `\.to\(torch.bfloat16\)`": [[LOOP, "    a -= b.bfloat16()"]],
    r"write `x.norm\(2, dim=...\)`": [[LOOP, "    a -= b.norm(dim=0)"]],
    r"write `p.copy_\(x\)` for `p.data = x`": [[LOOP, "    a.data = a - b"], [LOOP, "    a.data -= b"]],
    "no class attribute, such as `eps`: make it an option": [[LOOP, "    a -= b + self.eps"]],
    "write a `for` loop": [["torch._foreach_sub_(p, [b for b in g if b.dim() > 0])"]],
    r"take no tensors: write float\(x\)": [[LOOP, "    a -= min(a.norm(), b.norm())"]],
}


@pytest.mark.parametrize(
    ("words", "lines"), [(key, lines) for key, cases in FAULTS.items() for lines in cases]
)
def test_a_faulty_update_is_refused(words, lines):
    assert re.search(words, refusal(define(*lines, decay=0.0, attributes={"eps": 1e-8})))


def test_a_refusal_quotes_the_users_own_line():
    message = refusal(define(STEP, LATER, "    for b in g: b **= 2.0"))
    assert re.search(r"\(<cell -?\d+>, line 8: for b in g: b \*\*= 2.0\); ", message)


@pytest.mark.parametrize(
    ("init", "words"),
    [
        ('{"m": param.float().zero_()}', "init writes the parameter"),
        ('{"step": torch.zeros_like(param)}', "init makes 'step', but that name is taken"),
        ('{"m": torch.full_like(param, options["first"])}', "reads 'first', which is not among its options"),
    ],
)
def test_a_faulty_init_is_refused(init, words):
    assert words in refusal(define(STEP, init=init))


@pytest.mark.parametrize(
    "lines",
    [
        [LOOP, "    u = b.to(torch.bfloat16)", "    u *= 2.0", "    a -= u / 2.0"],
        [LOOP, "    pair = [b, a]", "    pair[1].sub_(pair[0])"],
        ["for b, a in [(y, x) for x, y in zip(p, g)]:", "    a -= b"],
        ["for i in range(len(p)):", "    g[i] = g[i] * 2.0", "    batch.params[i] -= g[i] / 2.0"],
        [LOOP, "    rows = torch.arange(3)", "    m[rows] = 1.0", "    m[b < 0.0] = b[0]", "    a -= m"],
        [LOOP, "    u = torch.zeros(3, 3)", "    u[torch.arange(3) == 1] = 1", "    a -= u.sum(0)"],
        [LOOP, "    a.sub_(b)[b < 0.0] = 0.0"],
        [LOOP, "    moved = bool(a.sub_(b).any()) or False"],
        [LOOP, "    m = m.float()", "    a -= b + m"],
        [STEP, "if 'v' in batch.state:", "    torch._foreach_add_(p, batch.state['v'])"],
        [LOOP, "    with torch.no_grad():", "        a.data.sub_(torch.einsum('i,i->i', [b, b]).mul_(1.0))"],
        ["x = options.get('other')", "on = x is None or x > 0.0", "if on and batch.step:", f"    {STEP}"],
    ],
)
def test_what_only_looks_like_a_fault_is_taken(lines):
    param, grad = torch.zeros(3), torch.ones(3)
    opt = define(*lines)([param], kernel="portable")
    for _ in range(3):
        opt.step(grads=[grad])
    assert (param.tolist(), grad.tolist()) == ([-3] * 3, [1] * 3)


EPS = 1e-8


class Stateless:
    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return {}


@so.rule()
class Counts(Stateless):
    def __init__(self) -> None:
        self.t = 0

    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        self.t += 1
        torch._foreach_sub_(batch.params, batch.grads, alpha=self.t)


@so.rule()
class Remembers(Stateless):
    def __init__(self) -> None:
        self.seen = [0.0]

    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        self.seen.append(batch.step)
        torch._foreach_sub_(batch.params, batch.grads, alpha=len(self.seen))


@so.rule()
class Sums(Stateless):
    def __init__(self) -> None:
        self.total = torch.zeros(())

    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        torch._foreach_sub_(batch.params, self.total.add_(1.0))


@so.rule()
class ReadsAConstant(Stateless):
    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        torch._foreach_sub_(batch.params, EPS)


def scaled(tensor, rate):
    return tensor * rate


@so.rule()
class CallsUnannotated(Stateless):
    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        batch.params[0] -= scaled(batch.grads[0], batch.step)


@so.rule()
class Postponed(Stateless):
    def update(self, batch: "so.Batch", options: dict[str, float]) -> None:
        torch._foreach_sub_(batch.params, batch.grads)


@so.rule()
class Unannotated(Stateless):
    def update(self, batch, options):
        torch._foreach_sub_(batch.params, batch.grads)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        *((rule, "update keeps a value on self") for rule in (Counts, Remembers, Sums)),
        (ReadsAConstant, "no module's constant: make it an option of so.rule, or write the number itself"),
        (CallsUnannotated, "annotate every function's arguments"),
        (Postponed, "no `from __future__ import annotations`"),
        (Unannotated, "must be declared as `def update(self, batch: so.Batch, options: dict[str, float])"),
    ],
)
def test_a_faulty_class_is_refused(rule, words):
    assert words in refusal(rule)


@kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_is_a_copy_of_what_init_returns(kernel, dtype):
    rule = define(
        'for a, b, start, other in zip(p, g, batch.state["start"], batch.state["other"]):',
        "    a -= b + a - start",
        "    other += 1.0",
        init='{"start": param.float(), "other": param.float()}',
    )
    opt = rule([torch.zeros(3, dtype=dtype)], kernel=kernel, master_weights=True)
    module = live_then_loaded(opt, [torch.ones(3, dtype=dtype)])
    assert module.params()[0].tolist() == [-1] * 3
    assert [module.get_state()[f"state.0.{key}"][0] for key in ("start", "other")] == [0, 6]


def test_init_is_tried_with_the_rules_options_and_never_with_zeros():
    """In a process of its own, since script ends it at a remainder by zero."""
    program = """
import copy, io, torch, scriptoptim as so
from notebook import define
init = '{"m": param.new_zeros(param.numel() % (int(options["block"]) - 1))}'
rule = define("torch._foreach_sub_(p, g)", init=init, block=4)
opt = rule([torch.zeros(5)], kernel="portable")
opt.step(grads=[torch.ones(5)])
opt.load_state_dict(opt.state_dict())
print(copy.deepcopy(opt).state_dict()["state"][0]["m"].shape)
"""
    support = Path(__file__).parents[1] / "support"
    done = subprocess.run([sys.executable, "-c", program], cwd=support, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "torch.Size([2])\n"), done.stderr


@kernels
def test_state_that_a_threshold_calls_for_is_made_and_loaded(kernel):
    rule = define(
        "if options['order'] > 1.0:",
        "    torch._foreach_add_(batch.state['m'], g)",
        STEP,
        init='{"m": torch.zeros_like(param)} if options["order"] > 1.0 else {"n": torch.zeros_like(param)}',
        order=1,
    )
    params, grads = [torch.zeros(3), torch.zeros(3)], [torch.ones(3)] * 2
    opt = rule([{"params": params[:1]}, {"params": params[1:], "order": 2}], kernel=kernel)
    opt.step(grads=grads)
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    opt.step(grads=grads)
    opt.param_groups[0]["order"] = 2
    state = live_then_loaded(opt, grads).get_state()
    assert [state[f"state.{i}.m"][0] for i in range(2)] == [6, 8]


def test_state_of_only_some_shapes_is_loaded_in_a_new_process():
    def new_class():
        return define(
            "if 'm' in batch.state: torch._foreach_add_(batch.state['m'], g)",
            init='{"m": torch.zeros_like(param)} if param.dim() == 4 else {"n": torch.zeros_like(param)}',
        )

    grad = torch.ones(2, 2, 2, 2)
    first, second = (new_class()([torch.zeros_like(grad)], kernel="portable") for _ in range(2))
    first.step(grads=[grad])
    second.load_state_dict(first.state_dict())
    assert_same(live_then_loaded(second, [grad]).get_state()["state.0.m"], 7 * grad)


@kernels
def test_a_sparse_gradient_steps_a_rule_with_state_for_each_column(kernel):
    rule = define(
        LOOP,
        "    m += (b * b).sum(0)",
        "    a -= b / (m + 1.0)",
        init='{"m": param.new_zeros(param.shape[1:])}',
        attributes={"sparse": True},
    )
    row = torch.tensor([1.0, 2.0, 3.0])
    # In a square matrix, such state has the shape of one for each row.
    dense = [torch.zeros(rows, 3).index_copy(0, torch.tensor([2]), row[None]) for rows in (4, 4, 3)]
    grads = [dense[0], *(grad.to_sparse(1) for grad in dense[1:])]
    opt = rule([torch.zeros_like(grad) for grad in dense], kernel=kernel)
    for step in range(6):
        opt = reloaded(opt, kernel) if step == 3 else opt
        opt.step(grads=grads)
        assert_ran(opt, kernel, dense)
    for param, grad in zip(opt.params(), dense, strict=True):
        assert_close(param, -sum(grad / (count * row**2 + 1) for count in range(1, 7)))


@pytest.mark.parametrize("bound", ["options['warmup']", "2000"])
def test_a_branch_that_opens_late_is_tried_too(bound):
    late = define(
        "for a, b in zip(p, g):",
        "    a -= b",
        f"    if batch.step > {bound}:",
        "        a -= b / (b.norm() or 1.0)",
        warmup=50,
    )
    with pytest.raises(ValueError, match=r"at step (51|2001), gives the parameters other values"):
        late([torch.ones(3)], kernel="portable")


def test_a_plus_sign():
    rule = define("for a, b in zip(p, g):", "    a -= torch.where(b > 0, +1.0, -1.0)")
    rule([param := torch.zeros(2)], kernel="portable").step(grads=[torch.tensor([3.0, -3.0])])
    assert param.tolist() == [-1, 1]
