"""Ties the step counts in `opt.state`, and the other scalars there, to the engine's table of them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from scriptoptim._optim.options import number, same

# A parameter's index and a scalar's column.
Place = tuple[int, int]


def _storage_users(tensor: Tensor) -> int:
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


_SOLE_USER = _storage_users(torch.empty(1, device="cpu"))


def _can_be_moved(count: Tensor) -> bool:
    """Whether nothing would notice that this tensor has been given other memory."""
    if type(count) is not Tensor or not count.is_floating_point() or count.requires_grad:
        return False
    storage = count.untyped_storage()
    if count.is_inference() or not storage.resizable() or (count.is_cpu and storage.is_shared()):
        return False
    return _storage_users(count) == _SOLE_USER


class Counts:
    """A count is a view of its cell if it can be. Otherwise it is apart, and copied around each step."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.table = torch.empty(0, 1, dtype=torch.float64, device="cpu")
        # Each with the value that it had when it last agreed with its cell.
        self.apart: dict[Place, tuple[Tensor, float]] = {}

    def is_shared(self) -> bool:
        """With other processes. torch says so of every tensor on a GPU."""
        return self.table.is_cpu and self.table.is_shared()

    def of(self, index: int, entry: dict[str, Any]) -> list[tuple[Place, Tensor]]:
        found = enumerate(map(entry.get, self.names))
        return [((index, column), count) for column, count in found if isinstance(count, Tensor)]

    def cell(self, place: Place) -> Tensor:
        return self.table.as_strided((), (), self.table.storage_offset() + self._offset(place))

    def _offset(self, place: Place) -> int:
        return place[0] * len(self.names) + place[1]

    def _is_view(self, place: Place, count: Tensor) -> bool:
        address = self.table.data_ptr() + 8 * self._offset(place)
        return count.dtype is torch.float64 and count.data_ptr() == address

    def release(self, counts: Iterable[tuple[Place, Tensor]]) -> None:
        """Leaves these tensors their values, which a program may put back later."""
        for place, count in counts:
            if self.apart.pop(place, None) is None and self._is_view(place, count):
                count.data = count.clone()

    def move(self, table: Tensor, counts: Iterable[tuple[Place, Tensor]], rows: dict[int, int]) -> None:
        """Goes over to `table`, where the old table's rows are at `rows`."""
        # Other processes go on counting in a shared table, so its views stay, and are then apart.
        moving = () if table is self.table or self.is_shared() else counts
        views = [(place, count) for place, count in moving if self._is_view(place, count)]
        self.table, self.apart = table, {}
        for (index, column), count in views:
            count.data = self.cell((rows[index], column)).view(count.shape)

    def tie(self, counts: Iterable[tuple[Place, Tensor]]) -> None:
        """Takes the value of each tensor that is no view of its cell, and keeps the two equal from now on."""
        self.read()
        self.write()
        start, end = self.table.data_ptr(), self.table.data_ptr() + self.table.nbytes
        apart, taken = {}, set()
        for place, count in counts:
            if self._is_view(place, count):
                continue
            name, address = f"state '{self.names[place[1]]}' of parameter {place[0]}", count.data_ptr()
            if start <= address < end or address in taken:
                raise ValueError(f"{name} is a tensor that another entry holds too; give each a clone")
            value, cell = number(name, count), self.cell(place)
            if self.apart.get(place, (None,))[0] is not count:
                cell.fill_(value)
            if _can_be_moved(count):
                count.data = cell.view(count.shape)
            else:
                apart[place] = count, value
                taken.add(address)
        self.apart = apart

    def read(self) -> None:
        """Takes what a program has written to the counts that are apart."""
        for place, (count, known) in self.apart.items():
            if not same(known, value := count.item()):
                self.cell(place).fill_(value)
                self.apart[place] = count, value

    def write(self) -> None:
        """Gives the counts that are apart the engine's values, unless a program has just written them."""
        if self.apart:
            rows = self.table.tolist()
            with torch.inference_mode():  # The one mode in which any tensor can be written.
                for (index, column), (count, known) in self.apart.items():
                    if rows[index][column] != known and same(known, count.item()):
                        self.apart[index, column] = count, count.fill_(rows[index][column]).item()
