"""Rules that users write with `so.rule`."""

import copy
import io
import pickle
import re
import runpy
from pathlib import Path

import pytest
import torch
from notebook import define, live_then_loaded
from reference import KERNELS, assert_close, assert_ran, assert_same, described, reloaded, source_of
from runner_support import classifier, examples, python_loop, save_data, save_job, train, weights

import scriptoptim as so
from scriptoptim._native import kernels

EXAMPLE = Path(__file__).parents[2] / "tools/examples/lion.py"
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
        assert_ran(module, kernel, [param])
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
    assert_ran(other, kernel, [grad, params[1]])
    first, second = other.param_groups[0]["params"]
    assert (first.tolist(), second.tolist()) == ([-1.25, 0, -0.75], [-0.5] * 3)
    assert [other.state[p]["rate"].item() for p in (first, second)] == [0.125, 0.25]
    assert (other.kernel, other.state[first]["step"], other.state[first]["total"][0]) == (kernel, 2, 4)
    with pytest.raises(TypeError, match="momentum"):
        Halving(params, momentum=0.9)


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        (["for a, b in zip(p, g):", "    a.sub_(b / b.sort()[0][-1])"], "it uses aten::sort"),
        (
            ["torch._foreach_sub_(p, torch._foreach_div(g, [b.quantile(1.0) for b in g]))"],
            "it uses aten::quantile",
        ),
    ],
)
def test_a_rule_that_does_not_lower_runs_portable_and_says_why(update, reason, caplog, monkeypatch):
    monkeypatch.delenv("SCRIPTOPTIM_KERNEL", raising=False)
    rule = define(*update)
    # Packing the small ones or cutting the large one would change their maxima.
    grads = [torch.rand(size) + 0.1 for size in (3, 3, 3, 3, 3, 560_000)]
    params = [torch.zeros_like(grad) for grad in grads]
    opt = rule(params)
    assert opt.kernel == "portable"
    assert re.search(f"running the portable kernel: Own has no native kernel: {reason}", caplog.text)
    for _ in range(3):
        opt.step(grads=grads)
    for param, grad in zip(params, grads, strict=True):
        assert_close(param, -3 * grad / grad.max())
    with pytest.raises(RuntimeError, match=reason):
        rule(params, kernel="native")


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_portable_kernel_packs_and_cuts_an_elementwise_loop():
    rule = define(
        'for a, b, m in zip(p, g, batch.state["m"]):',
        "    m.lerp_(b, 0.5)",
        "    a.sub_(torch.where(m * b > 0, m.tanh(), 0.0))",
    )
    params = [torch.zeros(size) for size in [3] * 20 + [1_100_000]]
    opt, grads = rule(params, kernel="portable"), [torch.randn_like(param) for param in params]
    for _ in range(2):
        opt.step(grads=grads)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        opt.step(grads=grads)
    sizes = [event.input_shapes[-1] for event in profile.function_events if event.name == "aten::tanh"]
    assert sizes == [[60], [2**19], [2**19], [1_100_000 - 2**20]]
    for param, grad in zip(params, grads, strict=True):
        assert_close(param, -sum((grad * part).tanh() for part in (0.5, 0.75, 0.875)))


@so.rule(lr=1.0)
class Measuring:
    scalars = {"square": 0.0}  # noqa: RUF012

    def init(self, param: torch.Tensor, options: dict[str, float]) -> dict[str, torch.Tensor]:
        return {}

    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        batch.scalars["square"] = float(batch.grads[0].square().sum())


def test_a_rule_that_sees_one_tensor_has_scalars_for_each():
    opt = Measuring([torch.zeros(4) for _ in range(3)])
    module = live_then_loaded(opt, [torch.full([4], size) for size in (1.0, 10.0, 100.0)])
    assert [entry["square"] for entry in opt.state.values()] == [4, 400, 40000]
    assert module.get_state()["scalars"][:, 1].tolist() == [4, 400, 40000]


@so.rule(lr=1.0)
class Normalised:
    sparse = True

    def init(self, param: torch.Tensor, options: dict[str, float]) -> dict[str, torch.Tensor]:
        return {}

    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        norm = torch.stack(torch._foreach_norm(batch.grads)).square().sum().sqrt()
        torch._foreach_add_(batch.params, batch.grads, alpha=-options["lr"] / float(norm))


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.bfloat16, torch.Tensor.to_sparse])
def test_a_rule_that_reads_across_tensors_gets_its_whole_group(form):
    first, second, other = torch.zeros(3, 1)
    opt = Normalised([{"params": [first, second]}, {"params": [other]}])
    grads = [torch.tensor([3.0]), form(torch.tensor([4.0])), torch.tensor([5.0])]
    module = live_then_loaded(opt, grads, declined=3 * grads[1].is_sparse)
    assert_close(torch.cat(module.params()), 6 * torch.tensor([-0.6, -0.8, -1.0]))


@pytest.mark.parametrize("kernel", KERNELS)
def test_init_may_make_float32_state(kernel):
    rule = define(
        'torch._foreach_add_(batch.state["m"], g, alpha=2.0**-10)',
        init='{"m": torch.ones_like(param, dtype=torch.float32)}',
    )
    params = [torch.zeros(3, dtype=dtype) for dtype in [torch.bfloat16] * 4 + [torch.float64]]
    opt = rule(params, kernel=kernel)
    module = live_then_loaded(opt, [torch.ones_like(param) for param in params])
    opt.module.set_state(module.get_state())
    opt.load_state_dict(opt.state_dict())
    assert_same(opt.state[params[0]]["m"], torch.full([3], 1 + 6 / 1024))
    assert_same(opt.state[params[4]]["m"], torch.full([3], 1 + 6 / 1024, dtype=torch.float64))


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_load_and_the_next_step_do_not_run_init():
    params = [torch.zeros(3) for _ in range(5)]
    opt = define("torch._foreach_sub_(p, g)", init='{"m": torch.eye(param.numel())[0]}')(
        params, kernel="portable"
    )

    def calls_of_init(action):
        with torch.autograd.profiler.profile() as profile:
            action()
        return sum(event.name == "aten::eye" for event in profile.function_events)

    def load_and_step():
        opt.module.set_state(opt.module.get_state())
        opt.step(grads=params)

    assert calls_of_init(lambda: opt.step(grads=params)) >= 5
    load_and_step()
    assert calls_of_init(load_and_step) == 0


def test_a_redefined_rule_and_its_old_artifact_keep_their_own_mathematics():
    old = define("torch._foreach_add_(p, g)")([torch.zeros(())], kernel="native")
    so.save(old, file := io.BytesIO())
    new = define("torch._foreach_sub_(p, g)")([torch.zeros(())], kernel="native")
    file.seek(0)
    modules = [old.module, so.load(file, kernel="native"), new.module]
    for module in modules * 3:
        module.step([torch.ones(())])
    assert [module.params()[0].item() for module in modules] == [3, 3, -3]
    paths = [kernels.build_kernel(source_of(module)) for module in modules]
    assert paths[0] == paths[1] != paths[2]


def test_faulty_declarations():
    with pytest.raises(ValueError, match="every optimizer has the argument 'kernel'"):
        so.rule(kernel=1.0)
    with pytest.raises(ValueError, match="mode is 'fast', but must be one number"):
        so.rule(mode="fast")
    with pytest.raises(TypeError, match="has no method 'init'"):
        so.rule()(type("Empty", (), {}))
