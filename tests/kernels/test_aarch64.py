"""The kernels for aarch64, under an emulator. Needs Debian's g++-aarch64-linux-gnu and qemu-user."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from reference import LONG, PORTABLE_ONLY, RULES, build, cases
from targets import rendered

from scriptoptim._native import cpu, places, toolchain
from scriptoptim._optim import BUILT_IN
from scriptoptim._optim.engines import traits_of

COMPILER = "aarch64-linux-gnu-g++"
FORMATS = {torch.float32: 1, torch.float64: 2, torch.bfloat16: 3, torch.float16: 4}

pytestmark = pytest.mark.skipif(
    not LONG or not (shutil.which(COMPILER) and shutil.which("qemu-aarch64")),
    reason="needs SCRIPTOPTIM_LONG_TESTS, a cross compiler and qemu",
)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("aarch64") / "drive", Path(__file__).with_name("drive_kernel.cpp")
    subprocess.run([COMPILER, "-std=c++20", f"-I{places.SOURCES}", source, "-o", path, "-ldl"], check=True)
    return ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", path]


@pytest.mark.parametrize("name", [name for name in RULES if name not in (*PORTABLE_ONLY, "SparseAdam")])
def test_each_kernel_builds_and_one_of_one_pass_steps_as_the_portable_one(
    name, driver, tmp_path, monkeypatch
):
    monkeypatch.setenv("CXX", COMPILER)
    monkeypatch.setattr(toolchain, "link_flags", list)
    rule = rendered(build(name, [torch.ones(1)], kernel="portable"))
    cpu.compile_kernel(rule, "default", tmp_path / "kernel.so")
    if not rule.has_one_pass:  # Several passes need the library, and so a libtorch for aarch64.
        assert (tmp_path / "kernel.so").read_bytes()[18] == 183  # EM_AARCH64
        return
    for dtype, master in [*((dtype, False) for dtype in FORMATS), (torch.bfloat16, True)]:
        param = torch.randn(40_003).to(dtype)
        opt = build(name, [param], kernel="portable", master_weights=master, **cases(name)[-1])
        opt.step(grads=[torch.randn_like(param)])
        for step in (2, 3, 4):
            state, grad = opt.state[param], torch.randn_like(param)
            tensors = [param, grad, state.get("master_param"), *map(state.get, rule.state)]
            scalars = opt.module.get_state()["scalars"][0].tolist()
            numbers = dict(zip(traits_of(BUILT_IN[name]._spec.rule, name).scalar_names, scalars, strict=True))
            words = []
            for index, tensor in enumerate(tensors):
                if tensor is not None:
                    (tmp_path / str(index)).write_bytes(tensor.view(torch.uint8).numpy().tobytes())
                words.append("0:" if tensor is None else f"{FORMATS[tensor.dtype]}:{tmp_path / str(index)}")
            opt.step(grads=[grad])
            numbers |= opt._mirror.editor.get_options()[0][0]  # Some rules set theirs as a step begins.
            words = [*(f"{key}={value!r}" for key, value in numbers.items()), *words]
            total = subprocess.check_output([*driver, tmp_path / "kernel.so", str(step), *words], timeout=60)
            assert float(total) == pytest.approx(grad.double().square().sum().item(), rel=1e-6)
            for index, tensor in enumerate(tensors):
                if tensor is not None:
                    found = torch.frombuffer(
                        bytearray((tmp_path / str(index)).read_bytes()), dtype=tensor.dtype
                    )
                    torch.testing.assert_close(found, tensor, equal_nan=True)
