"""Every rule's CUDA text compiles with the real NVRTC, which needs no GPU."""

import ctypes
from pathlib import Path

import nvidia
import pytest
import torch
from notebook import all_functions
from reference import PORTABLE_ONLY, RULES, build
from targets import rendered

from scriptoptim._native import cuda, toolchain

ABSENT, FLOAT, DOUBLE, BFLOAT16, HALF, SIGNED8, UNSIGNED8 = range(7)
RANDOM = 8


@pytest.fixture(scope="module")
def compiles(tmp_path_factory):
    nvrtc = next(path for folder in nvidia.__path__ for path in Path(folder).glob("*/lib/libnvrtc.so.*"))
    path = tmp_path_factory.mktemp("nvrtc") / "nvrtc_only.so"
    libraries = [
        "-Wl,--no-as-needed",
        str(nvrtc),
        f"-Wl,-rpath,{nvrtc.parent}",
        *toolchain.link_flags(),
        "-ldl",
    ]
    toolchain.link_shared(
        Path(__file__).with_name("nvrtc_only.cpp"), path, ["-fvisibility=default"], libraries
    )
    library = ctypes.CDLL(str(path))

    def compiles(opt, formats=None, architecture="sm_90"):
        """`formats` are those of the parameter, the gradient, the master weights, and all state."""
        rule, prefixes = rendered(opt), [""]
        if formats:
            streams = [*formats[:3], *[formats[3]] * len(rule.state)]
            variant = sum(f << 4 * i for i, f in enumerate(streams))
            forms = range(rule.has_one_pass, rule.form_count)
            variants = [variant] * rule.has_one_pass + [variant | form + 1 << 48 for form in forms]
            prefixes = [f"#define SCRIPTOPTIM_FORMATS {variant}ULL\n" for variant in variants]
        sources = [(prefix + cuda.source(rule)).encode() for prefix in prefixes]
        return all(library.compile(bytes(path), source, architecture.encode()) == 0 for source in sources)

    return compiles


def small(name):
    return build(name, [torch.ones(1)], kernel="portable")


@pytest.mark.parametrize("name", [name for name in RULES if name not in (*PORTABLE_ONLY, "AdamW")])
def test_every_rule(compiles, name):
    assert compiles(small(name))
    assert compiles(small(name), [FLOAT, FLOAT, ABSENT, FLOAT])


@pytest.mark.parametrize("name", ["AdamW", "StableAdamW"])
@pytest.mark.parametrize(
    ("formats", "architecture"),
    [
        ([DOUBLE, DOUBLE, ABSENT, DOUBLE], "sm_80"),
        ([BFLOAT16, BFLOAT16, ABSENT, BFLOAT16], "sm_100"),
        ([HALF, HALF, FLOAT, FLOAT], "sm_75"),
        ([BFLOAT16, FLOAT, ABSENT, FLOAT], "sm_120"),
        ([BFLOAT16 | RANDOM, BFLOAT16, ABSENT, SIGNED8 | RANDOM], "sm_90"),
        ([HALF | RANDOM, HALF, ABSENT, UNSIGNED8 | RANDOM], "sm_86"),
    ],
)
def test_every_format(compiles, name, formats, architecture):
    assert compiles(small(name), formats, architecture)


@pytest.mark.parametrize("formats", [None, [FLOAT, FLOAT, ABSENT, FLOAT], [DOUBLE, DOUBLE, ABSENT, DOUBLE]])
def test_every_function(compiles, formats):
    assert compiles(all_functions()([torch.ones(1)], kernel="portable"), formats)
