"""The parts of `torch.cuda` that the tests use, for the stand-in's devices."""

import contextlib

import torch


def patch(library):
    def check(status):
        if status:
            raise RuntimeError("the stand-in GPU faulted in a replay")

    class Stream:
        def __init__(self, number=None):
            self.number = library.standin_new_stream() if number is None else number

        def wait_stream(self, other):
            library.standin_wait_stream(self.number, other.number)

    @contextlib.contextmanager
    def stream(chosen):
        before = library.standin_current_stream()
        library.standin_set_stream(chosen.number)
        try:
            yield
        finally:
            library.standin_set_stream(before)

    class CUDAGraph:
        def replay(self):
            check(library.standin_replay(self.number))

    @contextlib.contextmanager
    def graph(target):
        target.number = library.standin_begin_capture()
        try:
            yield
        finally:
            library.standin_switch(b"capturing", False)

    torch._C._jit_override_can_fuse_on_gpu(False)  # Its kernels are interpreted, which takes minutes.
    vars(torch.cuda).update(
        _initialized=True,
        _lazy_init=lambda: None,
        _sleep=lambda cycles: None,
        is_available=lambda: True,
        device_count=lambda: 2,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=contextlib.nullcontext,
        manual_seed=lambda seed: None,
        manual_seed_all=lambda seed: None,
        synchronize=lambda device=None: library.standin_synchronize(),
        set_sync_debug_mode=lambda mode: library.standin_switch(b"refusing_waits", mode == "error"),
        is_current_stream_capturing=lambda: bool(library.standin_is_capturing()),
        current_stream=lambda device=None: Stream(library.standin_current_stream()),
        Stream=Stream,
        stream=stream,
        CUDAGraph=CUDAGraph,
        graph=graph,
    )
