"""Starts the RPC workers of an example on this machine."""

import os
import sys
import tempfile
import warnings

import torch
from torch.distributed import rpc


def _work(rank, main, names, store):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", message=".* as a ProcessGroup")  # init_rpc warns of its own code.
    # Sockets, as between machines. The shared-memory transport polls, which takes a core from each worker.
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{store}", _transports=["uv"])
    rpc.init_rpc(names[rank], rank=rank, world_size=len(names), rpc_backend_options=options)
    if rank == 0:
        main()
    rpc.shutdown()  # The other workers serve until all have come here.


def launch(main, names):
    """One process for each name. The first runs `main`."""
    # RPC has no authentication, so it must not listen beyond this machine.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = loopback
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_work, (main, names, f"{folder}/store"), len(names))
