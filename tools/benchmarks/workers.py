"""The worker processes of the benchmarks that need several."""

import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.timing import Row


def stay_on_loopback() -> None:
    """Neither RPC nor Gloo has authentication, so they must not listen beyond this machine."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(TP_SOCKET_IFNAME=loopback, GLOO_SOCKET_IFNAME=loopback)


def _work(main: Callable[..., list[Row]], rank: int, results: Any, *args: Any) -> None:
    stay_on_loopback()
    torch.set_num_threads(1)
    rows = main(rank, *args)
    if rank == 0:
        results.send(rows)
    threading.Event().wait()  # The others may still need this one.


def launch(main: Callable[..., list[Row]], count: int, *args: Any) -> list[Row]:
    """Calls `main(rank, folder, *args)` in `count` processes of one thread each. Returns rank 0's rows."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    workers = []
    with tempfile.TemporaryDirectory() as folder, ours, theirs:
        try:
            for rank in range(count):
                worker = context.Process(target=_work, args=(main, rank, theirs, folder, *args))
                worker.start()
                workers.append(worker)
            if ours not in multiprocessing.connection.wait([ours, *(worker.sentinel for worker in workers)]):
                raise RuntimeError(f"a worker of {main.__module__} failed")
            return ours.recv()
        finally:
            for worker in workers:
                worker.kill()
            for worker in workers:
                worker.join()
