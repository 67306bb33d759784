"""Keeps a trainer's `param_groups` in step with the options that the owners hold."""

import functools
import io
import pickle
from collections.abc import Iterable
from operator import is_
from typing import Any

import torch
from torch import Tensor

from scriptoptim._optim.options import STORAGE, Codec, Group, is_mutable

# One dict for each group, in a codec's encoding.
Options = list[dict[str, Any]]

LISTS = ("params", "param_names")


class _Pickler(pickle.Pickler):
    """Gives equal values equal bytes. A stock pickle shows object identities and a tensor's address."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return functools.partial(torch.tensor, dtype=value.dtype), (value.tolist(),)
        return NotImplemented


class Pickled(Codec):
    """A Python optimizer's options can be anything. As bytes they can be compared and kept."""

    def encode_one(self, key: str, value: Any) -> dict[str, Any]:
        if key in LISTS:
            return {}
        _Pickler(file := io.BytesIO()).dump(value)
        return {key: file.getvalue()}

    def decode_one(self, group: Group, name: str, value: Any) -> None:
        old, new = group.get(name), pickle.loads(value)
        if isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape:
            old.detach().copy_(new)
        else:
            group[name] = new


def _news(known: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    if known == options:
        return {}
    # NaN, which stands for None in some options, is not equal to itself.
    return {
        name: value
        for name, value in options.items()
        if name not in known or (known[name] != value and (value == value or known[name] == known[name]))
    }


class Edits:
    """Only changes travel, so that an edit on one side does not undo another on the other side."""

    def __init__(self, codec: Codec, keys: Iterable[str]) -> None:
        self._codec = codec
        self._keys = list(keys)
        self._known: Options = []
        # The groups' values when they last had no edits, unless one of them can change in place.
        self._unedited: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_unedited": []}

    def _encode(self, group: Group) -> dict[str, Any]:
        return self._codec.encode(
            group, group if isinstance(self._codec, Pickled) else [*self._keys, *STORAGE]
        )

    def _edits(self, known: dict[str, Any], group: Group) -> dict[str, Any]:
        scripted = not isinstance(self._codec, Pickled)
        deleted = {name: 0.0 for name in STORAGE if scripted and name in known and name not in group}
        return _news(known, self._encode(group) | deleted)

    def take(self, groups: list[Group]) -> Options | None:
        """What the owners lack, or None. Until it is confirmed, they may hold either value."""
        values = [value for group in groups for value in group.values()]
        if len(values) == len(self._unedited) and all(map(is_, values, self._unedited)):
            return None
        self._unedited = []
        edits = [self._edits(known, group) for known, group in zip(self._known, groups, strict=True)]
        if not any(edits):
            if not any(is_mutable(group[key]) for group in groups for key in group if key not in LISTS):
                self._unedited = values
            return None
        for known, changes in zip(self._known, edits, strict=True):
            for name in changes:
                known.pop(name, None)
        return edits

    def confirm(self, edits: Options | None) -> None:
        for known, changes in zip(self._known, edits or (), strict=False):
            known.update(changes)

    def show(self, groups: list[Group], replies: list[Options]) -> None:
        """Writes into `groups` what the owners have changed. A group's first owner speaks for it."""
        for group, known, *held in zip(groups, self._known, *replies, strict=False):
            changes = _news(known, next(filter(None, held), {}))
            for name, value in changes.items():
                self._codec.decode_one(group, name, value)
                if name in group and name not in self._keys:  # A schedule's, such as initial_lr.
                    self._keys.append(name)
            known.update(changes)

    def restart(self, groups: list[Group], replies: list[Options]) -> None:
        """For when the owners have just been given `groups`, and have replied what they made of them."""
        self._known, self._unedited = [self._encode(group) for group in groups], []
        self.show(groups, replies)
