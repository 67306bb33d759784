"""A stand-in for two GPUs, on a CPU build of torch. After `install()`, `device="cuda"` works.

Tensors are really `is_cuda`, and the host faults if it reads their memory. torch's own operators run on the
CPU, under CUDA's rules for mixing devices, and are counted. The native library's kernels go through the real
NVRTC, whose PTX is translated to C (ptx.py) and run a thread at a time (cpp/executor.h).

It fails a test for a wait during a capture or under `set_sync_debug_mode("error")`, and for memory that two
streams use with no order between them. In a native kernel it also catches an access that is misaligned, out
of bounds or on another device, a barrier that not all threads reach, and, under `checking_races`, a race.

It says nothing of speed, of torch's own CUDA kernels, of ptxas or of NCCL, and a graph may hold native
launches only. Native launches and their bytes are facts. Those of torch's operators are a model: see
cpp/costs.h.
"""

import contextlib
import ctypes
import functools
import os
from typing import NamedTuple

# Set for the tests, and so for the processes that they start.
VARIABLE = "SCRIPTOPTIM_STAND_IN"
# Where the native library looks for CUDA.
_PATH = "_SCRIPTOPTIM_CUDA_STAND_IN"


def is_wanted():
    return bool(os.environ.get(VARIABLE))


@functools.cache
def install():
    """Returns the library, whose `standin_*` functions are in cpp/library.cpp."""
    from standin import build, torch_cuda

    if _PATH not in os.environ:
        os.environ[_PATH] = str(build.library())
    library = ctypes.CDLL(os.environ[_PATH], ctypes.RTLD_GLOBAL)
    torch_cuda.patch(library)
    return library


def environment():
    """What gives a program in C++ the same devices."""
    from scriptoptim._native.cache import build_cuda_library

    install()
    build_cuda_library()
    return dict.fromkeys(["LD_PRELOAD", _PATH], os.environ[_PATH])


class Counts(NamedTuple):
    """As `Counts` in cpp/device.h."""

    launches: int  # torch's, its fuser's and the native library's.
    waits: int
    bytes: int
    native_launches: int
    native_instructions: (
        int  # An estimate from the PTX, good to about 30%. An idle thread in a warp counts too.
    )
    compilations: int
    fuser_compilations: int


def counts_of(action):
    """What `action()` costs."""
    before, after = ((ctypes.c_long * len(Counts._fields))() for _ in range(2))
    install().standin_read_counts(before)
    action()
    install().standin_read_counts(after)
    return Counts(*(now - then for now, then in zip(after, before, strict=True)))


@contextlib.contextmanager
def switched_on(switch):
    """One of `Switches` in cpp/device.h."""
    install().standin_switch(switch.encode(), True)
    try:
        yield
    finally:
        install().standin_switch(switch.encode(), False)
