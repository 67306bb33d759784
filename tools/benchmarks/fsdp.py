"""Rules that read whole tensors, on DTensors that two Gloo ranks of one thread share as under FSDP2."""

import statistics
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from peers import peer
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import scriptoptim as so
from benchmarks.rules import copies
from benchmarks.timing import Row, row
from benchmarks.workers import launch
from benchmarks.workloads import Shapes, shapes


def _seconds(call: Callable[[], object]) -> float:
    """Until the last rank has finished."""
    dist.barrier()
    start = time.perf_counter()
    call()
    dist.barrier()
    return time.perf_counter() - start


def _race(case: str, calls: dict[str, Callable[[], object]], target: float, rounds: int) -> Row:
    times = [{name: _seconds(call) for name, call in calls.items()} for _ in range(2 + rounds)][2:]
    medians = {name: statistics.median(each[name] for each in times) for name in calls}
    return row(case, medians.pop("ours"), medians, target)


def _drawn(sizes: Shapes, sharded: bool) -> list[Tensor]:
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))

    def draw(shape: tuple[int, ...]) -> Tensor:
        whole = torch.randn(shape)
        return distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None) if sharded else whole

    return copies([draw(shape) for shape in sizes], [draw(shape) for shape in sizes])


def _main(rank: int, folder: str, rounds: int) -> list[Row]:
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    ours, alone = (_drawn([(768, 768)] * 24, sharded) for sharded in (True, False))
    step_alone = so.Muon(alone).step if rank == 0 else int
    calls = {"ours": so.Muon(ours).step, "ours in one process": step_alone}
    rows = [_race("Muon, 24 matrices of 768 by 768", calls, 1.5, rounds)]
    wholes = [param.full_tensor() for param in ours]
    if rank == 0:
        torch.testing.assert_close(wholes, alone)

    ours, theirs = (_drawn(shapes("gpt2"), True) for _ in "ab")
    calls = {"ours": so.LAMB(ours, kernel="native").step, "timm": peer("LAMB", [{"params": theirs}]).step}
    rows.append(_race("LAMB, gpt2", calls, 2, rounds))
    torch.testing.assert_close(
        *([p.to_local() for p in each] for each in (ours, theirs)), rtol=1e-4, atol=1e-4
    )
    return rows


def run(quick: bool) -> Iterator[Row]:
    yield from launch(_main, 2, 3 if quick else 5)
