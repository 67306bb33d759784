"""Checks that a server's memory and open files stay flat: 100,000 steps, over 200 joins and leaves.

Half of the steps are a pull and a push, and half go through distributed autograd. Every other trainer leaves
with a context still open, as one that dies does. Run it as `python tools/soak_server.py`; it takes minutes.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed.autograd as dist_autograd
from torch import nn

import scriptoptim as so
from scriptoptim.distributed import connect

ALLOWED_GROWTH_KIB = 2048


def visit(address: str, steps: int, abandon: bool) -> None:
    inputs = torch.randn(16, 64, requires_grad=True)
    with contextlib.ExitStack() as outliving, connect(address) as cluster:
        for _ in range(steps // 2):
            cluster.push([0.01 * param for param in cluster.pull()])
            with dist_autograd.context() as context:
                dist_autograd.backward(context, [(cluster[0].forward(inputs) - 1).square().mean()])
                cluster.step(context)
        if abandon:
            outliving.enter_context(dist_autograd.context())
            cluster[0].forward(inputs)


def usage(pid: int) -> tuple[int, int]:
    """Resident KiB and open files, once the last trainer's sockets have closed."""
    time.sleep(1)
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") // 1024, len(os.listdir(f"/proc/{pid}/fd"))


@contextlib.contextmanager
def serving(job: Path) -> Iterator[tuple[str, int]]:
    """The address and the process id of a server for a small model, which it keeps at `job`."""
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
    so.save(so.Adam(model.parameters()), job, model=model)
    built = subprocess.check_output([sys.executable, "-m", "scriptoptim", "build", job], text=True)
    flags = ["--listen=127.0.0.1:0", f"--checkpoint={job}", "--checkpoint-every=1000", "--threads=1"]
    with subprocess.Popen([built.splitlines()[-1], "serve", job, *flags], stdout=subprocess.PIPE) as server:
        try:
            yield json.loads(server.stdout.readline())["listening"], server.pid
        finally:
            server.terminate()
        print(json.loads(server.stdout.readline())["steps"], "steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--joins", type=int, default=200)
    args = parser.parse_args()
    torch.set_num_threads(1)
    samples = []
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder, "job.pt")) as (address, pid):
        for join in range(1, args.joins + 1):
            visit(address, args.steps // args.joins, abandon=join % 2 == 0)
            if join % max(args.joins // 10, 1) == 0:
                samples.append(usage(pid))
                print("{:4} joins: {} KiB resident, {} open files".format(join, *samples[-1]), flush=True)
    # The first tenth warms up the allocator and the script's profiler.
    memory, files = (last - first for first, last in zip(samples[0], samples[-1], strict=True))
    if memory > ALLOWED_GROWTH_KIB or files > 0:
        sys.exit(f"the server grew by {memory} KiB and {files} open files")


if __name__ == "__main__":
    main()
