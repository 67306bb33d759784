"""`broadcast_coalesced` between two Gloo ranks, against a loop and against torch's coalesced one."""

import datetime
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist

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


def _measure(workload, shapes, quick):
    rounds, targets = CASES[workload]
    tensors = [torch.empty(shape) for shape in shapes]
    times = {name: [] for name in ["ours", *targets]}
    for _ in range(1 + (rounds * 3 // 8 if quick else rounds)):
        for name, taken in times.items():
            taken.append(_time(CONTESTANTS[name], tensors))
    ours, *others = (statistics.median(taken[1:]) for taken in times.values())
    cases = {peer: f"broadcast {workload}" + ", against a loop" * ("loop" in peer) for peer in targets}
    row = {"threads": 1, "ours": ours}
    return [
        {**row, "case": cases[peer], "peer": peer, "theirs": theirs, "ratio": theirs / ours, "target": target}
        for (peer, target), theirs in zip(targets.items(), others, strict=True)
    ]


def _rank(rank, store, workloads, quick):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", f"file://{store}", timeout, RANKS, rank)
    rows = [row for name, shapes in workloads.items() for row in _measure(name, shapes, quick)]
    dist.barrier()
    dist.destroy_process_group()
    print(json.dumps(rows))


def run(quick: bool) -> list[dict]:
    from benchmarks.workloads import shapes

    workloads = {name: shapes(name) for name in CASES}
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with tempfile.TemporaryDirectory() as folder:
        jobs = [json.dumps([rank, f"{folder}/store", workloads, quick]) for rank in range(RANKS)]
        ranks = [
            subprocess.Popen([sys.executable, __file__, job], env=environment, stdout=subprocess.PIPE)
            for job in jobs
        ]
        outputs = [rank.communicate()[0] for rank in ranks]
    if any(rank.returncode for rank in ranks):
        raise RuntimeError("a rank of the broadcast benchmark failed")
    return json.loads(outputs[0].splitlines()[-1])


if __name__ == "__main__":
    _rank(*json.loads(sys.argv[1]))
