"""The `torch.optim.Optimizer` that every rule shares."""

import functools
import json
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import optimizer as torch_optimizer

from scriptoptim._engine import make_engine, traits_of
from scriptoptim._errors import plain, plain_errors
from scriptoptim._native import kernels
from scriptoptim._optim import capture, checkpoint, compact, settings, variants
from scriptoptim._optim.entries import Entries
from scriptoptim._optim.groups import PROGRESS, option_keys
from scriptoptim._optim.hooks import load_with_hooks
from scriptoptim._optim.mirror import Mirror
from scriptoptim._optim.options import STORAGE, Codec, Group, storage_of
from scriptoptim._optim.settings import Common, Settings
from scriptoptim._optim.watched import Unread
from scriptoptim.schedules import Schedule
from scriptoptim.scripted import jit
from scriptoptim.scripted.state.store import Recipe

__all__ = ["Common", "Optimizer", "Params", "is_observed"]

Params = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]

_Torch = torch.optim.Optimizer
_is_compiling = torch.compiler.is_dynamo_compiling
_GRAD = operator.attrgetter("grad")
_profiler_enabled = torch.autograd._profiler_enabled
_PRE_HOOKS = torch_optimizer._global_optimizer_pre_hooks
_POST_HOOKS = torch_optimizer._global_optimizer_post_hooks


def _bare(method: Callable[..., Any]) -> Callable[..., Any]:
    """torch's method without the wrapper that imports torch._dynamo, which takes over a second."""
    return getattr(method, "__wrapped__", method)


def is_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or the profiler needs torch's wrapper around a step."""
    if (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _PRE_HOOKS
        or _POST_HOOKS
    ):
        return True
    return _profiler_enabled()


@torch._disable_dynamo
def _untraced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch.compile would trace the bookkeeping around a step, with warnings and no gain."""
    return function(*args, **kwargs)


def _listed(grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    if isinstance(grads, Tensor | dict):
        raise TypeError(f"grads is a {type(grads).__name__}, but must be a list with one entry per parameter")
    return list(grads)


def _check_types(grads: list[Any]) -> None:
    for index, grad in enumerate(grads):
        if grad is not None and not isinstance(grad, Tensor):
            raise TypeError(
                f"gradient {index} is a {type(grad).__name__}, but must be a tensor or None"
            ) from None


class Optimizer(_Torch):
    """The base of every scriptoptim optimizer. To make one of your own, use `scriptoptim.rule`."""

    # A face also derives from its namesake in torch.optim, for the wrappers that test for it. That class's
    # own methods must never run, so these call `_Torch`'s by name and not through `super()`.

    _rule: ClassVar[type]
    _name: ClassVar[str]
    _fused: ClassVar[type | None] = None
    _search: ClassVar[type | None] = None
    _codec: ClassVar[Codec] = Codec()
    _entries: ClassVar[Entries] = Entries()
    # Options that make the optimizer what it is, whatever a checkpoint says.
    _fixed: ClassVar[Group] = {}
    _variants: ClassVar[variants.Variants] = {}
    _eager_state: ClassVar[bool] = False
    _built_in: ClassVar[bool] = True

    _mirror: Mirror

    def __init__(
        self,
        params: Params,
        defaults: Group,
        *,
        kernel: str = "auto",
        schedule: Schedule | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        master_weights: bool = False,
        state_dtype: torch.dtype | Literal["8bit"] | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        chosen = settings.checked(kernel, schedule, max_grad_norm, skip_nonfinite, master_weights)
        if state_dtype is not None:
            defaults = {**defaults, "state_dtype": state_dtype}
        if stochastic_rounding:
            defaults = {**defaults, "stochastic_rounding": stochastic_rounding}
        self._codec.encode(defaults, defaults)
        _Torch.__init__(self, params, defaults)
        self._start(chosen)
        self._make_eager_state(0)

    # The engine's own tensors must be ones that any later step can write.
    @torch.inference_mode(False)
    def _start(self, chosen: Settings) -> None:
        kernel, schedule, recipe = chosen
        groups, state = self.param_groups, self.state
        self.__dict__.update(variants.choose(self._variants, type(self)._codec, self.defaults, groups))
        for group in groups:
            self._check_group(group)
        keys = option_keys(self.defaults, chosen)
        scripted = schedule and schedule._build([self._codec.encode(group, keys) for group in groups])
        engine = make_engine(self._name, recipe, self._rule, self._fused, self._search, scripted)
        traits = traits_of(self._rule, self._name)
        mirror = Mirror(engine, traits, self._rule(), self._codec, self._entries, self.defaults, chosen)
        with plain_errors():
            for index in range(len(groups)):
                mirror.add_group(groups, index)
        params = [param for group in groups for param in group["params"]]
        attach = functools.partial(kernels.attach, engine, kernel=kernel, announce=not self._built_in)
        mirror.states.native = attach(params)
        if not mirror.states.native and any(param.is_meta for param in params):
            mirror.attach_later = attach
        for name, value in recipe._asdict().items():
            self.__dict__.setdefault(name, value)
        self._mirror = mirror
        self.state = state

    @property
    def _settings(self) -> Settings:
        return self._mirror.groups.settings

    def __setattr__(self, name: str, value: Any) -> None:
        if name in settings.NAMES and "_mirror" in self.__dict__:
            with self._mirror.lock:
                chosen = settings.assigned(self._settings, name, value)
                for group in self.param_groups:
                    settings.check_group(group, chosen)
                self._mirror.module._set_recipe(chosen.recipe)
                self._mirror.groups.settings = chosen
        super().__setattr__(name, value)

    def _reconfigure(self, schedule: Schedule | None, recipe: Recipe, groups: list[Group]) -> None:
        """Starts over on a new engine if the settings are new. The schedule starts from `groups`' options."""
        chosen = Settings(self._settings.kernel, schedule, recipe)
        # The load that follows keeps these.
        for group, options in zip(self.param_groups, groups, strict=True):
            group.update({key: None for key in STORAGE if key in group} | storage_of(options))
        if chosen != self._settings:
            for group, options in zip(self.param_groups, groups, strict=True):
                group.update({key: options[key] for key in options.keys() - {"params"}})
            del self._mirror
            self.__dict__.update(recipe._asdict(), state=defaultdict(dict))
            self._start(chosen)

    def _check_group(self, group: Group) -> None:
        """Raises what torch.optim raises for parameters that the rule cannot take."""

    def _make_eager_state(self, first_group: int) -> None:
        if self._eager_state:
            self._sync()
            first = sum(len(group["params"]) for group in self.param_groups[:first_group])
            steppable = [
                index
                for index, param in enumerate(self._mirror.states.params[first:], first)
                if (param.is_floating_point() or param.is_complex()) and not (is_lazy(param) or param.is_meta)
            ]
            with plain_errors(), torch.inference_mode(False):
                self._mirror.engine._make_state(steppable)
            self._sync()

    def _sync(self) -> None:
        mirror, groups = self._mirror, self.__dict__["param_groups"]
        with mirror.lock, plain_errors():
            mirror.push(groups)
            mirror.pull(groups)

    def _pull_if_shared(self) -> None:
        mirror = self.__dict__.get("_mirror")
        if mirror is not None and mirror.shared:
            mirror.pull([seen.group for seen in mirror.groups.seen])

    # Both live in __dict__ under their own names, where wrappers such as Lightning's look for them.

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        self._pull_if_shared()
        state: defaultdict[Tensor, Any] = self.__dict__["state"]
        return state

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        if "_mirror" in self.__dict__ and state is not self._mirror.states.state:
            state = self._mirror.states.replace(state)
        self.__dict__["state"] = state

    @property
    def param_groups(self) -> list[Group]:
        self._pull_if_shared()
        groups: list[Group] = self.__dict__["param_groups"]
        return groups

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        self.__dict__["param_groups"] = groups

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler leaves unscaling to the step.

        Lightning refuses to clip for such an optimizer, and Accelerate cannot tell that it skipped a step.
        So only with `fused=True`, as in torch; where `capturable=True` promises not to wait for the GPU; and
        for float16 master weights, whose gradients GradScaler cannot unscale itself.
        """
        if "_step_supports_amp_scaling" in self.__dict__:
            return bool(self.__dict__["_step_supports_amp_scaling"])
        if capture.counts_on_gpu(self._mirror, self.param_groups):
            return True
        params = (param for group in self.param_groups for param in group["params"])
        halves = (param.dtype == torch.float16 for param in params)
        return bool(self.defaults.get("fused")) or (self._settings.recipe.master_weights and any(halves))

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, supports: bool) -> None:
        self.__dict__["_step_supports_amp_scaling"] = supports

    @property
    def kernel(self) -> str:
        """What runs the steps: "native" or "portable"."""
        return "native" if self._mirror.states.native else "portable"

    @property
    def grad_norm(self) -> Tensor | None:
        """The norm of the last step's gradients, before clipping. None if that step took no norm."""
        norm: Tensor | None = self._mirror.module.grad_norm()
        return norm

    @property
    def module(self) -> jit.ScriptModule:
        """The engine, which shares parameters and state with this optimizer."""
        mirror = self._mirror
        with mirror.lock:
            mirror.states.stale = True  # A saved engine must know what overlaps, whichever kernel loads it.
            self._sync()
            mirror.module._settle()
            mirror.shared = True
            if mirror.aliased:
                mirror.engine.hand_over()
        return mirror.module

    def step(
        self, closure: Callable[[], Any] | None = None, *, grads: Sequence[Tensor | None] | None = None
    ) -> Any:
        """Takes one step, from `.grad` or from `grads`: one entry per parameter, groups in order."""
        if _is_compiling():
            return _untraced(Optimizer.step, self, closure, grads=grads)
        # torch has wrapped a subclass's own step already.
        if is_observed(self) and type(self).step is Optimizer.step:
            args = () if closure is None else (closure,)
            kwargs: dict[str, Any] = {} if grads is None else {"grads": grads}
            return _Torch.profile_hook_step(type(self)._step)(self, *args, **kwargs)
        return self._step(closure, grads)

    # Keeps torch from wrapping it: the wrapper costs as much as a small model's whole step.
    step.hooked = True  # type: ignore[attr-defined]

    def _step(
        self, closure: Callable[[], Any] | None = None, grads: Sequence[Tensor | None] | None = None
    ) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        mirror, attributes = self._mirror, self.__dict__
        groups, states = attributes["param_groups"], mirror.states
        with mirror.lock:
            try:
                if capturing := capture.is_capturing():
                    capture.check_capture(mirror, groups)
                if groups and groups[0].get("capturable") and self._step_on_gpu(grads, capturing):
                    mirror.pull(groups)
                    return loss
                mirror.push(groups)
                if mirror.groups.zeroed and self._step_if_idle(grads):
                    pass
                elif grads is None and states.native and "found_inf" not in attributes:
                    if mirror.step_from_grad() != mirror.revision:
                        mirror.pull_changes(groups)
                        return loss
                    if not (states.copies_scalars or states.counts.apart):
                        return loss
                elif not attributes.get("found_inf"):
                    self._step_given(list(map(_GRAD, states.params)) if grads is None else grads)
            except jit.Error as error:
                raise plain(error) from None
            mirror.pull(groups)
        return loss

    def _step_on_gpu(self, grads: Sequence[Tensor | None] | None, capturing: bool) -> bool:
        mirror, attributes = self._mirror, self.__dict__
        groups = attributes["param_groups"]
        if not capture.counts_on_gpu(mirror, groups):
            return False
        if mirror.groups.settings.schedule is not None:
            mirror.push(groups)
            if mirror.groups.zeroed and self._step_if_idle(grads):
                return True
        given = None if grads is None else _listed(grads)
        _check_types(given or [])
        capture.step(
            mirror, groups, given, attributes.get("grad_scale"), attributes.get("found_inf"), capturing
        )
        return True

    def _step_if_idle(self, grads: Sequence[Tensor | None] | None) -> bool:
        """torch.distributed.checkpoint makes state by a step with zero rates and gradients, and then puts the
        rates back. The schedule must not count that step."""
        mirror = self._mirror
        mirror.groups.zeroed = False
        if grads is not None or any(seen.options["lr"] for seen in mirror.groups.seen):
            return False
        grads = list(map(_GRAD, mirror.states.params))
        if any(grad is not None and grad.any() for grad in grads):
            return False
        options, _, _, progress = mirror.module._get_options()
        self._step_given(grads)
        mirror.module._resume(None, progress)
        mirror.module._change_options(dict(enumerate(options)))
        return True

    def _step_given(self, grads: Sequence[Tensor | None]) -> None:
        grads, scale = _listed(grads), self.__dict__.get("grad_scale")
        try:
            self._mirror.step_with(grads, None, 1.0 if scale is None else float(scale), True)
        except RuntimeError:
            _check_types(grads)
            raise

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none or _profiler_enabled():
            return _bare(_Torch.zero_grad)(self, set_to_none)  # type: ignore[no-any-return]
        for group in self.__dict__["param_groups"]:
            for param in group["params"]:
                param.grad = None

    def add_param_group(self, param_group: Group) -> None:
        mirror = self.__dict__.get("_mirror")
        if mirror is None:
            return _bare(_Torch.add_param_group)(self, param_group)  # type: ignore[no-any-return]
        with mirror.lock, plain_errors():
            groups = self.param_groups
            if self._settings.schedule is not None:
                mirror.push(groups, with_state=False)
            _bare(_Torch.add_param_group)(self, param_group)
            try:
                self._check_group(param_group)
                mirror.add_group(groups, len(groups) - 1)
            except Exception:
                groups.pop()
                raise
            if mirror.shared:
                self._sync()
            self._make_eager_state(len(groups) - 1)

    def state_dict(self, *, expand: bool = False) -> dict[str, Any]:
        """With `expand`, in the form that torch.optim loads, whatever `state_dtype` is."""
        with self.register_state_dict_post_hook(
            lambda _, saved: self._finish_saved(saved, expand), prepend=True
        ):
            self._sync()
            state_dict: dict[str, Any] = _bare(_Torch.state_dict)(self)
        return state_dict

    def _finish_saved(self, state_dict: dict[str, Any], expand: bool) -> None:
        with self._mirror.lock:
            self._mirror.states.lend_all(state_dict["state"])
            if self._mirror.states.stale:
                self._sync()
            finish = compact.expand if expand else compact.add_counts
            finish(state_dict, self.param_groups, self._mirror.states)
            _, schedule, recipe = self._settings
            if schedule is not None or recipe.skip_nonfinite:
                state_dict["param_groups"][0][PROGRESS] = json.dumps(self._mirror.module._get_progress())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a copy of a state dict of this class or of its namesake in torch.optim."""
        load_with_hooks(self, self._take_state_dict, state_dict)

    def _take_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = self.param_groups
        with self._mirror.lock, plain_errors(), torch.inference_mode(False):
            self._mirror.push(groups, with_state=False)
            checkpoint.load(self._mirror, groups, state_dict, self._fixed)
        # torch's load ends so, and subclasses bring old checkpoints up to date there.
        if type(self).__setstate__ is not Optimizer.__setstate__:
            self.__setstate__({"state": self.state, "param_groups": groups})

    def __getstate__(self) -> dict[str, Any]:
        self._sync()
        kernel, schedule, recipe = self._settings
        states = self._mirror.states
        own = {
            "kernel": kernel,
            "schedule": schedule,
            **recipe._asdict(),
            "scalars": states.counts.table,
            "progress": self._mirror.module._get_progress(),
            "read": [index for index, entry in enumerate(states.held) if type(entry) is not Unread],
        }
        return {**_Torch.__getstate__(self), "scriptoptim": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        own = state.pop("scriptoptim", None)
        _Torch.__setstate__(self, state)
        if own is None:  # Wrappers call it to put `state` and `param_groups` in place.
            self.state = self.__dict__["state"]
            return
        self.__dict__.pop("_mirror", None)
        recipe = Recipe(*(own[name] for name in Recipe._fields))
        entries, groups = self.state, [dict(group) for group in self.param_groups]
        self.state = defaultdict(dict)
        self._start(Settings(own["kernel"], own["schedule"], recipe))
        # Starting a schedule has set the rates to their first values.
        for group, values in zip(self.param_groups, groups, strict=True):
            group.update(values)
        with plain_errors():
            self._mirror.restore(
                self.param_groups, entries, own["scalars"], own["progress"], own.get("read", [])
            )
