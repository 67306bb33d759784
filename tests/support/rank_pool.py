"""Real ranks for tests. The processes are shared by all cases, and each case has a new process group."""

import datetime
import multiprocessing.connection
import os
import socket
import subprocess
import sys
import tempfile
import traceback
import warnings

import torch
import torch.distributed as dist
from process_pool import ProcessPool

TIMEOUT = 120
_place = {}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def torchrun(*arguments, size=2):
    """The standard output of the ranks, which must succeed."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", size]
    command = [*launcher, "--master-addr", "127.0.0.1", "--master-port", free_port(), *arguments]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "SCRIPTOPTIM_KERNEL": "portable"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([str(part) for part in command], env=environment, **pipes) as process:
        try:
            stdout, stderr = process.communicate(timeout=2 * TIMEOUT)
        finally:
            process.terminate()  # Unlike a kill, this lets torchrun end its ranks.
    assert process.returncode == 0, stderr
    return stdout


def join_world(backend="gloo"):
    """Makes the world of the case that is running. A case may destroy it and call this again."""
    _place["worlds"] += 1
    store = dist.FileStore(f"{_place['folder']}/{_place['worlds']}", _place["size"])
    if backend == "nccl":
        torch.cuda.set_device(_place["rank"])
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group(
        backend, store=store, rank=_place["rank"], world_size=_place["size"], timeout=timeout
    )


def _serve(rank, pipe):
    while True:
        case, args, size, backend, folder = pipe.recv()
        try:
            _place.update(rank=rank, size=size, folder=folder, worlds=0)
            join_world(backend)
            torch.manual_seed(rank)
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                result = case(rank, *args)
            pipe.send((True, result))
        except BaseException:
            pipe.send((False, traceback.format_exc()))
        # Not before all have finished: closing a connection fails a peer that still uses it.
        pipe.recv()
        if dist.is_initialized():
            dist.destroy_process_group()


class RankPool(ProcessPool):
    def __init__(self):
        super().__init__(_serve)

    def run(self, case, *args, size=2, backend="gloo"):
        """Calls `case(rank, *args)` on `size` ranks and returns their results (no tensors)."""
        self.grow(size)
        pipes = self.pipes[:size]
        with tempfile.TemporaryDirectory() as folder:
            try:
                for pipe in pipes:
                    pipe.send((case, args, size, backend, folder))
                results = self._collect(pipes)
            except BaseException:
                self.close()
                raise
        for pipe in pipes:
            pipe.send(None)
        return results

    @staticmethod
    def _collect(pipes):
        results = {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT)
            assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} hang"
            for pipe in ready:
                passed, results[pipe] = pipe.recv()
                assert passed, f"on rank {pipes.index(pipe)}:\n{results[pipe]}"
        return [results[pipe] for pipe in pipes]
