"""Keeps a trainer's `param_groups` in step with the options that the owners hold."""

import functools
import io
import pickle
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from scriptoptim._optim.options import Codec
from scriptoptim._optim.values import Group, changes, identical, is_mutable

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


def _pickled(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class Pickled:
    """A Python optimizer's options can be anything. As bytes they can be compared and kept."""

    def encode(self, group: Group) -> dict[str, Any]:
        return {key: _pickled(value) for key, value in group.items() if key not in LISTS}

    def decode(self, group: Group, name: str, value: Any) -> None:
        old, new = group.get(name), pickle.loads(value)
        if isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape:
            old.detach().copy_(new)
        else:
            group[name] = new


class Edits:
    """Only changes travel, so that an edit on one side does not undo another on the other side."""

    def __init__(self, codec: Codec | Pickled, keys: Iterable[str]) -> None:
        self._codec = codec
        self._keys = list(keys)
        self._known: Options = []
        # The groups' values when they last had no edits, unless one of them can change in place.
        self._unedited: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_unedited": []}

    def _encode(self, group: Group) -> dict[str, Any]:
        codec = self._codec
        if isinstance(codec, Pickled):
            return codec.encode(group)
        return codec.encode(group, self._keys) | codec.storage(group)

    def _edits(self, known: dict[str, Any], group: Group) -> dict[str, Any]:
        codec, encoded = self._codec, self._encode(group)
        return changes(known, encoded) if isinstance(codec, Pickled) else codec.edits(known, encoded, group)

    def take(self, groups: list[Group]) -> Options | None:
        """What the owners lack, or None. Until it is confirmed, they may hold either value."""
        values = [value for group in groups for value in group.values()]
        if identical(values, self._unedited):
            return None
        self._unedited = []
        all_news = [self._edits(known, group) for known, group in zip(self._known, groups, strict=True)]
        if not any(all_news):
            if not any(is_mutable(group[key]) for group in groups for key in group if key not in LISTS):
                self._unedited = values
            return None
        for known, news in zip(self._known, all_news, strict=True):
            for name in news:
                known.pop(name, None)
        return all_news

    def confirm(self, all_news: Options | None) -> None:
        for known, news in zip(self._known, all_news or (), strict=False):
            known.update(news)

    def show(self, groups: list[Group], replies: list[Options]) -> None:
        """Writes into `groups` what the owners have changed. A group's first owner speaks for it."""
        for group, known, *held in zip(groups, self._known, *replies, strict=False):
            news = changes(known, next(filter(None, held), {}))
            for name, value in news.items():
                self._codec.decode(group, name, value)
                if name in group and name not in self._keys:  # A schedule's, such as initial_lr.
                    self._keys.append(name)
            known.update(news)

    def restart(self, groups: list[Group], replies: list[Options]) -> None:
        """For when the owners have just been given `groups`, and have replied what they made of them."""
        self._known, self._unedited = [self._encode(group) for group in groups], []
        self.show(groups, replies)
