"""`combine`: several optimizers as one."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from scriptoptim._optim import settings, state_dicts
from scriptoptim._optim.base import Optimizer
from scriptoptim._optim.driver import Driver, Grads
from scriptoptim._optim.joined import JoinedGroups, JoinedState
from scriptoptim._optim.parts import check_disjoint, check_part, enlist, follow_moved
from scriptoptim._optim.sync.interrupts import to_the_end
from scriptoptim._optim.values import Group
from scriptoptim.schedules import Schedule
from scriptoptim.scripted import jit


def combine(
    parts: Iterable[Optimizer],
    schedule: Schedule | None = None,
    max_grad_norm: float | None = None,
    skip_nonfinite: bool = False,
    **more: Any,
) -> "Combined":
    """One optimizer and one artifact that steps all of `parts`, or none of them.

    Groups and parameters come in the order of the parts. The other arguments act on all parts together, and
    the parts take them on: step the combination from now on, and not a part.
    """
    if isinstance(parts, torch.optim.Optimizer):
        raise TypeError("combine takes a list of optimizers, as in combine([first, second])")
    parts = list(parts)
    for place, part in enumerate(parts):
        if isinstance(part, Combined) and (
            part._driver.schedulers or part._optimizer_step_pre_hooks or part._optimizer_step_post_hooks
        ):
            raise ValueError(
                f"part {place} is a combination with a scheduler or a step hook, which only its own parts "
                "would outlast: give that to the new combination instead"
            )
    flat = [each for part in parts for each in (part.parts if isinstance(part, Combined) else [part])]
    if not flat:
        raise ValueError("combine got an empty list of optimizers")
    for place, part in enumerate(flat):
        check_part(place, part)
    check_disjoint(flat)
    if unknown := more.keys() - set(settings.ASSIGNABLE):
        raise TypeError(f"combine got an unexpected keyword argument '{min(unknown)}'")
    common = {"schedule": schedule, "max_grad_norm": max_grad_norm, "skip_nonfinite": skip_nonfinite, **more}
    enlist(flat, settings.checked(common))
    return Combined(flat)


def _common_defaults(parts: Sequence[Optimizer]) -> Group:
    """torch's schedulers take an option in `defaults` for one that every group has.

    Those that cycle momentum write "momentum" unless they find "betas". `JoinedGroups` passes that on to
    `beta1`.
    """
    defaults = {k: v for k, v in parts[0].defaults.items() if all(k in part.defaults for part in parts)}
    momenta = [part.defaults["momentum"] for part in parts if "momentum" in part.defaults]
    if momenta and all(part.defaults.keys() & {"momentum", "betas"} for part in parts):
        defaults.setdefault("momentum", momenta[0])
    return defaults


def _run_hooks(part: Optimizer, hooks: dict[int, Callable[..., Any]]) -> None:
    for hook in hooks.values():
        result = hook(part, (part,), {})
        if hooks is part._optimizer_step_pre_hooks and result not in (None, ((part,), {})):
            raise RuntimeError(
                "a part's hook cannot change the arguments of a step: register it on the combination"
            )


class Combined(Optimizer):
    """What `combine` returns: one engine over the `parts`' own, whose very groups and state it shows."""

    parts: tuple[Optimizer, ...]

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        self.__setstate__({"parts": parts})

    def __getstate__(self) -> dict[str, Any]:
        self._follow_parts()
        self._driver.sync()
        return {"parts": self.parts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "parts" not in state:  # Wrappers call it to put `state` and `param_groups` in place.
            for name in sorted(state):
                setattr(self, name, state[name])
            return
        parts = tuple(state["parts"])
        defaults = _common_defaults(parts)
        torch.optim.Optimizer.__setstate__(self, {"parts": parts, "defaults": defaults.copy()})
        self.defaults = defaults
        self._driver = Driver([part._mirror for part in parts], lambda: follow_moved(parts))
        self._state, self._groups = JoinedState(parts), JoinedGroups(parts, "momentum" in defaults)
        vars(self).update(state=self._state, param_groups=self._groups.live)
        self._follow_parts()

    def __getattr__(self, name: str) -> Any:
        # Frameworks call these two if an optimizer has them.
        if name in ("train", "eval") and any(hasattr(part, name) for part in self.parts):

            def on_each_part() -> None:
                with self._driver.hub.lock:
                    for part in self.parts:
                        getattr(part, name, lambda: None)()

            return on_each_part
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _heading(self) -> list[str]:
        places, lines = itertools.count(), super()._heading()
        for number, part in enumerate(self.parts):
            groups = ", ".join(str(next(places)) for _ in part.param_groups)
            lines.append(f"part {number}: {type(part).__name__}, {part.kernel} kernel, groups {groups}")
        return lines

    def _follow_parts(self) -> None:
        self._groups.follow()
        self._driver.join()

    @property
    def param_groups(self) -> list[Group]:
        self._note_reader()
        if not self._groups.is_edited():  # The edit may be half done.
            self._groups.follow()
        return self._groups.live

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        self._groups.live = vars(self)["param_groups"] = groups
        if len(groups) == len(self._groups.agreed):
            self._groups.follow()

    @property
    def state(self) -> Any:
        return self._state

    @state.setter
    def state(self, state: Any) -> None:
        entries = dict(state)
        self._follow_parts()
        for part in self.parts:
            part.state = defaultdict(dict)
        self._state.update(entries)

    @property
    def module(self) -> jit.ScriptModule:
        self._follow_parts()
        return self._driver.hand_out()

    def _step(self, closure: Callable[[], Any] | None = None, grads: Grads | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with self._driver.hub.lock:
            for part in self.parts:
                _run_hooks(part, part._optimizer_step_pre_hooks)
                vars(part)["_opt_called"] = True  # For a torch scheduler of the part's own.
            self._follow_parts()
            super()._step(None, grads)
            for part in self.parts:
                _run_hooks(part, part._optimizer_step_post_hooks)
        return loss

    def add_param_group(self, param_group: Group) -> None:
        name = "+".join(part._spec.name for part in self.parts)
        raise ValueError(
            f"a group of {name} needs one of its rules: call opt.parts[N].add_param_group(group)"
        )

    def state_dict(self, **options: Any) -> dict[str, Any]:
        self._driver.backward.check_has_ended()
        return state_dicts.save_with_hooks(self, lambda: self._joined_state_dict(options))

    def _joined_state_dict(self, options: dict[str, Any]) -> dict[str, Any]:
        with self._driver.hub.lock:
            self._follow_parts()
            self._driver.sync()
            shares, places = [part.state_dict(**options) for part in self.parts], itertools.count()
        all_indices = [[next(places) for _ in state_dicts.flat(share["param_groups"])] for share in shares]
        return state_dicts.join(
            [group for share in shares for group in share["param_groups"]], shares, all_indices
        )

    def _take_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Gives each part its groups. If one refuses, all keep what they had."""
        with self._driver.hub.lock, contextlib.ExitStack() as undo:
            self._follow_parts()
            state_dicts.check_fits(state_dict, self._groups.live)
            self._driver.sync()
            groups, all_progress = iter(state_dict["param_groups"]), []
            for part in self.parts:
                share = state_dicts.cut(
                    state_dict, [next(groups) for _ in part.param_groups], part is self.parts[0]
                )
                undo.callback(to_the_end, _restorer(part))
                part.load_state_dict(share)
                all_progress.append(part._mirror.editor.get_progress())
            counts = {key: max(progress[key] for progress in all_progress) for key in ("steps", "skipped")}
            self.parts[0]._mirror.editor.resume(all_progress[0] | counts)
            undo.pop_all()


def _restorer(part: Optimizer) -> Callable[[], None]:
    """What takes back the next load. That replaces tensors and writes none, so nothing is copied here."""
    state_dict, mirror = part.state_dict(), part._mirror
    table, progress = (
        mirror.states.view.table,
        mirror.editor.get_progress(),
    )  # A state dict may leave these out.

    formats = [{key: group[key] for key in settings.FORMATS if key in group} for group in part.param_groups]

    def restore() -> None:
        if mirror.states.view.table is not table:
            for group, own in zip(part.param_groups, formats, strict=True):  # A load may have taken others.
                for key in settings.FORMATS:
                    group.pop(key, None)
                group.update(own)
            part.load_state_dict(state_dict)
        mirror.editor.resume(progress, table)
        mirror.pull()

    return restore
