"""`broadcast_coalesced` between two Gloo ranks, against a loop and against torch's coalesced one."""

import datetime
import statistics
import time

import torch
import torch.distributed as dist

from benchmarks.timing import Row, row
from benchmarks.workers import launch
from benchmarks.workloads import shapes
from scriptoptim.distributed import broadcast_coalesced

RANKS = 2
BUFFER_SIZE = 25 * 2**20
LOOP, COALESCED = "dist.broadcast loop", "dist._broadcast_coalesced"
# For each workload: the rounds of a full run, and the target against each peer.
CASES = {
    "tiny": (40, {LOOP: 10.0, COALESCED: 1.0}),
    "dcgan": (40, {COALESCED: 1.0}),
    "gpt2": (8, {COALESCED: 1.0}),
}


def _loop(tensors):
    for tensor in tensors:
        dist.broadcast(tensor, 0)


CONTESTANTS = {
    "ours": lambda tensors: broadcast_coalesced(tensors, 0, buffer_size=BUFFER_SIZE),
    LOOP: _loop,
    COALESCED: lambda tensors: dist._broadcast_coalesced(dist.group.WORLD, tensors, BUFFER_SIZE, 0),
}


def _time(contestant, tensors):
    """The seconds until the last rank holds the tensors, which are checked."""
    for index, tensor in enumerate(tensors):
        tensor.fill_(index if dist.get_rank() == 0 else -1)
    dist.barrier()
    start = time.perf_counter()
    contestant(tensors)
    seconds = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    for index, tensor in enumerate(tensors):
        assert [bound.item() for bound in tensor.aminmax()] == [index, index], f"tensor {index} is wrong"
    return seconds.item()


def _measure(workload, quick):
    rounds, targets = CASES[workload]
    tensors = [torch.empty(shape) for shape in shapes(workload)]
    times = {name: [] for name in ["ours", *targets]}
    for _ in range(1 + (rounds * 3 // 8 if quick else rounds)):
        for name, taken in times.items():
            taken.append(_time(CONTESTANTS[name], tensors))
    ours, *others = (statistics.median(taken[1:]) for taken in times.values())
    for (peer, target), theirs in zip(targets.items(), others, strict=True):
        yield row(f"broadcast {workload}" + ", against a loop" * (peer == LOOP), ours, {peer: theirs}, target)


def _rank(rank, folder, quick):
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(minutes=2), RANKS, rank)
    rows = [result for workload in CASES for result in _measure(workload, quick)]
    dist.barrier()  # The receiver may still be checking its tensors.
    return rows


def run(quick: bool) -> list[Row]:
    return launch(_rank, RANKS, quick)
