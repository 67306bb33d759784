"""Keeps `opt.param_groups` and `opt.state` in step with the engine, whichever side changes."""

import json
import sys
import threading
from collections.abc import Callable
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor

from scriptoptim._optim.entries import Entries
from scriptoptim._optim.options import Codec, Group, is_mutable, same
from scriptoptim._optim.overlap import tied_params
from scriptoptim._optim.watched import Entry, Flag, State
from scriptoptim.scripted import jit
from scriptoptim.scripted.batch import Traits
from scriptoptim.scripted.tensors import is_small


def _identical(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def _names(group: Group) -> list[str]:
    """Fit for one-line messages and for JSON."""
    given = group.get("param_names", [])
    if len(given) != len(group["params"]):
        return [""] * len(group["params"])
    return ["".join(letter if letter.isprintable() else " " for letter in str(name)) for name in given]


class _Seen:
    """A group as it was when the engine last agreed with it."""

    def __init__(self, group: Group, options: dict[str, float]) -> None:
        self.params = list(group["params"])
        self.options = options
        self.note(group)

    def note(self, group: Group) -> None:
        self.group, self.values = group, list(group.values())
        self.mutable = any(is_mutable(v) for k, v in group.items() if k not in ("params", "param_names"))


class Mirror:
    def __init__(
        self,
        engine: jit.ScriptModule,
        traits: Traits,
        rule: Any,
        codec: Codec,
        entries: Entries,
        option_keys: list[str],
        defaults: Group,
    ) -> None:
        self.module = engine
        # With DTensor parameters, `_serve_shards` replaces these three.
        self.engine: Any = engine
        self.step_from_grad: Callable[[], int] = engine._c._get_method("_step_from_grad")
        self.step_with: Callable[..., bool] = engine._c._get_method("_step")
        self.traits, self.rule, self.codec, self.entries = traits, rule, codec, entries
        self.option_keys, self.defaults = option_keys, defaults
        # Taken only once something has changed: one thread's half-shown state would look like an edit.
        self.lock = threading.RLock()
        self.flag = Flag()
        self.state = self.replace_state({})
        self.params: list[Tensor] = []
        self.seen: list[_Seen] = []
        self.shown: list[dict[str, Any]] = []
        # Plain dicts that a program has put into `state`, and may still write to unnoticed.
        self.unwatched: list[tuple[dict[str, Any], list[Any]]] = []
        # The portable kernel steps small state through views, which assigning `.data` would leave behind.
        self.packs = traits.elementwise and json.loads(engine.describe())["kernel"] == "portable"
        self.packable: list[Tensor] = []
        self.addresses: list[int] = []
        self.state_keys = {"master_param", *entries.keys}
        self.revision = self.tensors_revision = -1
        self.current_revision: Callable[[], int] = engine._c._get_method("_revision")

    # From Python to the engine.

    def push(self, groups: list[Group]) -> None:
        """Runs before every step, so it is quick when nothing has changed."""
        if len(groups) != len(self.seen):
            return self._push_groups(groups)
        for index, seen in enumerate(self.seen):
            group = groups[index]
            params, values = group["params"], group.values()
            if len(params) != len(seen.params) or not all(map(is_, params, seen.params)):
                return self._push_groups(groups)
            if seen.mutable or len(values) != len(seen.values) or not all(map(is_, values, seen.values)):
                with self.lock:
                    self._push_options(index, group)
        if self.flag.raised or (self.unwatched and self._unwatched_changed()):
            with self.lock:
                self._push_state()
        if self.packable:
            self._notice_moves()

    def _notice_moves(self) -> None:
        addresses = list(map(Tensor.data_ptr, self.packable))
        if addresses != self.addresses:
            self.engine._distrust_state()
            self.addresses = addresses

    def replace_state(self, state: dict[Any, Any]) -> State:
        self.state = State(dict, state)
        self.state.flag = self.flag
        self.flag.raised = True
        return self.state

    def _unwatched_changed(self) -> bool:
        return not all(_identical(entry.values(), values) for entry, values in self.unwatched)

    def encode(self, group: Group) -> dict[str, float]:
        return self.codec.encode(group, self.option_keys)

    def _push_options(self, index: int, group: Group) -> None:
        seen, options = self.seen[index], self.encode(group)
        changes = {name: value for name, value in options.items() if not same(seen.options.get(name), value)}
        if changes:
            self.revision += self.engine._set_options(index, changes)
            seen.options.update(changes)
        seen.note(group)

    def _push_groups(self, groups: list[Group]) -> None:
        params = list(chain.from_iterable(group["params"] for group in groups))
        if len(set(params)) != len(params):
            raise ValueError("a parameter is listed twice; list each once, as model.parameters() does")
        for index, param in enumerate(params):
            if not isinstance(param, Tensor):
                raise TypeError(f"parameter {index} is a {type(param).__name__}, but must be a tensor")
        for group in groups:  # One that a program has put into the list itself may lack options.
            group.update({key: value for key, value in self.defaults.items() if key not in group})
        # What the engine has changed belongs to the groups as they were, wherever they are now.
        self.pull([seen.group for seen in self.seen])
        self._serve_shards(params)
        options = [self.encode(group) for group in groups]
        for index, group in enumerate(groups):
            if index < len(self.seen):
                self._push_options(index, group)
            else:
                self.engine._add_group(options[index])
                self.seen.append(_Seen({"params": []}, options[index]))
        names = [name for group in groups for name in _names(group)]
        numbers = [index for index, group in enumerate(groups) for _ in group["params"]]
        self.engine._set_params(params, numbers, names, tied_params(params), len(groups))
        self.params, self.shown = params, [{} for _ in params]
        self.seen = [_Seen(group, seen.options) for group, seen in zip(groups, self.seen, strict=False)]
        self.flag.raised = True
        self._push_state()
        self.pull(groups)

    def _serve_shards(self, params: list[Tensor]) -> None:
        dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
        if any(isinstance(param, dtensor) for param in params):
            from scriptoptim._optim import sharded

            sharded.check(self.traits, params)
            if self.engine is self.module:
                self.engine = sharded.ShardedEngine(self.module, self.params)
                self.step_from_grad, self.step_with = self.engine._step_from_grad, self.engine._step

    def learn_state_keys(self, all_options: list[dict[str, float]]) -> None:
        """Entries that the rule does not use, such as a wrapper's, stay in Python."""
        for options in (*all_options, dict.fromkeys(all_options[0], 1.0)):
            for shape in ((1,), (1, 1)):
                try:
                    self.state_keys.update(self.rule.init(torch.ones(shape), options))
                except Exception:  # The rule may be for other shapes or options only.
                    continue

    def _push_state(self) -> None:
        indices, entries = [], []
        for index, param in enumerate(self.params):
            entry, shown = self.state.get(param, {}), self.shown[index]
            if entry.keys() != shown.keys() or any(entry[key] is not value for key, value in shown.items()):
                indices.append(index)
                entries.append(entry)
        if indices:
            self.learn_state_keys([seen.options for seen in self.seen])
            self._adopt(indices, entries)
        self._watch()

    def _adopt(self, indices: list[int], entries: list[dict[str, Any]]) -> None:
        changed, tensors, scalars = [], [], []
        for index, entry in zip(indices, entries, strict=True):
            own, shown = self.entries.tensors(entry, self.state_keys), self.shown[index]
            names = (*self.traits.scalar_names, *own, *self.entries.tensors(shown, self.state_keys))
            if not shown or any(entry.get(name) is not shown.get(name) for name in names):
                changed.append(index)
                tensors.append(own)
                scalars.append(self.entries.scalars(self.traits, entry))
        if changed:
            self.engine._adopt(changed, tensors, scalars)
        for index, entry in zip(indices, entries, strict=True):
            self.shown[index] = dict(entry)
        if changed:
            self._pull_state()

    def _watch(self) -> None:
        entries = (self.state.get(param) for param in self.params)
        self.unwatched = [
            (entry, list(entry.values()))
            for entry in entries
            if entry is not None and not (type(entry) is Entry and entry.flag is self.flag)
        ]
        self.flag.raised = False

    # From the engine to Python.

    def pull(self, groups: list[Group]) -> None:
        revision = self.current_revision()
        if revision == self.revision and not self.entries.copies_scalars:
            return
        with self.lock:
            all_options, tensors_revision = self.engine._get_options()
            for group, seen, options in zip(groups, self.seen, all_options, strict=False):
                self._pull_options(group, seen, options)
            if tensors_revision != self.tensors_revision or self.entries.copies_scalars:
                self._pull_state()
            self.revision, self.tensors_revision = revision, tensors_revision

    def show_state(self) -> None:
        """Assigning `.data` cuts a shown step count off from the engine's, and nothing notices."""
        with self.lock:
            self._pull_state()

    def _pull_options(self, group: Group, seen: _Seen, options: dict[str, float]) -> None:
        changes = {name: value for name, value in options.items() if not same(seen.options.get(name), value)}
        if changes:
            unedited = _identical(group.values(), seen.values)
            for name, value in changes.items():
                self.codec.decode_one(group, name, value)
            seen.options.update(changes)
            if unedited:
                seen.note(group)

    def _pull_state(self) -> None:
        """Leaves alone the entries that a program has edited since the last push."""
        edited = self.flag.raised or self._unwatched_changed()
        all_tensors, table = self.engine._get_tensors()
        if self.packs:
            self._notice_moves()
            tensors_of_state = chain.from_iterable(tensors.values() for tensors in all_tensors)
            self.packable = [
                tensor for tensor in tensors_of_state if type(tensor) is Tensor and is_small(tensor)
            ]
            self.addresses = list(map(Tensor.data_ptr, self.packable))
        started = (table[:, 0] > 0).tolist()
        for index, (param, tensors, row) in enumerate(
            zip(self.params, all_tensors, table.unbind(), strict=True)
        ):
            self.state_keys.update(tensors)
            shown = self.shown[index]
            news = self.entries.show(self.traits, tensors, row) if tensors or started[index] else {}
            if edited and not _identical(self.state.get(param, {}).values(), shown.values()):
                continue
            gone = [
                key
                for key in shown
                if key not in news and (key in self.state_keys or key in self.traits.scalar_names)
            ]
            if news or gone:
                entry = self.state[param]
                for key in gone:
                    del entry[key]
                entry.update(
                    {key: value for key, value in news.items() if not _same_view(entry.get(key), value)}
                )
                self.shown[index] = dict(entry)
        self._watch()
        self.flag.raised = edited


def _same_view(old: Any, new: Any) -> bool:
    """Whether an entry's scalar still shows the engine's, and so can stay the object that it is."""
    scalars = all(type(value) is Tensor and value.dim() == 0 and value.is_cpu for value in (old, new))
    return old is new or (scalars and new._base is not None and old.is_set_to(new))
