"""What the runner's ranks say to each other. Its build saves this module and links it in."""

import torch
from torch import Tensor, nn

from scriptoptim.scripted.jit import export
from scriptoptim.scripted.parallel.buckets import plan
from scriptoptim.scripted.parallel.collectives import Group, exchange, start_sum
from scriptoptim.scripted.tensors import widened


class DataParallel(nn.Module):
    """The group serves CPU tensors only."""

    def __init__(self) -> None:
        super().__init__()
        self.buffer_size = 25 << 20

    @export
    def sum(self, values: Tensor, group: Group) -> None:
        start_sum(values, group).wait()

    @export
    def broadcast(self, values: Tensor, is_root: bool, group: Group) -> None:
        carriers: dict[str, torch.device] = {}
        exchange(plan([values], [0], [values.numel()], self.buffer_size), group, 0, is_root, carriers)

    @export
    def census(self, grads: list[Tensor | None]) -> Tensor:
        """Three numbers a gradient, to be summed over the ranks: is dense, is sparse, sparse dimensions."""
        numbers: list[int] = []
        for grad in grads:
            if grad is None:
                numbers.extend([0, 0, 0])
            else:
                numbers.extend([0, 1, grad.sparse_dim()] if grad.is_sparse else [1, 0, 0])
        return torch.tensor(numbers, dtype=torch.float64)

    @export
    def combine(
        self, params: list[Tensor], grads: list[Tensor | None], weight: float, census: Tensor, group: Group
    ) -> list[Tensor | None]:
        """The sum of every rank's `weight * grads`. An entry is None only if it is None on all ranks."""
        numbers: list[int] = census.long().tolist()
        sums: dict[int, Tensor] = {}
        dense: list[Tensor] = []
        carriers: dict[str, torch.device] = {}
        for index, param in enumerate(params):
            grad = grads[index]
            dense_ranks, sparse_ranks, sparse_dims = numbers[3 * index : 3 * index + 3]
            if dense_ranks > 0:
                # A new tensor: autograd may give an expanded gradient, or one tensor for two parameters.
                sums[index] = widened(torch.zeros_like(param) if grad is None else grad.to_dense()) * weight
                dense.append(sums[index])
                carriers[param.device.type] = torch.device("cpu")
            elif sparse_ranks > 0:
                if grad is None:
                    grad = _no_entries(param, sparse_dims // sparse_ranks)
                sums[index] = widened(grad).cpu().coalesce() * weight
                self.sum(sums[index], group)
        kinds: list[int] = [tensor.dtype for tensor in dense]  # type: ignore[misc]
        counts = [tensor.numel() for tensor in dense]
        exchange(plan(dense, kinds, counts, self.buffer_size), group, None, True, carriers)

        combined: list[Tensor | None] = []
        for index, param in enumerate(params):
            combined.append(sums[index].to(param.device, param.dtype) if index in sums else None)
        return combined


def _no_entries(param: Tensor, sparse_dims: int) -> Tensor:
    indices = torch.empty([sparse_dims, 0], dtype=torch.int64)
    values = torch.empty([0] + list(param.size()[sparse_dims:]), dtype=param.dtype)
    empty: Tensor = torch.ops.aten._sparse_coo_tensor_unsafe(
        indices, values, param.size(), dtype=param.dtype, layout=torch.sparse_coo
    )
    return empty
