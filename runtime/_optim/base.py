"""The `torch.optim.Optimizer` that every rule shares."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import lr_scheduler
from torch.optim import optimizer as torch_optimizer

from scriptoptim._errors import plain_errors
from scriptoptim._optim import capture, checkpoint, compact, functional, settings, wrappers
from scriptoptim._optim.driver import Driver, Grads
from scriptoptim._optim.settings import Common, Settings
from scriptoptim._optim.spec import Spec
from scriptoptim._optim.state_dicts import load_with_hooks
from scriptoptim._optim.sync.aliases import has_shards
from scriptoptim._optim.sync.mirror import Mirror
from scriptoptim._optim.values import Group
from scriptoptim.scripted import jit
from scriptoptim.scripted.batch import needs_other_ranks

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Common", "Optimizer", "Params", "is_observed"]

Params = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]

_Torch = torch.optim.Optimizer
_is_compiling = torch.compiler.is_dynamo_compiling
# Where torch.compile has given up on a function, it runs that as it is, but still traces what it calls.
_traces_calls = torch._C._dynamo.eval_frame.get_eval_frame_callback
_profiler_enabled = torch.autograd._profiler_enabled
_PRE_HOOKS = torch_optimizer._global_optimizer_pre_hooks
_POST_HOOKS = torch_optimizer._global_optimizer_post_hooks
_SCHEDULERS = vars(lr_scheduler)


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


class Optimizer(_Torch):
    """The base of every scriptoptim optimizer. To make one of your own, use `scriptoptim.rule`."""

    # A subclass also derives from its namesake in torch.optim, for the wrappers that test for it. That
    # class's own methods must never run, so these call `_Torch`'s by name and not through `super()`.
    #
    # `self` may be a wrapper that derives from this class and forwards the attributes that it lacks, as
    # Lightning's does. So whatever changes is kept in `_mirror` and `_driver`.

    _spec: ClassVar[Spec]
    _mirror: Mirror
    _driver: Driver

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        functional.register(cls)

    def __init__(self, params: Params, arguments: Group, **common: "Unpack[Common]") -> None:
        if unknown := common.keys() - Common.__annotations__.keys():
            raise TypeError(f"{type(self).__name__} got an unexpected keyword argument '{min(unknown)}'")
        chosen = settings.checked(common)
        storage = {name: value for name, value in common.items() if name in settings.STORAGE}
        _Torch.__init__(self, params, self._spec.defaults(arguments | storage))
        self._start(chosen)
        self._make_eager_state(0)

    # The engine's own tensors must be ones that any later step can write.
    @torch.inference_mode(False)
    def _start(self, chosen: Settings) -> None:
        groups, state = self.param_groups, self.state
        for group in groups:
            self._check_group(group)
        with plain_errors():
            self._mirror = Mirror(
                self._spec.chosen_for([self.defaults, *groups]), self.defaults, groups, chosen
            )
        self._driver = Driver([self._mirror])
        self.state = state

    def _check_group(self, group: Group) -> None:
        """Raises what torch.optim raises for parameters that the rule cannot take."""

    def _make_eager_state(self, first_group: int) -> None:
        # An average must begin with the first step, and a shard's state may need the other ranks.
        traits = self._mirror.template.traits
        needs_ranks = needs_other_ranks(traits) and any(has_shards(g["params"]) for g in self.param_groups)
        if self._spec.eager_state and not traits.keeps_average and not needs_ranks:
            self._driver.sync()
            first = sum(len(group["params"]) for group in self.param_groups[:first_group])
            steppable = [
                index
                for index, param in enumerate(self._driver.params[first:], first)
                if (param.is_floating_point() or param.is_complex()) and not (is_lazy(param) or param.is_meta)
            ]
            with plain_errors(), torch.inference_mode(False):
                self._mirror.editor.make_state(steppable)
            self._driver.pull()

    # These two are in `vars(self)` too: for torch's constructor, and for the wrappers that copy that dict.

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        mirror = self._pulled()
        return mirror.states.state if mirror else vars(self)["state"]

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        if mirror := getattr(self, "_mirror", None):
            if state is not mirror.states.state:
                mirror.states.replace(state)
            state = mirror.states.state
        vars(self)["state"] = state

    @property
    def param_groups(self) -> list[Group]:
        self._note_reader()
        mirror = self._pulled()
        return mirror.groups.live if mirror else vars(self)["param_groups"]

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        if mirror := getattr(self, "_mirror", None):
            mirror.groups.live = groups
        vars(self)["param_groups"] = groups

    def _pulled(self) -> Mirror | None:
        mirror: Mirror | None = getattr(self, "_mirror", None)
        if mirror and mirror.hub.handed_out:
            mirror.pull()
        return mirror

    def _note_reader(self) -> None:
        """torch's schedulers do not announce themselves, but each reads the groups when it is built."""
        frame = None if _is_compiling() else sys._getframe(2)
        if frame and frame.f_globals is _SCHEDULERS and frame.f_code.co_name == "__init__":
            self._driver.note_scheduler(frame.f_locals["self"])

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler leaves unscaling to the step.

        Lightning refuses to clip for such an optimizer, and Accelerate cannot tell that it skipped a step.
        So only with `fused=True`, as in torch; where `capturable=True` promises not to wait for the GPU; and
        for float16 master weights, whose gradients GradScaler cannot unscale itself.
        """
        if self._driver.backward.is_on:  # So that the step sees the scaler, and can refuse it.
            return True
        if self._driver.unscales is not None:
            return self._driver.unscales
        for mirror in self._driver.mirrors:
            halves = (
                param.dtype == torch.float16 for group in mirror.groups.live for param in group["params"]
            )
            if mirror.groups.defaults.get("fused") or (mirror.settings()["master_weights"] and any(halves)):
                return True
        return capture.is_capturable(self._driver.mirrors)

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, supports: bool) -> None:
        self._driver.unscales = bool(supports)

    @property
    def kernel(self) -> str:
        """What runs the steps: "native" or "portable". For a combination, "native" if any part's is."""
        return "native" if any(mirror.native for mirror in self._driver.mirrors) else "portable"

    @property
    def grad_norm(self) -> Tensor | None:
        """The norm of the last step's gradients, before clipping. None if that step took no norm."""
        with self._driver.mirrors[0].hub.lock:
            norm: Tensor | None = self._driver.engine.grad_norm()
        return norm

    @property
    def module(self) -> jit.ScriptModule:
        """The engine, which shares parameters and state with this optimizer."""
        return self._driver.hand_out()

    def state_value(self, param: Tensor, name: str) -> Any:
        """A copy of one entry of a parameter's state, as values, whatever `state_dtype` stores it as."""
        with self._driver.mirrors[0].hub.lock:
            self._driver.sync()
            for mirror in self._driver.mirrors:
                for group in mirror.groups.live:
                    if any(own is param for own in group["params"]):
                        return compact.value_of(name, param, group, mirror.states)
        raise ValueError("state_value got a tensor that is none of this optimizer's parameters")

    def _heading(self) -> list[str]:
        """What `repr` shows before the groups."""
        chosen = {"kernel": self.kernel, **self._driver.mirrors[0].settings()}
        return [f"{name}: {value}" for name, value in chosen.items() if value]

    def __repr__(self) -> str:
        if not hasattr(self, "_driver"):  # A debugger's, within the constructor.
            return object.__repr__(self)
        name, groups = _Torch.__repr__(self).split("\n", 1)
        return "\n".join([name, *self._heading(), groups])

    def eval_params(self) -> list[Tensor]:
        """The weights to evaluate and to deploy: the parameters, or copies of the average that is kept."""
        with self._driver.mirrors[0].hub.lock:
            self._driver.sync()
            listings = [mirror.states.view.listing for mirror in self._driver.mirrors]
            weights = iter(self._driver.engine.eval_params())
        return [each.aliases.shown(next(weights), param) for each in listings for param in each.params]

    def use_average(self, on: bool) -> None:
        """Puts `eval_params()` into the parameters, or puts back the weights that training goes on from."""
        with self._driver.mirrors[0].hub.lock:
            self._driver.sync()
            self._driver.engine.use_average(on)
            if has_shards(self._driver.params):
                wrappers.reshard()
            self._driver.pull()

    def accumulating(self) -> AbstractContextManager[None]:
        """Within it, backward only adds up gradients, even with `in_backward`."""
        return self._driver.backward.accumulating()

    def follow(self, ddp: DistributedDataParallel) -> None:
        """Makes `in_backward` step on this model's reduced gradients."""
        self._driver.backward.replicas.follow(ddp)

    def step(self, closure: Callable[[], Any] | None = None, *, grads: Grads | None = None) -> Any:
        """Takes one step, from `.grad` or from `grads`: one entry per parameter, groups in order."""
        if _is_compiling() or _traces_calls():
            return _untraced(Optimizer.step, self, closure, grads=grads)
        # torch has wrapped a subclass's own step already.
        if is_observed(self) and type(self).step is Optimizer.step:
            args = () if closure is None else (closure,)
            kwargs: dict[str, Any] = {} if grads is None else {"grads": grads}
            return _Torch.profile_hook_step(type(self)._step)(self, *args, **kwargs)
        return self._step(closure, grads)

    # Keeps torch from wrapping it: the wrapper costs as much as a small model's whole step.
    step.hooked = True  # type: ignore[attr-defined]

    def _step(self, closure: Callable[[], Any] | None = None, grads: Grads | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        driver, found_inf = self._driver, getattr(self, "found_inf", None)
        if driver.backward.is_on:
            with driver.mirrors[0].hub.lock, driver.backward.ending(found_inf is not None):
                driver.step(grads, None, None)
        else:
            driver.step(grads, getattr(self, "grad_scale", None), found_inf)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if _is_compiling() or _traces_calls():
            return _untraced(Optimizer.zero_grad, self, set_to_none)  # type: ignore[no-any-return]
        if not set_to_none or _profiler_enabled():
            return _bare(_Torch.zero_grad)(self, set_to_none)  # type: ignore[no-any-return]
        for mirror in self._driver.mirrors:
            for group in mirror.groups.live:
                for param in group["params"]:
                    param.grad = None

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._spec.resolve_aliases(param_group)
        mirror = getattr(self, "_mirror", None)
        if mirror is None:
            return _bare(_Torch.add_param_group)(self, param_group)  # type: ignore[no-any-return]
        with mirror.hub.lock, plain_errors():
            groups, scheduled = self.param_groups, mirror.groups.schedule is not None
            if scheduled:
                mirror.push(with_state=False)
            _bare(_Torch.add_param_group)(self, param_group)
            try:
                self._check_group(param_group)
                mirror.check_group(len(groups) - 1)
                if scheduled:  # It sets the group's rate at once.
                    mirror.groups.add_new()
            except Exception:
                groups.pop()
                raise
            if mirror.hub.handed_out:
                mirror.push()
            if scheduled:
                mirror.pull()
            self._make_eager_state(len(groups) - 1)
            self._driver.arm()

    def state_dict(self, *, expand: bool = False) -> dict[str, Any]:
        """With `expand`, in the form that torch.optim loads, whatever `state_dtype` is."""
        mirror = self._mirror
        self._driver.backward.check_has_ended()
        with self.register_state_dict_post_hook(
            lambda _, saved: checkpoint.finish(mirror, saved, expand), prepend=True
        ):
            self._driver.sync()
            state_dict: dict[str, Any] = _bare(_Torch.state_dict)(self)
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a copy of a state dict of this class or of its namesake in torch.optim."""
        load_with_hooks(self, self._take_state_dict, state_dict)

    def _take_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self._mirror.hub.lock, plain_errors(), torch.inference_mode(False):
            checkpoint.load(self._mirror, state_dict)
        # torch's load ends so, and subclasses bring old checkpoints up to date there.
        if type(self).__setstate__ is not Optimizer.__setstate__:
            self.__setstate__({"state": self.state, "param_groups": self.param_groups})

    def __getstate__(self) -> dict[str, Any]:
        own = checkpoint.for_pickle(self._mirror)
        return {**_Torch.__getstate__(self), "scriptoptim": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        own = state.pop("scriptoptim", None)
        _Torch.__setstate__(self, state)
        if own is None:  # Wrappers call it to put `state` and `param_groups` in place.
            for name in sorted(state.keys() & {"state", "param_groups"}):
                setattr(self, name, state[name])
            return
        vars(self).pop("_mirror", None)
        for group in (self.defaults, *self.param_groups):
            group.update(self._spec.gained | group)
        all_values = [dict(group) for group in self.param_groups]
        self._start(settings.checked(own))
        # Starting a schedule has set the rates to their first values.
        for group, values in zip(self.param_groups, all_values, strict=True):
            group.update(values)
        with plain_errors(), torch.inference_mode(False):
            checkpoint.unpickle(self._mirror, own)


for _name in settings.NAMES:
    setattr(Optimizer, _name, settings.Setting(_name))
