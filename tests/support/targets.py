"""What a native kernel is made for: each instruction set, and a GPU, which may be the stand-in."""

import contextlib

import pytest
import torch
from reference import assert_same, build, described, source_of

from scriptoptim._native import cpu, kernels
from scriptoptim._native.forms import forms_of
from scriptoptim._native.render import render

TARGETS = [
    *(
        pytest.param(
            name, marks=pytest.mark.skipif(name not in cpu.usable_sets(), reason=f"this CPU lacks {name}")
        )
        for name in cpu.INSTRUCTION_SETS
    ),
    pytest.param("cuda", marks=pytest.mark.gpu),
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
    return render(forms_of(source_of(opt).module))


def captured(action):
    """The function that replays it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        action()
    return graph.replay


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def enter_target(name, monkeypatch):
    """Returns the device that the test's tensors go on."""
    if name == "cuda":
        return name
    monkeypatch.setattr(cpu, "usable_sets", lambda: [name])
    monkeypatch.setattr(kernels, "_found", type(kernels._found)())
    return "cpu"
