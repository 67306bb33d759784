"""Divides tensors into the buckets that collectives send.

Ranks must reach the same buckets, so only shapes, dtypes and kinds of device decide them, never strides.
Python runs this in inference mode, where most operators, even numel(), first copy a conjugate or negative
view. So until a tensor is cut to size, only its attributes are read.
"""

import torch
from torch import Tensor


class Bucket:
    """Tensors of one dtype and one kind of device that travel as one message."""

    def __init__(self, tensors: list[Tensor], counts: list[int]) -> None:
        self.tensors = tensors
        self.counts = counts

    def is_flat(self, device: torch.device) -> bool:
        """Whether the values already lie in order, in one run of the memory of `device`."""
        first = self.tensors[0]
        if len(self.tensors) > 1 or first.device != device or not first.is_contiguous():
            return False
        # is_conj() and is_neg() would look at the copy.
        probe = first.view(-1)[:1]
        return probe.resolve_conj().resolve_neg().is_set_to(probe)

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty([sum(self.counts)], dtype=self.tensors[0].dtype, device=device)

    def pack(self, device: torch.device) -> Tensor:
        on_cpu = self.tensors[0].is_cpu and device.type == "cpu"
        if len(self.tensors) > 1 and (on_cpu or all([tensor.device == device for tensor in self.tensors])):
            return torch.cat([tensor if tensor.dim() == 1 else tensor.reshape(-1) for tensor in self.tensors])
        flat = self.allocate(device)
        for tensor, place in zip(self.tensors, flat.split_with_sizes(self.counts)):
            place.view(tensor.size()).copy_(tensor)
        return flat

    def unpack(self, places: list[Tensor]) -> None:
        # Not _foreach_copy_, which refuses conjugate views.
        for tensor, place in zip(self.tensors, places):
            tensor.copy_(place if tensor.dim() == 1 else place.view(tensor.size()))


def count_from(tensor: Tensor, dim: int) -> int:
    """The product of the sizes of dimension `dim` and the later ones."""
    count = 1
    for size in tensor.size()[dim:]:
        count *= size
    return count


def cut(tensor: Tensor, limit: int) -> list[Tensor]:
    """Views of at most `limit` elements that cover `tensor`, in order."""
    pieces = [tensor]
    for dim in range(tensor.dim()):
        if count_from(pieces[0], 0) > limit:
            rows = max(1, limit // count_from(tensor, dim + 1))
            finer: list[Tensor] = []
            for piece in pieces:
                finer.extend(piece.split(rows, dim))
            pieces = finer
    return pieces


def plan(tensors: list[Tensor], kinds: list[int], counts: list[int], buffer_size: int) -> list[Bucket]:
    """Buckets for the tensors, given how many elements each has and a number for its dtype and device.

    It works on whole arrays, because interpreting a loop over small tensors costs more than sending them.
    """
    buckets: list[Bucket] = []
    kind_of, count_of = torch.tensor(kinds, dtype=torch.int64), torch.tensor(counts, dtype=torch.int64)
    left = torch.nonzero(count_of).view(-1)
    while len(left) > 0:
        first = int(left[0])
        alike = kind_of[left] == kinds[first]
        chosen, left = left[alike], left[~alike]
        width = tensors[first].element_size()
        # Packing may copy a tensor once on its way into the bucket, so half is left for that.
        largest = max(1, buffer_size // 2 // width)
        # Above this size, two copies cost more than a message of the tensor's own.
        capacity = min(largest, (256 << 10) // width)
        is_large = count_of[chosen] > capacity

        small = chosen[~is_large]
        ends = count_of[small].cumsum(0)
        start, packed = 0, 0
        while start < len(small):
            stop = int(torch.searchsorted(ends, packed + capacity, right=True))
            members: list[int] = small[start:stop].tolist()
            sizes: list[int] = count_of[small[start:stop]].tolist()
            buckets.append(Bucket([tensors[index] for index in members], sizes))
            start, packed = stop, int(ends[stop - 1])
            # The first bucket is small, so that sending starts soon. None outgrows the cache.
            capacity = min([2 * capacity, largest, (4 << 20) // width])

        large: list[int] = chosen[is_large].tolist()
        for index in large:
            for piece in cut(tensors[index], largest):
                buckets.append(Bucket([piece], [count_from(piece, 0)]))
    return buckets


def as_bytes(flat: Tensor) -> Tensor:
    """The memory of a flat tensor. Back ends know few dtypes, and all know bytes."""
    width = flat.element_size()
    # TorchScript cannot call view(dtype), but set_ takes the storage of any dtype.
    raw = torch.empty([0], dtype=torch.uint8, device=flat.device)
    raw.set_(flat)  # type: ignore[call-overload]
    return raw.as_strided([flat.numel() * width], [1], flat.storage_offset() * width)
