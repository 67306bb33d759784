"""Rules that users write with `so.rule`."""

import copy
import io
import linecache
import math
import pickle
import re
import runpy
from pathlib import Path

import pytest
import torch
from reference import KERNELS, assert_close, assert_same, described, reloaded
from runner_support import classifier, examples, python_loop, save_data, save_job, train, weights

import scriptoptim as so
from scriptoptim._native import kernels, operators
from scriptoptim._native.fingerprint import update_graph

EXAMPLE = Path(__file__).parent.parent / "tools/examples/lion.py"
Lion = runpy.run_path(str(EXAMPLE))["Lion"]


class PlainLion(torch.optim.Optimizer):
    """Algorithm 2 of the paper."""

    def __init__(self, params, lr, weight_decay):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            m = self.state[p].get("m", 0.0)
            p -= group["lr"] * (torch.sign(0.9 * m + 0.1 * p.grad) + group["weight_decay"] * p)
            self.state[p]["m"] = 0.99 * m + 0.01 * p.grad


@pytest.mark.parametrize("kernel", KERNELS)
def test_lion_by_hand(kernel):
    param = torch.tensor([1.0, -2.0, 4.0])
    opt = Lion([param], 0.5, (0.5, 0.75), weight_decay=1.0, kernel=kernel)
    assert opt.kernel == kernel
    opt.step(grads=[torch.tensor([4.0, -8.0, 0.0])])
    assert (param.tolist(), opt.state[param]["exp_avg"].tolist()) == ([0, -0.5, 2], [1, -2, 0])
    module = reloaded(opt, kernel)
    for grad, wanted in [([-0.5, 4, 4], [-0.5, -0.75, 0.5]), ([-1, 0, -1], [0.25, 0.125, 0.25])]:
        module.step([torch.tensor(grad, dtype=torch.float32)])
        assert module.params()[0].tolist() == wanted
    assert module.get_state()["state.0.exp_avg"].tolist() == [0.21875, -0.375, 0.5]
    assert described(module)["rule"] == "Lion"


def test_lion_in_the_runner(runner, tmp_path):
    model, data = classifier(), examples()
    job = save_job(tmp_path / "job.pt", model, rule=Lion, native=True, weight_decay=0.1)
    flags = ["--epochs", 2, "--batch-size", 10, "--no-shuffle"]
    lines = train(runner, job, save_data(tmp_path / "data.pt", data), tmp_path / "out.pt", *flags)
    assert (lines[-1]["kernel"], lines[-1]["steps"]) == ("native", 10)
    python_loop(model, PlainLion(model.parameters(), 0.01, 0.1), data, 2, 10)
    torch.testing.assert_close(weights(tmp_path / "out.pt"), dict(model.state_dict()))


def test_the_example_is_short_and_learns(tmp_path, monkeypatch, capsys):
    assert len(EXAMPLE.read_text().splitlines()) < 40
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SCRIPTOPTIM_KERNEL", raising=False)
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    _, loss, *rest = capsys.readouterr().out.split()
    assert float(loss) < 0.01
    assert rest == ["on", "the", "native", "kernel"]
    assert (tmp_path / "lion.pt").exists()


@so.rule(lr=1.0, bounds=(-9.0, 9.0), maximize=False)
class Halving:
    scalars = {"rate": 0.5}  # noqa: RUF012
    sparse = True

    def init(self, param: torch.Tensor, options: dict[str, float]) -> dict[str, torch.Tensor]:
        return {"total": torch.zeros_like(param)}

    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        torch._foreach_add_(batch.state["total"], batch.grads)
        torch._foreach_add_(batch.params, batch.grads, alpha=-options["lr"] * batch.scalars["rate"])
        torch._foreach_clamp_min_(batch.params, options["bounds1"])
        batch.scalars["rate"] = batch.scalars["rate"] / 2


@pytest.mark.parametrize("kernel", KERNELS)
def test_scalars_sparse_gradients_and_the_whole_face(kernel):
    params = [torch.zeros(3), torch.zeros(3)]
    opt = Halving(params, bounds=(-1.25, 0), maximize=True, kernel=kernel)
    grad = torch.sparse_coo_tensor([[0, 2, 0]], [-1.0] * 3, (3,), check_invariants=True)
    opt.step(grads=[grad, None])
    other = pickle.loads(pickle.dumps(opt))
    other.load_state_dict(copy.deepcopy(opt.state_dict()))
    other.step(grads=[grad, -torch.ones(3)])
    first, second = other.param_groups[0]["params"]
    assert (first.tolist(), second.tolist()) == ([-1.25, 0, -0.75], [-0.5] * 3)
    assert [other.state[p]["rate"].item() for p in (first, second)] == [0.125, 0.25]
    assert (other.kernel, other.state[first]["step"], other.state[first]["total"][0]) == (kernel, 2, 4)
    with pytest.raises(TypeError, match="momentum"):
        Halving(params, momentum=0.9)


def define(*update, init='{"m": torch.zeros_like(param)}', **defaults):
    """A rule as a notebook defines it: its functions have source text, but the class has no file."""
    source = (
        "class Own:\n"
        "    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:\n"
        f"        return {init}\n"
        "    def update(self, batch: Batch, options: dict[str, float]) -> None:\n"
        "        p, g = batch.params, batch.grads\n" + "".join(f"        {line}\n" for line in update)
    )
    name = f"<cell {hash(source)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope = {"__name__": "builtins", "torch": torch, "math": math, "Tensor": torch.Tensor, "Batch": so.Batch}
    exec(compile(source, name, "exec"), scope)
    return so.rule(**{"lr": 1.0, **defaults})(scope["Own"])


def vector_calls():
    """Each operator with every kind of last argument. `p` is within (0.1, 1.1), and `g` has both signs."""
    calls = []
    for name, count in operators.VECTOR:
        if name in ("copy", "zero"):
            calls.append(f"torch._foreach_{name}_(m{', g' * (name == 'copy')})")
            continue
        if not hasattr(torch, f"_foreach_{name}"):  # Older versions of torch have no clone.
            continue
        first = "p" if "log" in name or "sqrt" in name or name in ("pow", "tan") else "g"
        rests = {
            1: [""],
            2: [""]
            if name == "clone"
            else [", 0.75"]
            if name in ("add", "sub")
            else [", 0.75", ", x", ", p"],
            3: [", p, 0.25", ", p, -x", ", p, p"] if name == "lerp" else [", p", ", p, alpha=x"],
            4: [", g, p", ", g, p, x"],
        }[count]
        calls += [f"torch._foreach_copy_(m, torch._foreach_{name}({first}{rest}))" for rest in rests]
    return [*calls, "torch._foreach_copy_(m, torch._foreach_pow(x, g))"]


SCALARS = [
    *(
        "x + y",
        "x - y",
        "x * y",
        "x / y",
        "-x",
        "x ** y",
        "y % x",
        "y // x",
        "abs(y)",
        "min(x, y)",
        "max(x, y)",
    ),
    *("math.floor(y)", "math.ceil(y)", "math.isnan(x)", "bool(x)", "not x > y", "int(y)", "batch.step"),
    *(f"x {sign} {other}" for sign in ("==", "!=", "<", "<=", ">", ">=") for other in ("x", "y")),
    *("int(y) // 3", "int(y) % 3", "int(y) / 3", "1 - -x", "x if y > 0 or x > 0 and y < 0 else y"),
    *(f"math.{name}(x)" for name in operators._FUNCTIONS if name != "log2"),
]


@pytest.mark.parametrize("share", range(3))  # One kernel holds only so many branches and coefficients.
def test_every_operator_is_equal_on_both_kernels(share):
    """Each parameter has a group of its own, whose option `which` chooses what is written to its state."""
    calls = vector_calls()
    calls += [f"torch._foreach_add_(m, float({expression}))" for expression in SCALARS]
    calls = calls[share::3]
    lines = ['m, x, y, which = batch.state["m"], options["x"], options["y"], options["which"]']
    for index, call in enumerate(calls):
        lines += [f"if which == {index}.0:", f"    {call}"]
    rule = define(*lines, x=0.625, y=-4.5, which=0, init='{"m": torch.ones_like(param)}')
    for dtype in (torch.float32, torch.float64):
        param = torch.rand(37, dtype=dtype) + 0.1
        grad = torch.randn(37, dtype=dtype) * 2
        grad[:7] = torch.tensor([0.0, 0.5, 1.5, -2.5, math.nan, math.inf, -math.inf])
        states = []
        for kernel in KERNELS:
            opt = rule([{"params": param.clone(), "which": i} for i in range(len(calls))], kernel=kernel)
            for _ in range(3):
                opt.step(grads=[grad] * len(calls))
            states.append(dict(zip(calls, (entry["m"] for entry in opt.state.values()), strict=True)))
        torch.testing.assert_close(*states, equal_nan=True)


def test_every_scalar_operator_has_a_case():
    lines = ['x, y = options["lr"], batch.step']
    lines += [f"torch._foreach_add_(p, float({expression}))" for expression in SCALARS]
    graph = update_graph(define(*lines)([torch.ones(1)], kernel="portable").module)
    missing = {kind for kind in operators.SCALAR if not graph.findAllNodes(kind)}
    assert missing <= {"aten::log2"}  # TorchScript has no math.log2.


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        (["for a, b in zip(p, g):", "    a.sub_(b / b.abs().max())"], "it has a loop"),
        (
            ["torch._foreach_sub_(p, torch._foreach_div(g, torch._foreach_max(g)))"],
            "it uses torch._foreach_max",
        ),
    ],
)
def test_a_rule_that_is_not_elementwise_runs_portable_and_says_why(update, reason, caplog, monkeypatch):
    monkeypatch.delenv("SCRIPTOPTIM_KERNEL", raising=False)
    rule = define(*update)
    # Packing the small ones or cutting the large one would change their maxima.
    grads = [torch.rand(size) + 0.1 for size in (3, 3, 3, 3, 3, 560_000)]
    params = [torch.zeros_like(grad) for grad in grads]
    opt = rule(params)
    assert opt.kernel == "portable"
    assert re.search(f"running the portable kernel: Own is not an elementwise rule: {reason}", caplog.text)
    for _ in range(3):
        opt.step(grads=grads)
    for param, grad in zip(params, grads, strict=True):
        assert_close(param, -3 * grad / grad.max())
    with pytest.raises(RuntimeError, match=reason):
        rule(params, kernel="native")


def test_a_redefined_rule_and_its_old_artifact_keep_their_own_mathematics():
    old = define("torch._foreach_add_(p, g)")([torch.zeros(())], kernel="native")
    so.save(old, file := io.BytesIO())
    new = define("torch._foreach_sub_(p, g)")([torch.zeros(())], kernel="native")
    file.seek(0)
    modules = [old.module, so.load(file, kernel="native"), new.module]
    for module in modules * 3:
        module.step([torch.ones(())])
    assert [module.params()[0].item() for module in modules] == [3, 3, -3]
    paths = [kernels.build_kernel(module) for module in modules]
    assert paths[0] == paths[1] != paths[2]


@pytest.mark.parametrize(
    ("update", "init", "message"),
    [
        ("torch._foreach_mul_(g, 2.0)", None, "writes batch.grads in place"),
        ("g[0].mul_(2.0)", None, "writes batch.grads in place"),
        ('torch._foreach_mul_(p, options["rate"])', None, "it reads 'rate'"),
        ('torch._foreach_add_(p, batch.state["v"])', None, "it reads 'v'"),
        ('batch.scalars["count"] = 1.0', None, "sets the scalar 'count'"),
        ('batch.state["m"] = torch._foreach_add(p, g)', None, "new tensors into the batch"),
        ('options["lr"] = 0.0', None, "writes its options"),
        ("pass", '{"m": param}', "'m' shares memory"),
        ("pass", '{"m": torch.zeros(1)}', "'m' must have the parameter's shape"),
        ("pass", '{"step": torch.zeros_like(param)}', "that name is taken"),
    ],
)
def test_a_faulty_rule_is_refused_before_any_step(update, init, message):
    rule = define(update, **({"init": init} if init else {}))
    param = torch.ones(3)
    with pytest.raises(ValueError, match=f"the rule Own is not valid: .*{message}"):
        rule([param], kernel="portable")
    assert_same(param, torch.ones(3))


def test_faulty_declarations():
    with pytest.raises(ValueError, match="every optimizer has the argument 'kernel'"):
        so.rule(kernel=1.0)
    with pytest.raises(ValueError, match="mode is 'fast', but must be one number"):
        so.rule(mode="fast")
    with pytest.raises(TypeError, match="has no method 'init'"):
        so.rule()(type("Empty", (), {}))
