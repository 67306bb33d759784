"""What is particular to the CUDA kernel, on a GPU or emulated: launches, devices, waiting and failures."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from notebook import define
from reference import LONG, Twins, assert_close, assert_same, described, needs_a_gpu, reloaded
from targets import assert_stepped

import scriptoptim as so
from scriptoptim._native import kernels


def tensors(device, sizes=(3, 2049, 67, 20_000)):
    return [torch.randn(size, device=device) for size in sizes]


def test_a_thousand_tensors_take_a_few_launches(emulated):
    twins = Twins("Adam", tensors("cpu", [5] * 1000), "native")
    twins.run(2)
    before = emulated.library.count_launches()
    twins.run(1)
    assert emulated.library.count_launches() - before == math.ceil(1000 / 75)


@pytest.mark.parametrize("limit", [None, 0.5])
def test_each_device_of_a_mixed_optimizer_steps_its_own(emulated, limit):
    emulated.place(0, -1, 1)
    twins = Twins("Adam", tensors("cpu", [70] * 7), "native", own={"max_grad_norm": limit})
    for _ in range(3):
        grads, before = twins.gradients(), emulated.library.count_launches()
        factor = 1 if limit is None else limit / (torch.cat(grads).norm() + 1e-6)
        twins.step_theirs([grad * factor for grad in grads])
        twins.ours.step(grads=grads)
        assert_stepped(twins.ours, "native", 7)
        assert emulated.library.count_launches() - before == 2
    twins.check()


def test_any_thread_can_step(gpu):
    twins = Twins("Adam", tensors(gpu.device), "native")
    for _ in range(3):
        grads = twins.gradients()
        twins.step_theirs(grads)
        with ThreadPoolExecutor(1) as fresh:
            fresh.submit(twins.ours.step, grads=grads).result()
        assert_stepped(twins.ours, "native", 4)
    twins.check()


@pytest.mark.parametrize(
    "options",
    [{}, {"max_grad_norm": 1.0}, {"capturable": True, "max_grad_norm": 1.0, "skip_nonfinite": True}],
    ids=["plain", "clipped", "skipping"],
)
def test_a_step_does_not_wait(gpu, options):
    params = tensors(gpu.device)
    rate = torch.tensor(0.1, device=gpu.device) if "capturable" in options else 0.1
    opt = so.AdamW(params, lr=rate, kernel="native", **options)
    for param in params:
        param.grad = torch.randn_like(param)
    opt.step()
    with gpu.no_waiting():
        for _ in range(3):
            opt.step()
    assert_stepped(opt, "native", 4)
    assert described(opt.module)["steps"] == 4


def test_the_clipped_norm_is_taken_on_the_device(emulated):
    opt = so.SGD(params := tensors("cpu"), max_grad_norm=1.0, kernel="native")
    before = emulated.library.count_launches()
    opt.step(grads=[torch.ones_like(param) for param in params])
    assert emulated.library.count_launches() - before == 3  # The squares, the verdict and the update.


def test_a_users_rule(gpu):
    rule = define("torch._foreach_sub_(p, torch._foreach_tanh(g), alpha=batch.step)")
    param = torch.zeros(5, device=gpu.device)
    opt = rule([param], kernel="native", capturable=True)
    for _ in range(3):
        opt.step(grads=[torch.ones_like(param)])
    assert_stepped(opt, "native", 1)
    assert_close(param, torch.full_like(param, -6 * math.tanh(1)))


def test_auto_does_not_choose_it(emulated, monkeypatch):
    monkeypatch.delenv("SCRIPTOPTIM_KERNEL", raising=False)
    opt, before = so.SGD(params := tensors("cpu")), emulated.library.count_launches()
    opt.step(grads=[torch.ones_like(param) for param in params])
    assert_stepped(opt, "portable", 4)
    assert emulated.library.count_launches() == before


def test_a_failure_changes_nothing_if_native_was_asked_for_and_falls_back_if_not(
    emulated, monkeypatch, recwarn
):
    monkeypatch.delenv("SCRIPTOPTIM_KERNEL", raising=False)
    monkeypatch.setattr(kernels, "_GPU_UNLESS_ASKED", kernels._IF_POSSIBLE)
    emulated.place(-1, 7)  # No other test uses that device, so nothing is loaded on it.
    emulated.library.set_failing(1)
    params, grads = [torch.ones(3), torch.ones(3)], [torch.ones(3), torch.ones(3)]
    asked = so.Adam(params, kernel="native")
    with pytest.raises(RuntimeError, match=r"(?s)^the CUDA kernel cannot be had: NVRTC failed.*out of order"):
        asked.step(grads=grads)
    assert_same(params, grads)
    assert not asked.module.get_state()["scalars"].any()

    opt = so.SGD(params, lr=0.25)
    for _ in range(3):
        opt.step(grads=grads)
    assert described(opt.module)["last_step"] == {"native": 1, "portable": 1}
    assert_same(params, [torch.full((3,), 0.25)] * 2)
    assert sum("running the portable kernel on the GPU: NVRTC failed" in str(w.message) for w in recwarn) == 1


COMPILATIONS = """
import ctypes, os, torch, scriptoptim as so
so.SGD([torch.ones(3)], kernel="native").step(grads=[torch.ones(3)])
print(ctypes.CDLL(os.environ["_SCRIPTOPTIM_CUDA_EMULATOR"]).count_compilations())
"""


def test_another_process_finds_the_compiled_kernel(emulated):
    so.SGD([torch.ones(3)], kernel="native").step(grads=[torch.ones(3)])
    assert subprocess.check_output([sys.executable, "-c", COMPILATIONS], timeout=300) == b"0\n"


def test_more_elements_than_32_bits_count(gpu):
    if gpu.device == "cpu" and not LONG:
        pytest.skip("takes 9 GB and a minute when emulated; set SCRIPTOPTIM_LONG_TESTS")
    param = torch.zeros(2**31 + 2051, dtype=torch.bfloat16, device=gpu.device)
    grad = torch.ones_like(param)
    grad[-2060:] = 2
    opt = so.SGD([param], lr=1.0, kernel="native")
    opt.step(grads=[grad])
    assert_stepped(opt, "native", 1)
    assert torch.equal(param.neg_(), grad)


@needs_a_gpu
@pytest.mark.gpu
class TestOnlyOnAGpu:
    def test_it_runs_on_the_current_stream(self):
        twins, stream = Twins("Adam", tensors("cuda"), "native"), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):
                torch.cuda._sleep(50_000_000)  # On any other stream the step would come before its gradients.
                twins.step()
        torch.cuda.synchronize()
        assert_stepped(twins.ours, "native", 4)
        twins.check()

    def test_a_model_that_moves_after_the_optimizer_was_built(self):
        model = torch.nn.Linear(5, 3)
        opt = so.SGD(model.parameters(), lr=1.0, momentum=0.5, kernel="native")
        before = model.cuda().weight.detach().clone()
        for _ in range(3):
            opt.step(grads=[torch.ones_like(param) for param in model.parameters()])
        assert_stepped(opt, "native", 2)
        assert_close(model.weight, before - 4.25)

    def test_the_cpu_and_a_gpu_in_one_optimizer(self):
        twins = Twins("Adam", tensors("cuda") + tensors("cpu"), "native")
        twins.run()
        assert_stepped(twins.ours, "native", 8)

    @pytest.mark.parametrize(("start", "end"), [("cpu", "cuda"), ("cuda", "cpu")])
    def test_a_job_moves_between_devices(self, start, end, tmp_path):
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
