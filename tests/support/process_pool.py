"""Worker processes that many cases share."""

import gc
import multiprocessing
import os

import torch

# Its processes are forked from one that has made the slow imports, and has done nothing else.
FORKING = multiprocessing.get_context("forkserver")
FORKING.set_forkserver_preload(["scriptoptim.distributed", "torch._dynamo"])


def _work(environment, serve, rank, pipe, *args):
    gc.freeze()
    os.environ.clear()
    os.environ.update(environment, TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        serve(rank, pipe, *args)
    except EOFError:  # pytest is gone. An orderly exit would wait for the other workers.
        os._exit(0)


class ProcessPool:
    """Workers start when they are first needed, and again after `close`."""

    def __init__(self, serve):
        self._serve = serve
        self._processes, self.pipes = [], []

    def grow(self, size, *args):
        """Starts the ranks below `size` that are not running. Each calls `serve(rank, pipe, *args)`."""
        for rank in range(len(self.pipes), size):
            ours, theirs = FORKING.Pipe()
            process = FORKING.Process(
                target=_work, args=(dict(os.environ), self._serve, rank, theirs, *args), daemon=True
            )
            process.start()
            theirs.close()
            self._processes.append(process)
            self.pipes.append(ours)

    def close(self):
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self.pipes, strict=True):
            process.join()
            pipe.close()
        self._processes, self.pipes = [], []
