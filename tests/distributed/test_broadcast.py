import re
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from scriptoptim.distributed import broadcast_coalesced

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]
# From one element a message, through pieces and small buckets, to one bucket.
BUFFER_SIZES = [1, 100, 2000, 25 * 2**20]
needs_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def noise(seed, *shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def random_bits(seed):
    torch.manual_seed(seed)
    tensors = []
    for shape in [(5, 3), (), (0, 4), (33,)]:
        for dtype in DTYPES:
            size = torch.Size(shape).numel() * dtype.itemsize
            raw = torch.randint(2 if dtype is torch.bool else 256, (size + 16,), dtype=torch.uint8)
            tensors.append(raw[16:].view(dtype).view(shape))
    return tensors


def bits(tensors):
    return [tensor.reshape(-1).view(torch.uint8).tolist() for tensor in tensors]


def every_dtype(rank, buffer_size):
    for src in range(3):
        tensors = random_bits(10 * src + rank)
        broadcast_coalesced(tensors, src, buffer_size=buffer_size)
        assert bits(tensors) == bits(random_bits(11 * src))
    broadcast_coalesced([], buffer_size=buffer_size)


@pytest.mark.parametrize("buffer_size", BUFFER_SIZES[1:])
def test_every_dtype_arrives_bit_identical(ranks, buffer_size):
    ranks.run(every_dtype, buffer_size, size=3)


def awkward(seed):
    twice = noise(seed, 7)
    with torch.inference_mode():
        inferred = noise(seed, 3)
    return [
        noise(seed, 4, 3).requires_grad_(),
        torch.nn.Parameter(noise(seed, 2, 3, 4, 2).to(memory_format=torch.channels_last)),
        noise(seed, 5, 6).t(),
        noise(seed, 6, dtype=torch.complex64).conj(),
        noise(seed, 6, dtype=torch.complex128).conj(),
        noise(seed, 4, dtype=torch.complex64).conj().imag,
        noise(seed, 4, dtype=torch.float64)._neg_view(),
        twice,
        inferred,
        twice,
    ]


def views(rank, buffer_size):
    whole = noise(rank, 6, 5)
    # Strides need not agree, and the source may be expanded.
    own = (
        [noise(0, 4).expand(3, 4), noise(0, 3, 4)]
        if rank == 0
        else [torch.zeros(3, 4), torch.zeros(4, 3).t()]
    )
    tensors = [*awkward(rank), whole[:, 2], *own]
    broadcast_coalesced(iter(tensors), buffer_size=buffer_size)
    expected = [*awkward(0), noise(0, 6, 5)[:, 2], noise(0, 4).expand(3, 4), noise(0, 3, 4)]
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)
    assert tensors[0].is_leaf and tensors[0].requires_grad
    assert torch.equal(whole[:, [0, 1, 3, 4]], noise(rank, 6, 5)[:, [0, 1, 3, 4]])


@pytest.mark.parametrize("buffer_size", BUFFER_SIZES)
def test_leaves_views_and_repeats(ranks, buffer_size):
    ranks.run(views, buffer_size)


def sparse_tensors(seed):
    dense = noise(seed, 4, 6) * (noise(seed + 5, 4, 6) > seed / 2)
    # torch 2.11 gives one warning a process for the public constructor, and it must not be spent here.
    repeats = torch.ops.aten._sparse_coo_tensor_unsafe(
        torch.tensor([[1, 1, seed]]), noise(seed, 3, 6), (4, 6)
    )
    return [
        dense.to_sparse(),
        dense.to_sparse(1 + seed).requires_grad_(),
        repeats,
        (dense * seed).to_sparse(),
        (dense * (1 - seed)).to_sparse(),
        dense,
        dense.to_sparse_csr(),
        dense.to_sparse_csc(),
        dense.to_sparse_bsr((2, 2)),
    ]


def sparse(rank):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse .* is in beta state")
        tensors, expected = sparse_tensors(rank), sparse_tensors(0)
    broadcast_coalesced(tensors, buffer_size=64)
    for tensor, wanted in zip(tensors, expected, strict=True):
        assert tensor.layout == wanted.layout and torch.equal(tensor.to_dense(), wanted.to_dense())
        assert not tensor.is_sparse or tensor.is_coalesced() == wanted.is_coalesced()


def test_sparse_tensors_take_the_sources_entries(ranks):
    ranks.run(sparse)


class Meter(TorchDispatchMode):
    """Finds the most memory that the results of operators hold at once, besides that of `tensors`."""

    def __init__(self, tensors):
        super().__init__()
        self.sizes = {StorageWeakRef(tensor.untyped_storage()): 0 for tensor in tensors}
        self.peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.sizes.setdefault(StorageWeakRef(result.untyped_storage()), result.untyped_storage().nbytes())
            self.sizes = {storage: size for storage, size in self.sizes.items() if not storage.expired()}
            self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def larger_than_the_buffer(rank):
    def make(seed):
        small = [noise(seed + index, 50, 60).t() for index in range(40)]
        conjugate = noise(seed, 100_000, dtype=torch.complex64).conj()
        return [
            conjugate,
            noise(seed, 700, 900),
            noise(seed, 700, 900).t(),
            noise(seed, 200_000, 2).t(),
            *small,
        ]

    tensors, buffer_size = make(rank), 2**17
    with Meter(tensors) as meter:
        broadcast_coalesced(tensors, buffer_size=buffer_size)
    torch.testing.assert_close(tensors, make(0), rtol=0, atol=0)
    assert buffer_size // 4 < meter.peak <= 2 * buffer_size, meter.peak


def test_extra_memory_stays_within_two_buffers(ranks):
    ranks.run(larger_than_the_buffer)


class Watch(TorchDispatchMode):
    """Notes each broadcast's size, and how many are unfinished once it has begun."""

    def __init__(self, delay):
        super().__init__()
        self.delay, self.works, self.sizes, self.in_flight = delay, [], [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is not torch.ops.c10d.broadcast_.default:
            return operator(*args, **(kwargs or {}))
        time.sleep(self.delay)
        self.in_flight.append(1 + sum(not work.is_completed() for work in self.works))
        result = operator(*args, **(kwargs or {}))
        self.works.append(dist.Work.unbox(result[1]))
        self.sizes.append(args[0][0].nbytes)
        return result


def in_flight(rank):
    tensors = [noise(rank, size) for size in [100] * 60 + [5000]]
    # A slow receiver lets the source run as far ahead as it will.
    with Watch(delay=0.02 * rank) as watch:
        broadcast_coalesced(tensors, buffer_size=4000)
    assert sum(watch.sizes) == 44_000 and max(watch.sizes) <= 4000 and len(watch.sizes) < 30
    assert all(work.is_completed() for work in watch.works)
    return max(watch.in_flight)


def test_two_broadcasts_are_in_flight_and_never_more(ranks):
    source, receiver = ranks.run(in_flight)
    assert source == 2 and receiver <= 2


def refusals(rank):
    def refused(kind, message, last, **arguments):
        """Rank 2 alone passes `last` and `arguments`."""
        tensors = [noise(rank, 3), *(last if rank == 2 else [torch.zeros(2, 3)])]
        with pytest.raises(kind, match=re.escape(message)):
            broadcast_coalesced(tensors, **(arguments if rank == 2 else {}))
        assert torch.equal(tensors[0], noise(rank, 3))

    good = torch.zeros(2, 3)
    refused(ValueError, "the number of tensors: 2 on rank 0, but 1 on rank 2", [])
    refused(ValueError, "the shape of tensor 1: [2, 3] on rank 0, but [3, 2] on rank 2", [good.t()])
    refused(
        ValueError, "the dtype of tensor 1: torch.float32 on rank 0, but torch.int32 on rank 2", [good.int()]
    )
    refused(ValueError, "the layout of tensor 1: torch.strided on rank 0", [good.to_sparse()])
    refused(ValueError, "buffer_size: 26214400 on rank 0, but 64 on rank 2", [good], buffer_size=64)
    refused(ValueError, "src: 0 on rank 0, but 1 on rank 2", [good], src=1)
    refused(ValueError, "on rank 2, src is 3", [good], src=3)
    refused(ValueError, "on rank 2, buffer_size is 0", [good], buffer_size=0)
    refused(ValueError, "on rank 2, tensor 1 is expanded", [torch.zeros(3).expand(2, 3)])
    refused(ValueError, "on rank 2, tensor 1 is a meta tensor", [good.to("meta")])
    refused(TypeError, "on rank 2, entry 1 is a NoneType", [None])
    with pytest.raises(TypeError, match="on rank 0, tensors must be an iterable of tensors, not one Tensor"):
        broadcast_coalesced(good)

    tensors = [noise(rank, 3)]
    broadcast_coalesced(tensors)
    assert torch.equal(tensors[0], noise(0, 3))


def test_every_rank_names_the_first_difference_and_the_group_lives_on(ranks):
    ranks.run(refusals, size=3)


def subgroup(rank):
    group = dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(ValueError, match="rank 0 is not a member"):
            broadcast_coalesced([], 1, group)
        return
    for src in (1, 2):
        tensors = [noise(rank, 4), noise(rank, 3).to_sparse()]
        broadcast_coalesced(tensors, src, group)
        torch.testing.assert_close(tensors, [noise(src, 4), noise(src, 3).to_sparse()], rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"src is 0, but .* \[1, 2\]"):
        broadcast_coalesced(tensors, group=group)


def test_src_is_a_global_rank(ranks):
    ranks.run(subgroup, size=3)


def versions(rank):
    tensors = [noise(rank, 3), noise(rank, 4), noise(rank, 1000), noise(rank, 50, 20).t()]
    before = [tensor._version for tensor in tensors]
    broadcast_coalesced(tensors, buffer_size=1000)
    return [tensor._version > version for tensor, version in zip(tensors, before, strict=True)]


def test_autograd_sees_a_write_on_the_receivers_only(ranks):
    assert ranks.run(versions) == [[False] * 4, [True] * 4]


def test_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        broadcast_coalesced([])


def mixed_devices(rank, buffer_size):
    def make(seed):
        tensors = random_bits(seed) + [noise(seed, 30, 20).t()] * 2
        return [tensor.cuda(rank) if index % 3 else tensor for index, tensor in enumerate(tensors)]

    tensors = make(rank)
    broadcast_coalesced(tensors, buffer_size=buffer_size)
    assert bits(tensors) == bits(make(0))


@needs_gpus
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("buffer_size", BUFFER_SIZES[1:])
def test_cpu_and_cuda_tensors_in_one_list(ranks, backend, buffer_size):
    ranks.run(mixed_devices, buffer_size, backend=backend)
