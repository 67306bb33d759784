"""Every rule's CUDA text compiles with the real NVRTC, which needs no GPU."""

import ctypes
import os
import re
from unittest import mock

import pytest
import torch
from notebook import all_functions
from reference import NATIVE, build
from standin.build import nvrtc_path
from targets import rendered

from scriptoptim._native import cuda, toolchain

ABSENT, FLOAT, DOUBLE, BFLOAT16, HALF, SIGNED8, UNSIGNED8 = range(7)
RANDOM = 8


@pytest.fixture(scope="module")
def nvrtc(tmp_path_factory):
    path, real = tmp_path_factory.mktemp("nvrtc") / "nvrtc_only.so", nvrtc_path()
    libraries = [
        "-Wl,--no-as-needed",
        str(real),
        f"-Wl,-rpath,{real.parent}",
        *toolchain.link_flags(),
        "-ldl",
    ]
    toolchain.link_shared(
        os.path.dirname(__file__) + "/nvrtc_only.cpp", path, ["-fvisibility=default"], libraries
    )
    library = ctypes.CDLL(str(path))
    library.compile.restype = ctypes.c_char_p
    with mock.patch.dict(os.environ, _SCRIPTOPTIM_CUDA_STAND_IN=str(path)):
        yield library


def sources(opt, formats=None, sparse=False):
    """Of each module. `formats` are the parameter's, the gradient's, the master weights' and the state's."""
    rule = rendered(opt)
    if not formats:
        return [cuda.source(rule)]
    streams = [*formats, *[formats[-1]] * (3 + len(rule.state) - len(formats))]
    macros = f"#define SCRIPTOPTIM_FORMATS {sum(f << 4 * i for i, f in enumerate(streams))}ULL\n"
    macros += f"#define SCRIPTOPTIM_SPARSE {int(sparse)}\n"
    forms = [-1] * rule.has_one_pass + list(range(rule.has_one_pass, rule.form_count))
    return [f"{macros}#define SCRIPTOPTIM_FORM {form}\n{cuda.source(rule)}" for form in forms]


def outcomes(nvrtc, all_sources, capability=90):
    return {nvrtc.compile(source.encode(), capability).decode() for source in all_sources}


def small(name):
    return build(name, [torch.ones(1)], kernel="portable")


@pytest.mark.parametrize("name", [name for name in NATIVE if name != "AdamW"])
def test_every_rule(nvrtc, name):
    formats, sparse = [FLOAT, FLOAT, ABSENT, FLOAT], name in ("SparseAdam", "RowWiseAdagrad")
    assert outcomes(nvrtc, sources(small(name)) + sources(small(name), formats, sparse)) == {
        "a cubin for sm_90"
    }


@pytest.mark.parametrize("name", ["AdamW", "StableAdamW"])
@pytest.mark.parametrize(
    ("formats", "capability"),
    [
        ([DOUBLE, DOUBLE, ABSENT, DOUBLE], 80),
        ([BFLOAT16, BFLOAT16, ABSENT, BFLOAT16], 75),
        ([HALF, HALF, FLOAT, FLOAT], 100),
        ([BFLOAT16, FLOAT, ABSENT, FLOAT], 120),
        ([BFLOAT16 | RANDOM, BFLOAT16, ABSENT, SIGNED8 | RANDOM], 90),
        ([HALF | RANDOM, HALF, ABSENT, UNSIGNED8 | RANDOM], 86),
    ],
)
def test_every_format(nvrtc, name, formats, capability):
    assert outcomes(nvrtc, sources(small(name), formats), capability) == {f"a cubin for sm_{capability}"}


@pytest.mark.parametrize("formats", [None, [FLOAT, FLOAT, ABSENT, FLOAT], [DOUBLE, DOUBLE, ABSENT, DOUBLE]])
def test_every_function(nvrtc, formats):
    opt = all_functions()([torch.ones(1)], kernel="portable")
    assert outcomes(nvrtc, sources(opt, formats)) == {"a cubin for sm_90"}


def test_a_gpu_that_nvrtc_does_not_know(nvrtc):
    assert outcomes(nvrtc, sources(small("SGD")), 99) == {"PTX for compute_90"}
    (refusal,) = outcomes(nvrtc, sources(small("SGD")), 35)
    assert re.fullmatch(r"NVRTC [\d.]+ no longer compiles for this GPU, which is sm_35", refusal)


@pytest.mark.parametrize("param", [FLOAT, BFLOAT16 | RANDOM])
def test_two_blocks_of_the_8_bit_kernel_fit_a_multiprocessor(nvrtc, param):
    formats = [param, param & 7, ABSENT, SIGNED8 | RANDOM, UNSIGNED8 | RANDOM, ABSENT]
    (source,), program, size = sources(small("AdamW"), formats), ctypes.c_void_p(), ctypes.c_size_t()
    flags = b"-std=c++17 -default-device --fmad=false -w --gpu-architecture=sm_90 --ptxas-options=-v".split()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"rule.cu", 0, None, None)
    assert nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags)) == 0
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    assert b" 0 bytes stack frame, 0 bytes spill stores" in log.value
    assert int(re.search(rb"Used (\d+) registers", log.value)[1]) <= 128
