"""The CPU target: a kernel's source, and how it is compiled for each instruction set."""

import platform
import tempfile
from pathlib import Path

import torch

from scriptoptim._native import cuda, toolchain
from scriptoptim._native.render import Rendered, quoted

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
# By torch's names for them, the widest first. "default" is what every CPU of the architecture has.
_X86 = {"avx512": [*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw"], "avx2": _AVX2}
INSTRUCTION_SETS: dict[str, list[str]] = {**(_X86 if platform.machine() == "x86_64" else {}), "default": []}

# Contraction is off so that an element's result does not depend on where a thread's share starts.
FLAGS = ["-std=c++20", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]

_TEMPLATE = """\
#include "native/cpu/kernel.h"

{rule}
namespace scriptoptim::native {{
{tables}
constexpr const char* kOptions[] = {{{options}nullptr}};
constexpr const char* kScalars[] = {{{scalars}nullptr}};
constexpr const char* kState[] = {{{state}nullptr}};
constexpr Kernel kKernel{{kOptions, kScalars, kState, {update}, cpu::run_pass<Rule>, cpu::sum_of_squares,
                         {cuda}, {fields}}};
}}  // namespace scriptoptim::native

extern "C" const scriptoptim::native::Kernel* scriptoptim_kernel() {{ return &scriptoptim::native::kKernel; }}
"""


def usable_sets() -> list[str]:
    """Those that this CPU runs and `ATEN_CPU_CAPABILITY` allows, as in cpp/embed/kernel_file.cpp."""
    names, own = list(INSTRUCTION_SETS), torch.backends.cpu.get_cpu_capability().lower()
    return names[names.index(own) if own in names else -1 :]


def source(rule: Rendered) -> str:
    """It carries the CUDA text along, so that a kernel is one file, and a host needs no Python for a GPU."""
    names = {"options": rule.options, "scalars": rule.scalars, "state": rule.state}
    lists = {key: "".join(f"{quoted(name)}, " for name in values) for key, values in names.items()}
    update = "cpu::update<Rule, Elements<0, 0>, kPasses0>" if rule.has_one_pass else "nullptr"
    parts = {"rule": rule.text, "tables": rule.tables, "fields": rule.fields, "update": update}
    return _TEMPLATE.format(cuda=quoted(cuda.source(rule)), **parts, **lists)


def compile_kernel(rule: Rendered, instruction_set: str, output: Path) -> None:
    with tempfile.TemporaryDirectory(dir=output.parent) as folder:
        path = Path(folder, "kernel.cpp")
        path.write_text(source(rule))
        # Reading libtorch takes the linker a while, and only the transcendental functions come from it.
        libraries = toolchain.link_flags() if rule.transcendental else []
        toolchain.link_shared(path, output, [*FLAGS, *INSTRUCTION_SETS[instruction_set]], libraries)
