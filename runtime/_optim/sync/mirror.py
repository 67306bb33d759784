"""One part of an engine, with the `param_groups` and the `state` that show it."""

import threading
import weakref
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor

from scriptoptim import _forks
from scriptoptim._native import kernels
from scriptoptim._optim import settings
from scriptoptim._optim.engines import new_editor, template_of
from scriptoptim._optim.spec import Spec
from scriptoptim._optim.sync.aliases import ALIASES, DIRECT, has_shards
from scriptoptim._optim.sync.groups import Groups
from scriptoptim._optim.sync.state import States
from scriptoptim._optim.sync.view import Listing
from scriptoptim._optim.values import Group, Options
from scriptoptim.schedules import Schedule
from scriptoptim.scripted.ranges import check_range
from scriptoptim.scripted.step.early_step import check_possible
from scriptoptim.scripted.storage import draws_random_bits
from scriptoptim.scripted.tensors import is_half

_FUTURE = torch.__future__


class Hub:
    """What the parts of a combination share. Hold `lock` around a push and whatever relies on it."""

    def __init__(self, shared: Any) -> None:
        self.shared = shared
        self.lock = threading.RLock()
        self.mirrors: weakref.WeakSet[Mirror] = weakref.WeakSet()
        # Whether user code has an engine, and so may change it by calls that do not come through a mirror.
        self.handed_out = False
        # The driver that was built last: a combination's, for as long as that lives.
        self.leader: Callable[[], Any] = lambda: None
        _forks.guard(self)

    def hand_out(self) -> None:
        """Until now only Python's lock has kept threads apart."""
        if not self.handed_out and any(mirror.native for mirror in self.mirrors):
            kernels.attach_mutex(self.shared)
        self.handed_out = True

    def _hold(self) -> None:
        self.lock.acquire()
        if self.handed_out:
            self.shared._hold()

    def _release(self, in_child: bool) -> None:
        if self.handed_out:
            self.shared._release(in_child)
        self.lock.release()


def _names(group: Group) -> list[str]:
    """Fit for one-line messages and for JSON."""
    given = group.get("param_names", [])
    if len(given) != len(group["params"]):
        return [""] * len(group["params"])
    return [
        name if name.isprintable() else "".join(letter if letter.isprintable() else " " for letter in name)
        for name in map(str, given)
    ]


def _draws_random_bits(options: Options, params: list[Tensor] | None) -> bool:
    return draws_random_bits(options, True) and draws_random_bits(options, any(map(is_half, params or ())))


class Mirror:
    """The engine gets new parameters only at the next push: until then they may be lazy or on the meta
    device."""

    def __init__(self, spec: Spec, defaults: Group, groups: list[Group], chosen: settings.Settings) -> None:
        self.spec, self.template, self.kernel = spec, template_of(spec), chosen["kernel"]
        self.editor = new_editor(spec)
        self.hub = Hub(self.editor.engine.shared)
        self.hub.mirrors.add(self)
        self.groups = Groups(self.editor, spec, defaults, groups)
        self.states = States(self.editor, self.template.translator)
        self.settings = self.groups.settings
        self.current_revision = self.editor.revision
        self.revision, self.native = 0, False
        self.configure(chosen)
        if chosen["schedule"] is not None:
            self.start_schedule(chosen["schedule"])
        for index in range(len(groups)):
            self.check_group(index)
        self._attach([param for group in groups for param in group["params"]])

    def _attach(self, params: list[Tensor]) -> None:
        source, target = self.template.part, getattr(self.editor.engine.parts, "0")
        on_gpu = any(
            group.get("capturable") or _draws_random_bits(self.spec.codec.storage(group), group["params"])
            for group in self.groups.live
        )
        self.native = kernels.attach(
            source, target, params, self.kernel, on_gpu, announce=not self.spec.built_in
        )
        self.attaches_later = not self.native and any(param.is_meta for param in params)

    def configure(self, chosen: settings.Settings) -> None:
        """Takes all the settings but the schedule."""
        numbers = settings.encode(chosen)
        for name in numbers.keys() & self.spec.ranges.keys():
            check_range(self.spec.ranges[name], name, numbers[name])
        self.check_in_backward(chosen)
        self.editor.configure(numbers)

    def check_in_backward(self, chosen: settings.Settings) -> None:
        if chosen["in_backward"]:
            clips, skips = chosen["max_grad_norm"] is not None, chosen["skip_nonfinite"]
            check_possible(self.template.traits, self.spec.search is not None, clips, skips)
            if any(group.get("capturable") for group in self.groups.live):
                raise ValueError("in_backward counts steps on the CPU, and so cannot be capturable")

    def start_schedule(self, schedule: Schedule | None) -> None:
        with self.hub.lock:
            self.pull()
            self.groups.start_schedule(schedule)
            self.pull()

    def join(self, hub: Hub) -> None:
        """The counts of steps become the greatest of the parts'."""
        with self.hub.lock, hub.lock:
            own = self.editor.get_progress()
            self.editor.engine.setattr("shared", hub.shared)
            common = self.editor.get_progress()
            self.editor.resume(own | {key: max(own[key], common[key]) for key in ("steps", "skipped")})
            hub.mirrors.add(self)
            if self.hub.handed_out:
                hub.hand_out()
            self.hub = hub

    def check_group(self, index: int) -> None:
        """Raises what the next push would raise for a new group."""
        groups = self.groups.live
        self.groups.encode(groups[index])
        if has_shards(params := groups[index]["params"]):
            from scriptoptim._optim.shards import ways

            ways.check(self.spec, params, sum(len(group["params"]) for group in groups[:index]))

    # From Python to the engine.

    def push(self, with_state: bool = True, unread: Container[int] = ()) -> None:
        """Runs before every step, so it calls little when nothing has changed."""
        edited, states = self.groups.edited(), self.states
        view = states.view
        if edited:
            self.revision += self.groups.push(edited, unread)
        is_stale = with_state and (
            view.writes != states.state.watch.writes
            or ((view.followed or view.unwatched) and view.has_changed())
        )
        may_move = view.outlines or self.attaches_later or _FUTURE._swap_module_params_on_conversion
        if edited is None or is_stale or (may_move and self._params_moved()):
            self.rebuild(unread)
        elif view.copied:
            view.copied.read(view.table)

    def _needs_ties(self) -> bool:
        """Whether script must know which parameters share memory, even if its kernel finds that itself."""
        return self.spec.keeps_average or bool(self.settings()["in_backward"])

    def _params_moved(self) -> bool:
        view = self.states.view
        params, aliases = view.listing.params, view.listing.aliases
        if self.attaches_later and not self.hub.handed_out and not any(param.is_meta for param in params):
            return True
        return (
            _FUTURE._swap_module_params_on_conversion
            if aliases is DIRECT
            else aliases.outlines(params) != view.outlines
        )

    def _listing(self, may_alias: bool) -> Listing:
        groups = self.groups.live
        params = [param for group in groups for param in group["params"]]
        for index, param in enumerate(params):
            if not isinstance(param, Tensor):
                raise TypeError(f"parameter {index} is a {type(param).__name__}, but must be a tensor")
        aliases = ALIASES if may_alias and _FUTURE._swap_module_params_on_conversion else DIRECT
        if has_shards(params):
            from scriptoptim._optim.shards import layout, ways

            ways.check(self.spec, params, 0)
            aliases = self.states.view.listing.aliases
            if not isinstance(aliases, layout.Shards):
                aliases = layout.Shards(self.spec, self.editor)
        numbers = [index for index, group in enumerate(groups) for _ in group["params"]]
        return Listing(
            params, numbers, [name for group in groups for name in _names(group)], len(groups), aliases
        )

    # The engine's own tensors must be ones that any later step can write.
    @torch.inference_mode(False)
    def rebuild(self, unread: Container[int] = (), to_hand_out: bool = False) -> None:
        """Gives the engine the groups, the parameters and the state as they are now.

        An engine that is handed out may be saved with a model, so it gets the parameters themselves.
        """
        groups, listing = self.groups, self._listing(not to_hand_out)
        self.pull()
        if (
            self.attaches_later
            and not self.hub.handed_out
            and not any(param.is_meta for param in listing.params)
        ):
            self._attach(listing.params)
        if groups.edited() is None:
            for seen in groups.seen:
                seen.params = None
            groups.push_all(unread)
        if self.states.state:
            self.states.translator.learn_keys([seen.options for seen in groups.seen])
        self.states.rebuild(listing, self.native, to_hand_out or self.hub.handed_out, self._needs_ties())
        del groups.seen[len(groups.live) :]
        for group, seen in zip(groups.live, groups.seen, strict=True):
            seen.params = list(group["params"])

    # From the engine to Python.

    def _show_steps_if_needed(self) -> None:
        """SGD and its like show no count, but a checkpoint needs one for random bits or an average.

        And torch.distributed.checkpoint wants some state for every parameter of a combination.
        """
        states, all_seen = self.states, self.groups.seen
        if states.translator.hides_counts and not (states.translator.counts or self.spec.search):
            is_stateless = not states.state and all(seen.options.get("momentum") == 0 for seen in all_seen)
            is_random = any(_draws_random_bits(seen.options, seen.params) for seen in all_seen)
            if (
                is_random
                or self.spec.keeps_average
                or (is_stateless and all_seen and len(self.hub.mirrors) > 1)
            ):
                states.translator, states.revision = states.translator.showing_steps(), -1

    def pull(self, revision: int = -1) -> None:
        """`revision` spares asking the engine for it."""
        states = self.states
        if (self.current_revision() if revision < 0 else revision) != self.revision:
            with self.hub.lock:
                all_options, tensors_revision, revision, progress = self.editor.get_options()
                self.groups.pull(all_options, progress)
                whole = True
                if tensors_revision != states.revision:
                    self._show_steps_if_needed()
                    with torch.inference_mode(False):
                        whole = states.pull(
                            tensors_revision, self.native and not (self.hub.handed_out or self._needs_ties())
                        )
                self.revision = revision if whole else -(2**62)
        if states.view.copied or states.translator.copies_counts:
            with self.hub.lock:
                states.copy_counts()
