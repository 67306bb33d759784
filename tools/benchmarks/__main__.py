"""Times scriptoptim beside its peers, and writes tables, JSON and a chart."""

import argparse
import importlib
import json
import os
import platform
import re
import sys
from pathlib import Path

import torch

from benchmarks import report

SUITES = [
    "iteration",
    "steps",
    "rules",
    "formats",
    "cpp",
    "costs",
    "calls",
    "broadcast",
    "rpc",
    "server",
    "sdk",
    "shards",
    "fsdp",
]


def _machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{name[1] if name else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    gpu = f"{torch.cuda.get_device_name()}, " if torch.cuda.is_available() else ""
    return (
        f"{gpu}{cpu}, {os.cpu_count()} cores, torch {torch.__version__}, Python {platform.python_version()}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)"
    )
    parser.add_argument(
        "--quick", action="store_true", help="a few cases of steps and costs, in under two minutes"
    )
    parser.add_argument(
        "--only",
        default="",
        metavar="REGEX",
        help="the cases of steps, rules or formats that match: 'tiny Adam'",
    )
    parser.add_argument("--device", default="cpu", help="where steps run; cuda has cases of its own")
    parser.add_argument(
        "--compile-on",
        default="mlp|dcgan|gpt2",
        metavar="REGEX",
        help="the cases that torch.compile races in (default: %(default)s); many tensors take minutes",
    )
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="the folder for the results")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(sorted(unknown))}")
    default = ["steps"] if args.only or args.device != "cpu" else ["steps", "costs"] if args.quick else SUITES

    args.out.mkdir(parents=True, exist_ok=True)
    cores = torch.get_num_threads()
    print(_machine())
    for suite in args.suites or default:
        torch.set_num_threads(cores)
        choices = {"steps": (args.only, args.compile_on), "rules": (args.only,), "formats": (args.only,)}.get(
            suite, ()
        )
        if suite == "steps" and args.device != "cpu":
            suite, choices = "gpu", (args.only, args.device, args.compile_on)
        rows = []
        for row in importlib.import_module(f"benchmarks.{suite}").run(args.quick, *choices):
            print(report.line(row), file=sys.stderr)
            rows.append(row)
            (args.out / f"{suite}.json").write_text(
                json.dumps({"machine": _machine(), "rows": rows}, indent=1)
            )
        if not rows:
            parser.error(f"no case matches '{args.only}'")
        (args.out / f"{suite}.md").write_text(report.table(rows) + "\n")
        print(f"\n## {suite}\n\n{report.table(rows)}", flush=True)
        if suite == "steps":
            report.chart(rows, args.out / "steps.png")


if __name__ == "__main__":
    main()
