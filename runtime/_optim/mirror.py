"""Keeps `opt.param_groups` and `opt.state` in step with the engine, whichever side changes."""

import sys
import threading
from collections.abc import Callable
from operator import is_
from typing import Any

import torch
from torch import Tensor

from scriptoptim import _forks
from scriptoptim._optim import coded
from scriptoptim._optim.aliased import AliasedEngine
from scriptoptim._optim.entries import Entries
from scriptoptim._optim.groups import PROGRESS, Groups
from scriptoptim._optim.options import Codec, Group
from scriptoptim._optim.settings import Settings
from scriptoptim._optim.states import States, identical
from scriptoptim._optim.watched import Entry
from scriptoptim.scripted import jit
from scriptoptim.scripted.batch import Traits

_FUTURE = torch.__future__


def _names(group: Group) -> list[str]:
    """Fit for one-line messages and for JSON."""
    given = group.get("param_names", [])
    if len(given) != len(group["params"]):
        return [""] * len(group["params"])
    return [
        name if name.isprintable() else "".join(letter if letter.isprintable() else " " for letter in name)
        for name in map(str, given)
    ]


def has_shards(params: list[Tensor]) -> bool:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return dtensor is not None and any(issubclass(kind, dtensor) for kind in set(map(type, params)))


class Mirror:
    """Hold `lock` around a push and whatever relies on it.

    The engine gets new groups only at the next push: until then their parameters may be lazy or on the meta
    device, and adding a group costs the same however many there are.
    """

    def __init__(
        self,
        engine: jit.ScriptModule,
        traits: Traits,
        rule: Any,
        codec: Codec,
        entries: Entries,
        defaults: Group,
        settings: Settings,
    ) -> None:
        self.module, self.traits, self.rule = engine, traits, rule
        self.lock = threading.RLock()
        self.groups = Groups(engine, codec, defaults, settings)
        self.states = States(engine, traits, entries, self.lock)
        self.engine: Any = engine
        self.aliased = False
        self.step_from_grad: Callable[[], int] = engine._c._get_method("_step_from_grad")
        self.step_with: Callable[..., bool] = engine._c._get_method("_step")
        self.current_revision: Callable[[], int] = engine._c._get_method("_revision")
        self.revision = 0
        # Whether the engine may be changed by calls that do not come through here.
        self.shared = False
        # Attaches the native kernel, once parameters that were on the meta device have memory.
        self.attach_later: Callable[[list[Tensor]], bool] | None = None
        _forks.guard(self)

    def _hold(self) -> None:
        self.lock.acquire()
        if self.shared:
            self.module._hold()

    def _release(self, in_child: bool) -> None:
        if self.shared:
            self.module._release(in_child)
        self.lock.release()

    def _stand_in(self, engine: AliasedEngine) -> None:
        self.engine = self.states.engine = engine
        self.aliased, self.step_from_grad, self.step_with = True, engine._step_from_grad, engine._step

    # From Python to the engine.

    def check_group(self, groups: list[Group], index: int) -> None:
        """Raises what the next push would raise for a new group."""
        self.groups.encode(groups[index])
        if has_shards(params := groups[index]["params"]):
            from scriptoptim._optim import sharded

            sharded.check(self.traits, params, sum(len(group["params"]) for group in groups[:index]))

    def add_group(self, groups: list[Group], index: int) -> None:
        self.check_group(groups, index)
        if self.groups.settings.schedule is not None:  # It sets the group's rate at once.
            self.revision += self.groups.add(groups[index])

    def push(self, groups: list[Group], with_state: bool = True) -> None:
        """Runs before every step, so it calls nothing when nothing has changed."""
        all_seen, edited = self.groups.seen, []
        arranged = len(groups) == len(all_seen)
        for index, seen in enumerate(all_seen if arranged else ()):
            group = groups[index]
            params, values = group["params"], seen.values
            if len(params) != len(seen.params) or not all(map(is_, params, seen.params)):
                arranged = False
            elif seen.mutable or len(group) != len(values) or not all(map(is_, group.values(), values)):
                edited.append(index)
        if not arranged:
            self._arrange(groups)
        elif edited:
            self.revision += self.groups.push(groups, edited)
        if self.aliased or self.attach_later or _FUTURE._swap_module_params_on_conversion:
            self._follow_params()
        if not with_state:
            return
        states = self.states
        if states.watch.edited or (states.unwatched and states.has_edits()):
            self._push_state(groups)
        if (states.stale or states.moves.possible) and states.has_moves():
            with torch.inference_mode(False):
                states.follow_moves()
        if states.counts.apart:
            states.counts.read()

    def _follow_params(self) -> None:
        params = self.states.params
        if not self.aliased and _FUTURE._swap_module_params_on_conversion:
            self._stand_in(AliasedEngine(self.module, params))
        if self.aliased:
            with torch.inference_mode(False):
                self.engine.follow()
        if self.attach_later and not self.shared and not any(param.is_meta for param in params):
            attach, self.attach_later = self.attach_later, None
            self.states.native = attach(params)

    # The engine's own tensors must be ones that any later step can write.
    @torch.inference_mode(False)
    def _arrange(self, groups: list[Group]) -> None:
        params = [param for group in groups for param in group["params"]]
        for index, param in enumerate(params):
            if not isinstance(param, Tensor):
                raise TypeError(f"parameter {index} is a {type(param).__name__}, but must be a tensor")
        all_seen = self.groups.seen
        # What the engine has changed belongs to the groups as they were, wherever they are now.
        self.pull([seen.group for seen in all_seen])
        for index, group in enumerate(groups):
            if index > 0 or not (all_seen and identical(group["params"], all_seen[0].group["params"])):
                group.pop(PROGRESS, None)
        if has_shards(params):
            from scriptoptim._optim import sharded

            sharded.check(self.traits, params, 0)
            if not isinstance(self.engine, sharded.ShardedEngine):
                self._stand_in(sharded.ShardedEngine(self.module, self.states.params))
        for seen in all_seen:
            seen.params = [*seen.params, None]  # type: ignore[list-item]  # Matches no group until this ends.
        self.revision += self.groups.push(groups, list(range(min(len(groups), len(all_seen)))))
        for group in groups[len(all_seen) :]:
            self.revision += self.groups.add(group)
        numbers = [index for index, group in enumerate(groups) for _ in group["params"]]
        self.states.arrange(
            params, numbers, [name for group in groups for name in _names(group)], len(groups)
        )
        del all_seen[len(groups) :]
        for group, seen in zip(groups, all_seen, strict=True):
            seen.params = list(group["params"])

    def learn_state_keys(self, all_options: list[dict[str, float]]) -> None:
        """Entries that the rule does not use, such as a wrapper's, stay in Python."""
        kinds = {tuple(value == 0 for value in options.values()): options for options in all_options}
        for options in (*kinds.values(), dict.fromkeys(all_options[0], 1.0)):
            for shape in ((1,), (1, 1)):
                try:
                    names = self.rule.init(torch.ones(shape, device="cpu"), options)
                except Exception:  # The rule may be for other shapes or options only.
                    continue
                self.states.keys.update(key for name in names for key in coded.keys_for(name))

    @torch.inference_mode(False)
    def _push_state(self, groups: list[Group]) -> None:
        if edits := self.states.edits():
            self.learn_state_keys([seen.options for seen in self.groups.seen])
        self.states.adopt(edits)
        if edits:
            self.pull(groups)

    @torch.inference_mode(False)
    def restore(
        self, groups: list[Group], state: dict[Any, Any], table: Tensor, progress: Any, read: list[int]
    ) -> None:
        """Takes the state of a copied optimizer. A program has had the entries in `read`."""
        self.push(groups, with_state=False)
        self.engine._resume(table, progress)
        states, edits, opened = self.states, {}, set(read)
        states.counts.table = table
        dict.update(states.state, state)
        for index in states.places.values():
            if (entry := state.get(states.params[index])) is not None:
                edits[index] = dict(entry)
                states.new_entry(index, edits[index])
                if index in opened:
                    states.held[index].__class__ = Entry
        self.learn_state_keys([seen.options for seen in self.groups.seen])
        states.adopt(edits, with_scalars=False)
        # Plain pickle gives each count a table of its own.
        states.counts.tie(count for index, entry in edits.items() for count in states.counts.of(index, entry))
        self.pull(groups)

    # From the engine to Python.

    def pull(self, groups: list[Group]) -> None:
        states = self.states
        if self.current_revision() != self.revision:
            self.pull_changes(groups)
        elif states.copies_scalars or states.counts.apart:
            with self.lock:
                states.copy_scalars()

    def pull_changes(self, groups: list[Group]) -> None:
        with self.lock:
            states = self.states
            all_options, tensors_revision, revision, progress = self.module._get_options()
            self.groups.pull(groups, all_options, progress)
            whole = True
            if tensors_revision != states.revision:
                with torch.inference_mode(False):
                    whole = states.pull(tensors_revision)
            if states.copies_scalars or states.counts.apart:
                states.copy_scalars()
            self.revision = revision if whole else -(2**62)
