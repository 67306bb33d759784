"""What a process pays besides the step's time: start-up and memory. Each is measured in a new process."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.timing import Row
from scriptoptim._native import toolchain

_START = """
import os, time, torch
param = torch.zeros(8, requires_grad=True)
param.grad = torch.ones(8)
start = time.perf_counter()
import scriptoptim
opt = scriptoptim.Adam([param], kernel="native")
built = time.perf_counter()
for _ in range(3):
    opt.step()
print(built - start, time.perf_counter() - built, sum(os.times()[2:4]))
"""

_MEMORY = """
import pathlib, re, sys, torch, scriptoptim
from benchmarks.workloads import shapes

def resident(field):
    return int(re.search(field + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) / 1024

params = [torch.ones(shape, requires_grad=True) for shape in shapes("gpt2")]
for param in params:
    param.grad = torch.ones_like(param)
opt = getattr(scriptoptim, sys.argv[1])(params, kernel=sys.argv[2], max_grad_norm=1.0)
for _ in range(3):
    opt.step()
pathlib.Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak.
before = resident("VmRSS")
opt.step()
print(resident("VmHWM") - before)
"""


def _numbers(program: str, *arguments: str, **settings: str) -> list[float]:
    # An installed package has its bytecode; a checkout gets it from the first run.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    output = subprocess.check_output([sys.executable, "-c", program, *arguments], env=env | settings)
    return [float(word) for word in output.split()]


def _first_wait() -> tuple[float, float]:
    """The seconds, and the compilers' CPU time over that for one file that only includes ivalue.h."""
    with tempfile.TemporaryDirectory() as empty:
        wait, _, compilers = _numbers(_START, SCRIPTOPTIM_CACHE=empty)
    before = sum(os.times()[2:4])
    header = ["-include", "ATen/core/ivalue.h", "-x", "c++", os.devnull]
    toolchain.run_compiler([*toolchain.compile_flags(), "-O2", "-c", *header, "-o", os.devnull])
    return wait, compilers / (sum(os.times()[2:4]) - before)


def run(quick: bool) -> Iterator[Row]:
    _numbers(_START)  # Fills the cache.
    build, first_steps, _ = map(
        statistics.median, zip(*(_numbers(_START) for _ in range(1 if quick else 5)), strict=True)
    )
    yield {"case": "import and build Adam, after import torch", "value": build, "unit": "s", "limit": 1.0}
    yield {"case": "its first three steps", "value": first_steps, "unit": "s", "limit": None}
    if not quick:
        wait, ratio = map(statistics.median, zip(*(_first_wait() for _ in range(5)), strict=True))
        yield {"case": "building it with an empty cache", "value": wait, "unit": "s", "limit": 20.0}
        yield {
            "case": "its CPU time over that of ivalue.h",
            "value": ratio,
            "unit": "x",
            "limit": 3.0,
        }
    for rule, kernel in [] if quick else [("Adam", "native"), ("Adam", "portable"), ("Rprop", "portable")]:
        (peak,) = _numbers(_MEMORY, rule, kernel)
        yield {
            "case": f"peak memory of a clipped gpt2 {rule} step, {kernel}",
            "value": peak,
            "unit": "MB",
            "limit": 32.0,
        }
