"""`DistributedOptimizer.step` against torch's: trainer processes, each with its own optimizer, on one owner.

A time is the wall time of a round, divided by the steps that all trainers took in it.
"""

import datetime
import itertools
import logging
import statistics
import threading
import time
import warnings

import torch
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
from torch.distributed import rpc

from benchmarks.timing import Row, row
from benchmarks.workers import launch
from benchmarks.workloads import shapes

TRAINERS = (1, 2, 4)
# For each rule and workload: the targets with an idle owner and with a busy one.
CASES = {("SGD", "mlp"): (1.0, 1.0), ("Adam", "tiny"): (3.0, 3.0), ("NAdam", "mlp"): (1.0, 10.0)}
PEER = "torch DistributedOptimizer"

# On the owner: the workload, in one copy for each contestant.
_params, _grads = [], []
_busy = threading.Event()


def _make_params(workload):
    values = [torch.randn(shape) for shape in shapes(workload)]
    _params[:] = [[torch.nn.Parameter(value.clone()) for value in values] for _ in range(2)]
    _grads[:] = [torch.randn(value.shape) for value in values]


def _rrefs():
    return [[rpc.RRef(param) for param in params] for params in _params]


def _loss():
    flat = torch.nn.utils.parameters_to_vector
    return sum(flat(params).dot(flat(_grads)) for params in _params)


def _check_weights():
    torch.testing.assert_close(*_params)


def _set_busy(busy):
    _busy.set() if busy else _busy.clear()


def _spin():
    while _busy.wait():
        sum(range(1000))


def _round(optimizer, context, trainers, seconds):
    steps = 0
    dist.barrier()
    start = time.perf_counter()
    while dist.get_rank() < trainers and (steps == 0 or time.perf_counter() < start + seconds):
        optimizer.step(context)
        steps += 1
    own = torch.tensor([time.perf_counter() - start, steps], dtype=torch.float64)
    dist.all_gather(everyone := [torch.empty_like(own) for _ in range(max(TRAINERS))], own)
    elapsed, counts = torch.stack(everyone).unbind(1)
    return (elapsed.max() / counts.sum()).item()


def _once(function, *args):
    """The first trainer calls it on the owner, while the others wait."""
    dist.barrier()
    if dist.get_rank() == 0:
        rpc.rpc_sync("owner", function, args)
    dist.barrier()


def _measure(classes, rule, workload, quick):
    _once(_make_params, workload)
    pairs = zip(classes, rpc.rpc_sync("owner", _rrefs), strict=True)
    optimizers = [cls(getattr(torch.optim, rule), rrefs, lr=1e-3) for cls, rrefs in pairs]
    with dist_autograd.context() as context:
        dist_autograd.backward(context, [rpc.rpc_sync("owner", _loss)])
        # The warm-up takes turns, since torch's loses updates when trainers step at once.
        for rank in range(max(TRAINERS)):
            for optimizer in optimizers * 3 if rank == dist.get_rank() else ():
                optimizer.step(context)
            dist.barrier()
        _once(_check_weights)
        for busy, trainers in itertools.product((False, True), TRAINERS):
            _once(_set_busy, busy)
            rounds, seconds = (3, 0.03) if quick else (7, 0.15)
            times = [[_round(each, context, trainers, seconds) for each in optimizers] for _ in range(rounds)]
            ours, theirs = map(statistics.median, zip(*times, strict=True))
            who = f"{trainers} trainer{'s' * (trainers > 1)}, {'busy' if busy else 'idle'} owner"
            yield row(f"rpc {rule} {workload}, {who}", ours, {PEER: theirs}, CASES[rule, workload][busy])
        _once(_set_busy, False)


def _worker(rank, folder, quick):
    # torch's optimizer warns of its deprecation past any filter, and logs when it falls back to Python.
    warnings.simplefilter("ignore")
    warnings.showwarning = lambda *args: None
    from torch.distributed.optim import DistributedOptimizer as Theirs

    from scriptoptim.distributed import DistributedOptimizer as Ours

    logging.getLogger("torch.distributed.optim").setLevel(logging.ERROR)
    torch.manual_seed(0)
    count = max(TRAINERS)
    # Sockets, as between machines. The shared-memory transport polls, which takes a core from each worker.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{folder}/rpc", rpc_timeout=300, _transports=["uv"]
    )
    if rank == count:
        threading.Thread(target=_spin, daemon=True).start()
        rpc.init_rpc("owner", rank=rank, world_size=count + 1, rpc_backend_options=options)
        return []
    rpc.init_rpc(f"trainer{rank}", rank=rank, world_size=count + 1, rpc_backend_options=options)
    dist.init_process_group("gloo", f"file://{folder}/gloo", datetime.timedelta(minutes=5), count, rank)
    return [result for case in CASES for result in _measure((Ours, Theirs), *case, quick)]


def run(quick: bool) -> list[Row]:
    return launch(_worker, max(TRAINERS) + 1, quick)
