"""The `torch.optim.Optimizer` that every rule shares."""

import json
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor
from torch.optim import optimizer as torch_optimizer

from scriptoptim._engine import make_engine, traits_of
from scriptoptim._errors import plain, plain_errors
from scriptoptim._native import kernels
from scriptoptim._optim import checkpoint
from scriptoptim._optim.entries import Entries
from scriptoptim._optim.mirror import Mirror
from scriptoptim._optim.options import Codec, Group, number
from scriptoptim.schedules import Schedule
from scriptoptim.scripted import jit
from scriptoptim.scripted.store import Recipe

Params = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]

_Torch = torch.optim.Optimizer
_is_compiling = torch.compiler.is_dynamo_compiling
_GRAD = operator.attrgetter("grad")
_GLOBAL_HOOKS = (torch_optimizer._global_optimizer_pre_hooks, torch_optimizer._global_optimizer_post_hooks)


def _bare(method: Callable[..., Any]) -> Callable[..., Any]:
    """torch's method without the wrapper that imports torch._dynamo, which takes over a second."""
    return getattr(method, "__wrapped__", method)


def is_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or the profiler needs torch's wrapper around a step."""
    hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or any(_GLOBAL_HOOKS)
    return bool(hooks) or torch.autograd._profiler_enabled()


@torch._disable_dynamo
def _untraced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch.compile would trace the bookkeeping around a step, with warnings and no gain."""
    return function(*args, **kwargs)


class Common(TypedDict, total=False):
    """The keyword-only arguments of every optimizer."""

    kernel: str
    schedule: Schedule | None
    max_grad_norm: float | None
    skip_nonfinite: bool
    master_weights: bool


class Optimizer(_Torch):
    """The base of every scriptoptim optimizer. To make one of your own, use `scriptoptim.rule`."""

    _rule: ClassVar[type]
    _name: ClassVar[str]
    _fused: ClassVar[type | None] = None
    _search: ClassVar[type | None] = None
    _codec: ClassVar[Codec] = Codec()
    _entries: ClassVar[Entries] = Entries()
    # Options that make the optimizer what it is, whatever a checkpoint says.
    _fixed: ClassVar[Group] = {}
    _eager_state: ClassVar[bool] = False
    _built_in: ClassVar[bool] = True

    _mirror: Mirror
    # Whether the engine may be changed by calls that do not come through here.
    _shared = False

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
    ) -> None:
        kernels.requested(kernel)
        if schedule is not None and not isinstance(schedule, Schedule):
            raise TypeError(
                f"schedule is a {type(schedule).__name__}, but must be one of scriptoptim.schedules"
            )
        if max_grad_norm is not None and not (max_grad_norm := number("max_grad_norm", max_grad_norm)) >= 0:
            raise ValueError(f"max_grad_norm is {max_grad_norm}, but must be at least 0")
        self._codec.encode(defaults, defaults)
        self._settings = kernel, schedule, Recipe(max_grad_norm, bool(skip_nonfinite), bool(master_weights))
        super().__init__(params, defaults)
        self._start()
        self._make_eager_state(0)

    # The engine's own tensors must be ones that any later step can write.
    @torch.inference_mode(False)
    def _start(self) -> None:
        kernel, schedule, recipe = self._settings
        groups, state = self.param_groups, self.state
        for group in groups:
            self._check_group(group)
        traits = traits_of(self._rule, self._name)
        keys = [*self.defaults, *(schedule._group_keys if schedule else ())]
        scripted = schedule and schedule._build([self._codec.encode(group, keys) for group in groups])
        with torch.device("cpu"):  # The engine's own tensors, whatever the default device is.
            engine = make_engine(traits, recipe, self._rule, self._fused, self._search, scripted)
        params = [param for group in groups for param in group["params"]]
        self._native = kernels.attach(engine, params, kernel, announce=not self._built_in)
        self._mirror = Mirror(engine, traits, self._rule(), self._codec, self._entries, keys, self.defaults)
        self.state = state
        self._sync()

    def _reconfigure(self, schedule: Schedule | None, recipe: Recipe, groups: list[Group]) -> None:
        """Starts over on a new engine if the settings are new. The schedule starts from `groups`' options."""
        kernel, *settings = self._settings
        if settings != [schedule, recipe]:
            for group, options in zip(self.param_groups, groups, strict=True):
                group.update({key: options[key] for key in options.keys() - {"params", checkpoint.PROGRESS}})
            del self._mirror
            self._shared, self._settings = False, (kernel, schedule, recipe)
            self.state = defaultdict(dict)
            self._start()

    def _check_group(self, group: Group) -> None:
        """Raises what torch.optim raises for parameters that the rule cannot take."""

    @torch.inference_mode(False)
    def _make_eager_state(self, first: int) -> None:
        if self._eager_state:
            params = self._mirror.params
            steppable = [
                i
                for i in range(first, len(params))
                if params[i].is_floating_point() or params[i].is_complex()
            ]
            with plain_errors():
                self._mirror.engine._make_state(steppable)
            self._sync()

    def _sync(self) -> None:
        groups = self.__dict__["param_groups"]
        with plain_errors():
            self._mirror.push(groups)
            self._mirror.pull(groups)

    # Both live in __dict__ under their own names, where wrappers such as Lightning's look for them.

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        if self._shared:
            self._mirror.pull(self.__dict__["param_groups"])
        state: defaultdict[Tensor, Any] = self.__dict__["state"]
        return state

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        if "_mirror" in self.__dict__ and state is not self._mirror.state:
            state = self._mirror.replace_state(state)
        self.__dict__["state"] = state

    @property
    def param_groups(self) -> list[Group]:
        groups: list[Group] = self.__dict__["param_groups"]
        if self._shared:
            self._mirror.pull(groups)
        return groups

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        self.__dict__["param_groups"] = groups

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler leaves unscaling to the step.

        Lightning refuses to clip for such an optimizer, and Accelerate cannot tell that it skipped a step.
        So only with `fused=True`, as in torch, or for float16 master weights, whose gradients GradScaler
        cannot unscale itself.
        """
        halves = (param.dtype == torch.float16 for param in self._mirror.params)
        return bool(self.defaults.get("fused")) or (self._settings[2].master_weights and any(halves))

    @property
    def kernel(self) -> str:
        """What runs the steps: "native" or "portable"."""
        return "native" if self._native else "portable"

    @property
    def module(self) -> jit.ScriptModule:
        """The engine, which shares parameters and state with this optimizer."""
        self._sync()
        self._shared = True
        engine: jit.ScriptModule = self._mirror.module
        return engine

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
        groups = attributes["param_groups"]
        try:
            mirror.push(groups)
            if grads is None and self._native and "found_inf" not in attributes:
                if mirror.step_from_grad() == mirror.revision and not mirror.entries.copies_scalars:
                    return loss
            elif not attributes.get("found_inf"):
                self._step_given(list(map(_GRAD, mirror.params)) if grads is None else grads)
        except jit.Error as error:
            raise plain(error) from None
        mirror.pull(groups)
        return loss

    def _step_given(self, grads: Sequence[Tensor | None]) -> None:
        if isinstance(grads, Tensor | dict):
            raise TypeError(
                f"grads is a {type(grads).__name__}, but must be a list with one entry per parameter"
            )
        grads, scale = list(grads), self.__dict__.get("grad_scale")
        try:
            self._mirror.step_with(grads, None, 1.0 if scale is None else float(scale), True)
        except RuntimeError:
            for index, grad in enumerate(grads):
                if not isinstance(grad, Tensor | None):
                    raise TypeError(
                        f"gradient {index} is a {type(grad).__name__}, but must be a tensor or None"
                    ) from None
            raise

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none or torch.autograd._profiler_enabled():
            return _bare(_Torch.zero_grad)(self, set_to_none)  # type: ignore[no-any-return]
        for group in self.__dict__["param_groups"]:
            for param in group["params"]:
                param.grad = None

    def add_param_group(self, param_group: Group) -> None:
        _bare(_Torch.add_param_group)(self, param_group)
        if "_mirror" in self.__dict__:
            first = len(self._mirror.params)
            try:
                self._check_group(param_group)
                self._sync()
            except Exception:
                self.param_groups.pop()
                raise
            self._make_eager_state(first)

    def state_dict(self) -> dict[str, Any]:
        with self.register_state_dict_post_hook(lambda _, saved: self._finish_saved(saved), prepend=True):
            self._sync()
            self._mirror.show_state()
            state_dict: dict[str, Any] = _bare(_Torch.state_dict)(self)
        return state_dict

    def _finish_saved(self, state_dict: dict[str, Any]) -> None:
        state = state_dict["state"]
        state.update({key: dict(entry) for key, entry in state.items() if isinstance(entry, dict)})
        _, schedule, recipe = self._settings
        if schedule is not None or recipe.skip_nonfinite:
            state_dict["param_groups"][0][checkpoint.PROGRESS] = json.dumps(
                self._mirror.engine._get_progress()
            )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a copy of a state dict of this class or of its namesake in torch.optim."""
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            result = pre_hook(self, state_dict)
            state_dict = state_dict if result is None else result
        self._sync()
        with plain_errors(), torch.inference_mode(False):
            checkpoint.load(self._mirror, self.param_groups, state_dict, self._fixed)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        self._sync()
        self._mirror.show_state()
        kernel, schedule, recipe = self._settings
        engine = self._mirror.engine
        table = engine._get_tensors()[1]
        own = {"kernel": kernel, "schedule": schedule, **recipe._asdict()}
        return {
            **super().__getstate__(),
            "scriptoptim": {**own, "scalars": table, "progress": engine._get_progress()},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        own = state.pop("scriptoptim", None)
        super().__setstate__(state)
        if own is None:  # Wrappers call it to put `state` and `param_groups` in place.
            self.state = self.__dict__["state"]
            return
        self.__dict__.pop("_mirror", None)
        self._shared = False
        self._settings = own["kernel"], own["schedule"], Recipe(*(own[name] for name in Recipe._fields))
        groups = [dict(group) for group in self.param_groups]
        self._start()
        # Starting a schedule has set the rates to their first values.
        for group, values in zip(self.param_groups, groups, strict=True):
            group.update(values)
        self._sync()
        self._mirror.engine._resume(own["scalars"], own["progress"])
        self._sync()
