"""What is particular to the CUDA kernel: devices, streams, waiting, its trial, and failures."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import standin
import torch
from notebook import define
from reference import Twins, assert_close, assert_same, described, reloaded
from targets import assert_stepped, no_waiting

import scriptoptim as so

pytestmark = pytest.mark.gpu


def tensors(device="cuda", sizes=(3, 2049, 67, 20_000)):
    return [torch.randn(size, device=device) for size in sizes]


@pytest.mark.parametrize(
    "options", [{}, {"capturable": True}, {"state_dtype": "8bit"}, {"stochastic_rounding": True}], ids=str
)
def test_auto_chooses_it_where_the_portable_kernel_cannot_serve(options, monkeypatch):
    monkeypatch.delenv("SCRIPTOPTIM_KERNEL", raising=False)
    params = [param.bfloat16() for param in tensors()]
    opt = so.AdamW(params, **options)
    opt.step(grads=params)
    assert_stepped(opt, "native" if options else "portable", 4)
    loaded = reloaded(opt, "auto")
    loaded.step(params)
    assert described(loaded)["last_step"]["native"] == (4 if options.keys() - {"capturable"} else 0)


def test_auto_leaves_a_model_that_moves_to_the_gpu_to_the_portable_kernel(monkeypatch):
    monkeypatch.delenv("SCRIPTOPTIM_KERNEL", raising=False)
    opt = so.Adam((model := torch.nn.Linear(2, 3)).parameters())
    opt.step(grads=[param.detach() for param in model.to("cuda").parameters()])
    assert_stepped(opt, "portable", 2)


@pytest.mark.parametrize("limit", [None, 0.5])
@pytest.mark.parametrize(
    "devices", ["cuda:0 cpu", pytest.param("cuda:0 cpu cuda:1", marks=pytest.mark.stand_in)]
)
def test_each_device_of_a_mixed_optimizer_steps_its_own(devices, limit):
    params = [torch.randn(70, device=device) for device in devices.split() * 2]
    twins = Twins("Adam", params, "native", own={"max_grad_norm": limit})
    for _ in range(3):
        grads = twins.gradients()
        factor = 1 if limit is None else limit / (math.hypot(*(grad.norm() for grad in grads)) + 1e-6)
        twins.step_theirs([grad * factor for grad in grads])
        twins.ours.step(grads=grads)
        assert_stepped(twins.ours, "native", len(params))
    twins.check()


def test_any_thread_can_step():
    twins = Twins("Adam", tensors(), "native")
    for _ in range(3):
        grads = twins.gradients()
        twins.step_theirs(grads)
        with ThreadPoolExecutor(1) as fresh:
            fresh.submit(twins.ours.step, grads=grads).result()
        assert_stepped(twins.ours, "native", 4)
    twins.check()


@pytest.mark.parametrize("name", ["Adam", "LAMB"])
def test_it_runs_on_the_current_stream(name):
    twins, stream = Twins(name, tensors(), "native", own={"max_grad_norm": 1e6}), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            torch.cuda._sleep(50_000_000)  # On any other stream the step would come before its gradients.
            twins.step()
    torch.cuda.synchronize()
    assert_stepped(twins.ours, "native", 4)
    twins.check()


@pytest.mark.parametrize(
    "options",
    [{}, {"max_grad_norm": 1.0}, {"capturable": True, "max_grad_norm": 1.0, "skip_nonfinite": True}],
    ids=["plain", "clipped", "skipping"],
)
def test_a_step_does_not_wait(options):
    params = tensors()
    rate = torch.tensor(0.1, device="cuda") if "capturable" in options else 0.1
    opt = so.AdamW(params, lr=rate, kernel="native", **options)
    for param in params:
        param.grad = torch.randn_like(param)
    opt.step()
    with no_waiting():
        for _ in range(3):
            opt.step()
    assert_stepped(opt, "native", 4)
    assert described(opt.module)["steps"] == 4


def test_a_users_rule():
    rule = define("torch._foreach_sub_(p, torch._foreach_tanh(g), alpha=batch.step)")
    param = torch.zeros(5, device="cuda")
    opt = rule([param], kernel="native", capturable=True)
    for _ in range(3):
        opt.step(grads=[torch.ones_like(param)])
    assert_stepped(opt, "native", 1)
    assert_close(param, torch.full_like(param, -6 * math.tanh(1)))


def test_a_model_that_moves_after_the_optimizer_was_built():
    model = torch.nn.Linear(5, 3)
    opt = so.SGD(model.parameters(), lr=1.0, momentum=0.5, kernel="native")
    before = model.cuda().weight.detach().clone()
    for _ in range(3):
        opt.step(grads=[torch.ones_like(param) for param in model.parameters()])
    assert_stepped(opt, "native", 2)
    assert_close(model.weight, before - 4.25)


@pytest.mark.parametrize(("start", "end"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_job_moves_between_devices(start, end, tmp_path):
    model, batch = torch.nn.Linear(5, 3).to(start), [torch.randn(8, 5), torch.randn(8, 3)]
    opt = so.Adam(model.parameters(), lr=0.1, kernel="native", capturable=True)
    opt.step(grads=[torch.ones_like(param) for param in model.parameters()])
    stays = reloaded(opt, "native", model=model, loss=torch.nn.MSELoss())
    so.save(stays, tmp_path / "job.pt")
    moves = so.load(tmp_path / "job.pt", kernel="native", map_location=end)
    for job, device in [(stays, start), (moves, end)] * 3:
        job.train_step([tensor.to(device) for tensor in batch])
        assert_stepped(job, "native", 2)
    torch.testing.assert_close(moves.params(), stays.params(), check_device=False)


@pytest.mark.slow
def test_more_elements_than_32_bits_count():
    param = torch.zeros(2**31 + 2051, dtype=torch.bfloat16, device="cuda")
    grad = torch.ones_like(param)
    grad[-2060:] = 2
    opt = so.SGD([param], lr=1.0, kernel="native")
    opt.step(grads=[grad])
    assert_stepped(opt, "native", 1)
    assert torch.equal(param.neg_(), grad)


FAILURES = {
    "failing_to_compile": "NVRTC failed.*out of order",
    "miscompiling": "it failed its trial on this GPU: in the parameter it gave .* where the CPU kernel gave",
    "failing_to_launch": r"cuLaunchKernel failed: the stand-in's driver refuses \(code 1\)",
}


@pytest.mark.stand_in
@pytest.mark.parametrize("switch", FAILURES)
def test_a_failure_changes_nothing_if_native_was_asked_for_and_falls_back_if_not(
    switch, monkeypatch, tmp_path, recwarn
):
    monkeypatch.delenv("SCRIPTOPTIM_KERNEL", raising=False)
    rule = define(
        "torch._foreach_add_(p, g, alpha=-0.25)"
    )  # No other test has it, so nothing of it is loaded.
    params, grads = ([torch.ones(3), torch.ones(3, device="cuda")] for _ in range(2))
    asked, opt = rule(params, kernel="native"), rule(params, state_dtype="8bit")
    with standin.switched_on(switch):
        with pytest.raises(RuntimeError, match=f"(?s)^the CUDA kernel cannot be had: {FAILURES[switch]}"):
            asked.step(grads=grads)
        assert_same(params, grads)
        assert not asked.module.get_state()["scalars"].any()
        for _ in range(3):
            opt.step(grads=grads)
    assert described(opt.module)["last_step"] == {"native": 1, "portable": 1}
    assert [param.tolist() for param in params] == [[0.25] * 3] * 2
    (warning,) = (str(each.message) for each in recwarn if "scriptoptim" in str(each.message))
    assert warning.startswith(f"scriptoptim: running the portable kernel on the GPU: {FAILURES[switch][:12]}")


@pytest.mark.stand_in
def test_a_launch_that_fails_is_not_counted():
    opt = so.Adam(params := tensors(), kernel="native")
    opt.step(grads=params)
    with standin.switched_on("failing_to_launch"), pytest.raises(RuntimeError, match="cuLaunchKernel failed"):
        opt.step(grads=params)
    assert [entry["step"].item() for entry in opt.state.values()] == [1] * 4


def test_the_trial_draws_no_random_numbers():
    rule = define("torch._foreach_add_(p, g, alpha=-0.375)")
    opt, before = rule(params := tensors(), kernel="native"), torch.get_rng_state()
    opt.step(grads=params)
    assert torch.equal(torch.get_rng_state(), before)


ANOTHER_PROCESS = """
import reference, standin, torch, scriptoptim as so
opt = so.SGD(params := [torch.ones(3, device="cuda")], kernel="native")
counts = standin.counts_of(lambda: opt.step(grads=params))
print(counts.compilations, counts.native_launches)
"""


@pytest.mark.stand_in
def test_another_process_neither_compiles_nor_tries_it_again():
    so.SGD(params := [torch.ones(3, device="cuda")], kernel="native").step(grads=params)
    support = Path(standin.__file__).parents[1]
    assert (
        subprocess.check_output([sys.executable, "-c", ANOTHER_PROCESS], cwd=support, timeout=300) == b"0 1\n"
    )
