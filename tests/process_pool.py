"""Worker processes that many cases share, since each one takes seconds to import torch."""

import multiprocessing
import os

import torch


def _work(serve, rank, pipe, *args):
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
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
        context = multiprocessing.get_context("spawn")
        for rank in range(len(self.pipes), size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(self._serve, rank, theirs, *args), daemon=True)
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
