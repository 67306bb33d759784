"""What a native kernel is made for: each instruction set, a GPU, and a GPU emulated on the CPU."""

import contextlib
import ctypes
import functools
import os
import shlex
from pathlib import Path

import pytest
import torch
from reference import assert_same, build, described, needs_a_gpu
from torch.utils._python_dispatch import TorchDispatchMode

from scriptoptim._native import cpu, kernels, toolchain
from scriptoptim._native.forms import forms_of
from scriptoptim._native.render import quoted, render
from scriptoptim._optim import capture

EMULATOR = Path(__file__).parents[1] / "kernels" / "emulator"
VARIABLE = "_SCRIPTOPTIM_CUDA_EMULATOR"
GPUS = ["emulated", pytest.param("cuda", marks=[needs_a_gpu, pytest.mark.gpu])]
TARGETS = [
    *(
        pytest.param(
            name, marks=pytest.mark.skipif(name not in cpu.usable_sets(), reason=f"this CPU lacks {name}")
        )
        for name in cpu.INSTRUCTION_SETS
    ),
    *GPUS,
]


def assert_stepped(source, kernel, count):
    """That the last step was of `count` parameters, all on this kernel."""
    found = described(getattr(source, "module", source))["last_step"]
    assert found == {"native": 0, "portable": 0, kernel: count}


def assert_same_on_any_threads(name, starts, **options):
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append([start.clone() for start in starts])
            opt = build(name, results[-1], kernel="native", **options)
            for _ in range(3):
                opt.step(grads=starts)
            assert_stepped(opt, "native", len(starts))
    finally:
        torch.set_num_threads(before)
    assert_same(results[1:], [results[0]] * 2)


def rendered(opt):
    return render(forms_of(opt.module))


@functools.cache
def emulator_path():
    # A misaligned access traps, as it does on a GPU.
    flags = [
        "-std=c++17",
        "-O1",
        "-ffp-contract=off",
        "-fsanitize=alignment",
        "-fsanitize-undefined-trap-on-error",
    ]
    flags += ["-shared", "-fPIC", "-fno-gnu-unique", "-Wl,-Bsymbolic", f"-I{EMULATOR}"]
    command = f"PATH={shlex.quote(os.environ['PATH'])} {shlex.join([*toolchain.compiler(), *flags])}"
    version = int(toolchain.digest(EMULATOR.iterdir(), *flags[:-1]), 16) % 2**31
    target = toolchain.cache_dir().parent / f"emulator-{toolchain.digest([], command, str(version))}.so"
    with toolchain.building(target) as partial:
        if partial is not None:
            facts = [f"-DCOMPILE={quoted(command)}", f"-DVERSION={version}"]
            toolchain.link_shared(
                EMULATOR / "driver.cpp", partial, [*facts, "-fvisibility=default"], ["-ldl"]
            )
    return str(target)


class EmulatedGpu:
    """Engines that get their kernel while it is in force take CPU tensors for ones on a GPU."""

    device = "cpu"

    def __init__(self, monkeypatch):
        monkeypatch.setenv(VARIABLE, emulator_path())
        self.environment = {VARIABLE: emulator_path()}
        self.library = ctypes.CDLL(emulator_path())
        self.library.set_failing(0)
        self.place(0)
        self.capturing, self.on_the_host = False, set()
        monkeypatch.setattr(capture, "is_capturing", lambda: self.capturing)
        monkeypatch.setattr(capture, "is_on_gpu", lambda x: torch.is_tensor(x) and x not in self.on_the_host)

    def host_tensor(self, value):
        self.on_the_host.add(tensor := torch.tensor(value))
        return tensor

    def place(self, *devices):
        """Parameter i is on device `devices[i % len(devices)]`, where -1 is the CPU."""
        self.library.set_devices((ctypes.c_int * len(devices))(*devices), len(devices))

    def capture(self, action):
        """Returns the function that replays it."""
        scratch = []

        class Keeping(TorchDispatchMode):  # As a graph's pool keeps what was allocated during its capture.
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                scratch.append(function(*args, **(kwargs or {})))
                return scratch[-1]

        self.library.begin_capture()
        self.capturing = True
        try:
            with Keeping():
                action()
        finally:
            self.library.end_capture()
            self.capturing = False
        return lambda kept=scratch: self.library.replay()

    @contextlib.contextmanager
    def no_waiting(self):
        """Fails if the host reads a number from a tensor, or measures the gradients itself."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            launches = self.library.count_launches()
            yield
        assert self.library.count_launches() > launches
        assert not {event.name for event in profile.events()} & {
            "aten::item",
            "aten::is_nonzero",
            "aten::equal",
        }


class RealGpu:
    device = "cuda"

    def __init__(self, monkeypatch):
        self.environment = {}

    def host_tensor(self, value):
        return torch.tensor(value)

    def capture(self, action):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            action()
        return graph.replay

    @contextlib.contextmanager
    def no_waiting(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


def enter_gpu(name, monkeypatch):
    return {"emulated": EmulatedGpu, "cuda": RealGpu}[name](monkeypatch)


def enter_target(name, monkeypatch):
    """Returns the device that the test's tensors go on."""
    if name not in cpu.INSTRUCTION_SETS:
        return enter_gpu(name, monkeypatch).device
    monkeypatch.setattr(cpu, "usable_sets", lambda: [name])
    monkeypatch.setattr(kernels, "_found", type(kernels._found)())
    return "cpu"
