"""`combine`: several optimizers as one."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from scriptoptim import _forks
from scriptoptim._combination import make_combined
from scriptoptim._errors import plain_errors
from scriptoptim._optim import capture, checkpoint, settings
from scriptoptim._optim.base import Optimizer, _check_types, _listed
from scriptoptim._optim.hooks import save_with_hooks
from scriptoptim._optim.joined import JoinedState, join_state_dicts, split_state_dict
from scriptoptim._optim.options import Group
from scriptoptim._optim.parts import check_disjoint, check_part, enlist
from scriptoptim._optim.states import identical
from scriptoptim.schedules import Schedule
from scriptoptim.scripted import jit
from scriptoptim.scripted.step.capturable import refuse_capture


def combine(
    parts: Iterable[Optimizer],
    schedule: Schedule | None = None,
    max_grad_norm: float | None = None,
    skip_nonfinite: bool = False,
) -> "Combined":
    """One optimizer and one artifact that steps all of `parts`, or none of them.

    Groups and parameters come in the order of the parts. The other arguments act on all parts together, and
    the parts take them on: step the combination from now on, and not a part.
    """
    if isinstance(parts, torch.optim.Optimizer):
        raise TypeError("combine takes a list of optimizers, as in combine([first, second])")
    flat = [each for part in parts for each in (part.parts if isinstance(part, Combined) else [part])]
    if not flat:
        raise ValueError("combine got an empty list of optimizers")
    for place, part in enumerate(flat):
        check_part(place, part)
    check_disjoint(flat)
    enlist(flat, settings.checked("auto", schedule, max_grad_norm, skip_nonfinite, False))
    return Combined(flat)


class Combined(Optimizer):
    """What `combine` returns. Its groups and its state are the very ones of its `parts`."""

    parts: tuple[Optimizer, ...]

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        self.__setstate__({"parts": parts})

    def __getstate__(self) -> dict[str, Any]:
        self._follow_groups()
        return {"parts": self.parts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "parts" not in state:  # Wrappers call it to put `state` and `param_groups` in place.
            for name in sorted(state):
                setattr(self, name, state[name])
            return
        parts = tuple(state["parts"])
        # torch's schedulers take an option in `defaults` for one that every group has.
        defaults = {k: v for k, v in parts[0].defaults.items() if all(k in part.defaults for part in parts)}
        torch.optim.Optimizer.__setstate__(self, {"parts": parts, "defaults": dict(defaults)})
        self.__dict__.update(defaults=defaults, param_groups=[])
        # The groups, and the engines' lists of parameters, as they were last seen.
        self._groups: list[Group] = []
        self._params: list[list[Tensor]] = []
        self._engines: list[jit.ScriptModule] = []
        self._module: Any = None
        self._turn = _Turn()
        self._follow_groups()

    def __getattr__(self, name: str) -> Any:
        parts = self.__dict__.get("parts", ())
        if parts and name in settings.ASSIGNABLE:
            return getattr(parts[0], name)
        # Frameworks call these two if an optimizer has them.
        if name in ("train", "eval") and any(hasattr(part, name) for part in parts):

            def on_each_part() -> None:
                with self._turn.lock:
                    for part in parts:
                        getattr(part, name, lambda: None)()

            return on_each_part
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in settings.NAMES and "parts" in self.__dict__:
            with self._turn.lock:
                for part in self.parts:
                    setattr(part, name, value)
        else:
            object.__setattr__(self, name, value)

    @property
    def _name(self) -> str:  # type: ignore[override]
        return "+".join(part._name for part in self.parts)

    def _follow_groups(self) -> list[Group]:
        """Brings the list up to date with the parts' or, if a program has changed it, theirs with it."""
        groups: list[Group] = self.__dict__["param_groups"]
        theirs = [group for part in self.parts for group in part.param_groups]
        if not identical(groups, self._groups):
            if len(groups) != len(theirs):
                raise RuntimeError(
                    f"param_groups has {len(groups)} groups, but the parts have {len(theirs)}: "
                    "add or remove a group in the part that it belongs to, which is in `parts`"
                )
            given = iter(groups)
            for part in self.parts:
                part.param_groups[:] = [next(given) for _ in part.param_groups]
            self._groups = list(groups)
        elif not identical(groups, theirs):
            groups[:] = self._groups = theirs
        return groups

    @property
    def param_groups(self) -> list[Group]:
        if identical(self.__dict__["param_groups"], self._groups):  # Else an edit may be half done.
            self._follow_groups()
        groups: list[Group] = self.__dict__["param_groups"]
        return groups

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        self.__dict__["param_groups"] = groups

    @property
    def state(self) -> Any:
        return JoinedState(self.parts)

    @state.setter
    def state(self, state: Any) -> None:
        entries = dict(state)
        self._follow_groups()
        for part in self.parts:
            part.state = defaultdict(dict)
        self.state.update(entries)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        asked = any(part._step_supports_amp_scaling for part in self.parts)
        return bool(self.__dict__.get("_step_supports_amp_scaling", asked))

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, supports: bool) -> None:
        self.__dict__["_step_supports_amp_scaling"] = supports

    @property
    def kernel(self) -> str:
        """ "native" if any part's is. `describe()` counts the parameters that each kernel has stepped."""
        return "native" if any(part.kernel == "native" for part in self.parts) else "portable"

    @property
    def grad_norm(self) -> Tensor | None:
        """The norm of the last step's gradients over all parts, before clipping. None if it took no norm."""
        return self.parts[0].grad_norm

    @property
    def module(self) -> jit.ScriptModule:
        """The engine, which shares parameters and state with this optimizer."""
        with self._turn.lock:
            self._follow_groups()
            for part in self.parts:
                _ = part.module
            module: jit.ScriptModule = self._engine()
            self._turn.module = module
        return module

    def _engine(self) -> Any:
        """Over the parts as they are, since one may get other parameters or another engine."""
        mirrors = [part._mirror for part in self.parts]
        if not identical(params := [mirror.states.params for mirror in mirrors], self._params):
            check_disjoint(self.parts)
            self._params = params
        if not identical(engines := [mirror.module for mirror in mirrors], self._engines):
            self._module, self._engines = make_combined(engines), engines
        return self._module

    def _sync(self) -> None:
        with self._turn.lock:
            self._follow_groups()
            for part in self.parts:
                part._sync()

    def _step(
        self, closure: Callable[[], Any] | None = None, grads: Sequence[Tensor | None] | None = None
    ) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if capture.is_capturing():
            refuse_capture("a combination's parts meet on the host: capture each part's own step")
        with self._turn.lock, contextlib.ExitStack() as held, plain_errors():
            self._follow_groups()
            for part in self.parts:
                held.enter_context(part._mirror.lock)
                part._mirror.push(part.__dict__["param_groups"])
                part.__dict__["_opt_called"] = True  # For a torch scheduler of the part's own.
            if grads is None and self._is_idle():
                for part in self.parts:
                    part._step()
            elif not self.__dict__.get("found_inf"):
                self._step_parts(grads)
            for part in self.parts:
                part._mirror.groups.zeroed = False
                part._mirror.pull(part.__dict__["param_groups"])
        return loss

    def _is_idle(self) -> bool:
        """Whether this is the step that `_step_if_idle` keeps from a part's schedule."""
        return any(part._mirror.groups.zeroed for part in self.parts) and not any(
            group["lr"] or any(param.grad is not None and param.grad.any() for param in group["params"])
            for group in self.param_groups
        )

    def _step_parts(self, given: Sequence[Tensor | None] | None) -> None:
        engine, scale = self._engine(), self.__dict__.get("grad_scale")
        grads = [p.grad for params in self._params for p in params] if given is None else _listed(given)
        step = engine._step
        if any(hasattr(type(part._mirror.engine), "_sum_of_squares") for part in self.parts):
            from scriptoptim._optim.combined_shards import step_over_shards

            step = step_over_shards(engine, [part._mirror for part in self.parts])
        try:
            step(grads, None, 1.0 if scale is None else float(scale), True)
        except RuntimeError:
            _check_types(grads)
            raise

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._follow_groups()
        super().zero_grad(set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        raise ValueError(
            f"a group of {self._name} needs one of its rules: call opt.parts[N].add_param_group(group)"
        )

    def state_dict(self, **options: Any) -> dict[str, Any]:
        return save_with_hooks(self, lambda: self._joined_state_dict(options))

    def _joined_state_dict(self, options: dict[str, Any]) -> dict[str, Any]:
        with self._turn.lock:
            self._follow_groups()
            return join_state_dicts([part.state_dict(**options) for part in self.parts])

    def _take_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Gives each part its groups. If one refuses, all keep what they had."""
        checkpoint.check_keys(state_dict)
        with self._turn.lock, contextlib.ExitStack() as undo:
            checkpoint.match(self._follow_groups(), state_dict["param_groups"])
            self._sync()
            self._engine()._number_parameters()
            *earlier, last = zip(self.parts, split_state_dict(state_dict, self.parts), strict=True)
            for part, share in earlier:
                restore = _restorer(part)
                part.load_state_dict(share)
                undo.callback(restore)
            last[0].load_state_dict(last[1])
            undo.pop_all()


def _restorer(part: Optimizer) -> Callable[[], None]:
    """What takes back the next load. That replaces tensors and writes none, so nothing is copied here."""
    state_dict, engine = part.state_dict(), part._mirror.module
    counts = engine._get_tensors(2**62)[1], engine._get_progress()  # A state dict may leave these out.

    def restore() -> None:
        part.load_state_dict(state_dict)
        engine._resume(*counts)
        part._sync()

    return restore


class _Turn:
    """A combination's lock. A fork takes it, and that of an engine that was handed out, before the parts'."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.module: Any = None
        _forks.guard(self, outer=True)

    def _hold(self) -> None:
        self.lock.acquire()
        if self.module is not None:
            self.module._hold()

    def _release(self, in_child: bool) -> None:
        if self.module is not None:
            self.module._release(in_child)
        self.lock.release()
