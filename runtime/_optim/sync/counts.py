"""Ties the step counts in `opt.state`, and the other scalars there, to the engine's table of them."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from scriptoptim._optim.values import number, same

# A parameter's index and a scalar's column.
Place = tuple[int, int]


def counts_of(names: list[str], entries: Iterable[tuple[int, Mapping[str, Any]]]) -> dict[Place, Tensor]:
    columns = list(enumerate(names))
    return {
        (index, column): count
        for index, entry in entries
        for column, name in columns
        if isinstance(count := entry.get(name), Tensor)
    }


def cell(table: Tensor, place: Place) -> Tensor:
    return table.as_strided((), (), table.storage_offset() + place[0] * table.size(1) + place[1])


def is_shared(table: Tensor) -> bool:
    """With other processes. torch says so of every tensor on a GPU."""
    return table.is_cpu and table.is_shared()


def lies_in(table: Tensor, count: Tensor) -> bool:
    return 0 <= count.data_ptr() - table.data_ptr() < table.nbytes


def strays(table: Tensor, counts: dict[Place, Tensor], rows: list[int]) -> dict[Place, Tensor]:
    """Those that are not views of their cells. `rows` has each parameter's row of the table, or -1."""
    start, width = table.data_ptr(), table.size(1)
    return {
        (index, column): count
        for (index, column), count in counts.items()
        if rows[index] < 0
        or count.data_ptr() != start + 8 * (rows[index] * width + column)
        or count.dtype is not torch.float64
    }


def can_move(count: Tensor, table: Tensor, keeps_table: bool) -> bool:
    """Whether it may be given other memory: its present one is all its own, or in the table."""
    if lies_in(table, count):  # Other processes go on counting in a shared table that the engine leaves.
        return keeps_table or not is_shared(table)
    if (
        type(count) is not Tensor
        or not count.is_floating_point()
        or count.requires_grad
        or count.is_inference()
    ):
        return False
    storage = count.untyped_storage()
    return storage.nbytes() == count.nbytes and storage.resizable() and not is_shared(count)


def make_views(table: Tensor, counts: dict[Place, Tensor]) -> None:
    for place, count in counts.items():
        count.data = cell(table, place).view(count.shape) if count.dim() else cell(table, place)


def check_distinct(names: list[str], counts: dict[Place, Tensor]) -> None:
    taken = set()
    for (index, column), count in counts.items():
        if (address := count.data_ptr()) in taken:
            raise ValueError(
                f"state '{names[column]}' of parameter {index} is a tensor that another entry holds "
                "too; give each a clone"
            )
        taken.add(address)


class Copied:
    """The counts that cannot be views of the table, such as integers. They are copied around each step."""

    def __init__(self, counts: dict[Place, Tensor]) -> None:
        self.counts = counts
        # The value that each had when it last agreed with its cell.
        self.known = {place: number("a count", count) for place, count in counts.items()}

    def read(self, table: Tensor) -> None:
        """Takes what user code has written."""
        for place, count in self.counts.items():
            if not same(self.known[place], value := float(count.item())):
                cell(table, place).fill_(value)
                self.known[place] = value

    def write(self, table: Tensor) -> None:
        """Gives them the engine's values, unless user code has just written them."""
        rows = table.tolist()
        with torch.inference_mode():  # The one mode in which any tensor can be written.
            for (index, column), count in self.counts.items():
                known = self.known[index, column]
                if rows[index][column] != known and same(known, float(count.item())):
                    self.known[index, column] = float(count.fill_(rows[index][column]).item())
