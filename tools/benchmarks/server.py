"""Push and pull against `scriptoptim-run serve`, and against a Python RPC server that runs torch.optim.

Also how long a checkpoint holds steps up, against one copy of the artifact's tensors in memory.

Each server is a process of its own. The peer's trainer is one too, as `init_rpc` owns the process it runs in.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import rpc

import scriptoptim as so
from benchmarks.timing import Row, row
from benchmarks.workers import stay_on_loopback
from benchmarks.workloads import shapes
from scriptoptim.distributed import connect

# The ratio to reach, and the steps in a round.
CASES = {"mlp": (2.0, 100), "tiny": (2.0, 6), "dcgan": (1.0, 6)}
THREADS = 1

_lock = threading.Lock()
_optimizers: dict[str, torch.optim.Optimizer] = {}


def _tensors(case: str, seed: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes(case)]


def _time(steps: int, push: Callable[[], Any], pull: Callable[[], list[Tensor]]) -> tuple[float, float]:
    """The median times of a push and of a pull, taken in turn as a trainer takes them."""
    pushes, pulls = [], []
    for _ in range(steps):
        start = time.perf_counter()
        push()
        middle = time.perf_counter()
        pull()
        pushes.append(middle - start)
        pulls.append(time.perf_counter() - middle)
    return statistics.median(pushes), statistics.median(pulls)


def _peer_push(case: str, grads: list[Tensor]) -> None:
    with _lock:
        for param, grad in zip(_optimizers[case].param_groups[0]["params"], grads, strict=True):
            param.grad = grad
        _optimizers[case].step()


def _peer_pull(case: str) -> list[Tensor]:
    # A copy, as ours is: the answer is sent after the lock is released.
    with _lock:
        return [param.clone() for param in _optimizers[case].param_groups[0]["params"]]


def _peer(rank: int, folder: str, orders: Any) -> None:
    stay_on_loopback()
    warnings.filterwarnings("ignore", "You are using a Backend")
    torch.set_num_threads(THREADS)
    if rank == 0:
        _optimizers.update({case: torch.optim.Adam(_tensors(case, 0)) for case in CASES})
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/store")
    rpc.init_rpc(f"peer{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 1:
        grads = {case: _tensors(case, 1) for case in CASES}
        for case, steps in iter(orders.recv, None):

            def pull(case: str = case) -> list[Tensor]:
                return rpc.rpc_sync("peer0", _peer_pull, (case,))

            def push(case: str = case) -> None:
                rpc.rpc_sync("peer0", _peer_push, (case, grads[case]))

            orders.send(_time(steps, push, pull) if steps else [param.numpy() for param in pull()])
    rpc.shutdown()


@contextlib.contextmanager
def _peers(folder: str) -> Iterator[Callable[[str, int], Any]]:
    """Yields a function that times so many steps of a case or, given 0, returns its parameters."""
    context = multiprocessing.get_context("spawn")
    orders, theirs = context.Pipe()
    peers = [context.Process(target=_peer, args=(rank, folder, theirs if rank else None)) for rank in (0, 1)]

    def order(case: str, steps: int) -> Any:
        for peer in peers:
            os.kill(peer.pid, signal.SIGCONT)
        orders.send((case, steps))
        answer = orders.recv()
        # torch's default transport spins on a core even when it is idle.
        for peer in peers:
            os.kill(peer.pid, signal.SIGSTOP)
        return answer

    with contextlib.ExitStack() as stack:
        for peer in peers:
            peer.start()
            stack.callback(peer.join)
            stack.callback(peer.kill)
        theirs.close()
        order(next(iter(CASES)), 0)
        yield order


@contextlib.contextmanager
def _serving(runner: str, artifact: Path, *flags: str | Path) -> Iterator[str]:
    command = [runner, "serve", artifact, "--listen", "127.0.0.1:0", "--threads", str(THREADS), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield json.loads(server.stdout.readline())["listening"]
        finally:
            server.kill()


def _race(case: str, address: str, peer: Callable[[str, int], Any], rounds: int) -> list[Row]:
    target, steps = CASES[case]
    grads = _tensors(case, 1)
    with connect(address) as cluster:
        times = [
            (*_time(steps, lambda: cluster.push(grads), cluster.pull), *peer(case, steps))
            for _ in range(1 + rounds)
        ]
        theirs = [torch.from_numpy(param) for param in peer(case, 0)]
        torch.testing.assert_close(cluster.pull(), theirs, rtol=1e-4, atol=1e-4)
    medians = [statistics.median(column) for column in zip(*times[1:], strict=True)]
    return [
        row(f"{call} {case}", ours, {"Python RPC server": other}, target)
        for call, ours, other in zip(("push", "pull"), medians[:2], medians[2:], strict=True)
    ]


def _pause(runner: str, folder: Path, rounds: int) -> Row:
    """The longest step between the request for a checkpoint of 512 MB and its being on disk."""
    table, artifact = torch.zeros(2_000_000, 32), folder / "table.pt"
    so.save(so.Adagrad([table]), artifact)
    grad = torch.sparse_coo_tensor([[0, 7]], torch.ones(2, 32), table.shape, check_invariants=True)
    sources, copies = ([torch.ones_like(table) for _ in range(2)] for _ in range(2))
    pauses, copyings = [], []
    with (
        _serving(runner, artifact, "--checkpoint", folder / "checkpoint.pt") as address,
        connect(address) as trainer,
        connect(address, timeout=600) as saver,
        ThreadPoolExecutor(1) as pool,
    ):
        for _ in range(20):
            trainer.push([grad])
        for _ in range(rounds):
            saving, longest = pool.submit(saver.checkpoint), 0.0
            while not saving.done():
                start = time.perf_counter()
                trainer.push([grad])
                longest = max(longest, time.perf_counter() - start)
            saving.result()
            pauses.append(longest)
            start = time.perf_counter()
            torch._foreach_copy_(copies, sources)
            copyings.append(time.perf_counter() - start)
    peers = {"copy_ in memory": statistics.median(copyings)}
    return row("pause for a checkpoint of 512 MB", statistics.median(pauses), peers, 0.5, each=pauses)


def run(quick: bool) -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as folder, _peers(folder) as peer, contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(THREADS)
        artifacts = {case: Path(folder, f"{case}.pt") for case in CASES}
        for case, artifact in artifacts.items():
            so.save(so.Adam(_tensors(case, 0)), artifact)
        build = [sys.executable, "-m", "scriptoptim", "build", artifacts["mlp"]]
        runner = subprocess.run(build, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1]
        for case, artifact in artifacts.items():
            with _serving(runner, artifact) as address:
                rows += _race(case, address, peer, rounds=3 if quick else 15)
        rows.append(_pause(runner, Path(folder), rounds=3 if quick else 7))
    return rows
