"""`DistributedOptimizer`: the trainer's face of one optimizer on each owner of its parameters."""

import copy
import inspect
import logging
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
import torch.distributed.autograd as dist_autograd
from torch import Tensor
from torch.utils._pytree import tree_map_only

from scriptoptim._optim import BUILT_IN, Optimizer, settings, state_dicts
from scriptoptim._optim.base import is_observed
from scriptoptim._optim.settings import STORAGE
from scriptoptim._optim.state_dicts import load_with_hooks, save_with_hooks
from scriptoptim._optim.sync.groups import PROGRESS
from scriptoptim._optim.values import Group, number
from scriptoptim.distributed._rpc import placement
from scriptoptim.distributed._rpc.edits import Edits, Options, Pickled
from scriptoptim.distributed._rpc.links import Failure, Link, Plan, ask, build, checked, step_all

_log = logging.getLogger("scriptoptim")


def _plan(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any], consistency: str) -> Plan:
    if consistency not in ("serialized", "hogwild"):
        raise ValueError(f"consistency is {consistency!r}, but must be 'serialized' or 'hogwild'")
    if not callable(cls):
        raise TypeError(f"optimizer_class must be a class, such as so.Adam, but got a {type(cls).__name__}")
    name = getattr(cls, "__name__", repr(cls))
    if torch.optim.LBFGS in getattr(cls, "__mro__", ()):
        raise ValueError(f"{name} needs a closure that evaluates the loss again, so it cannot step remotely")
    if cls is getattr(torch.optim, name, None):
        cls = BUILT_IN.get(name, cls)
    if getattr(cls, "step", None) is Optimizer.step:
        return Plan(cls, args, kwargs, consistency == "serialized", None)

    # An argument that the class declares itself keeps the meaning that the class gives it.
    ours = kwargs.keys() - inspect.signature(cls).parameters.keys()
    if "schedule" in ours and kwargs.pop("schedule") is not None:
        raise TypeError(f"{name} runs in Python and so takes no schedule; use torch.optim.lr_scheduler")
    chosen = settings.checked({key: kwargs.pop(key) for key in settings.ASSIGNABLE if key in ours})
    _log.warning(
        "scriptoptim: %s has no scripted rule, so its steps run in Python, under a lock and the owner's GIL",
        name,
    )
    return Plan(cls, args, kwargs, True, chosen)


def _check_owners(plan: Plan, links: list[Link]) -> None:
    spec = getattr(plan.optimizer_class, "_spec", None)
    if len(links) > 1 and spec and getattr(spec.rule, "_sums_over_all", False):
        raise ValueError(
            f"{plan.optimizer_class.__name__} takes sums over all its parameters, so one worker must own "
            f"them all, but they are on {' and '.join(link.worker for link in links)}"
        )


class DistributedOptimizer(torch.optim.Optimizer):
    """Steps parameters where they live, with the gradients of a distributed autograd context.

    Args:
        optimizer_class: a class of scriptoptim or `torch.optim`, or one made by `scriptoptim.rule`. Any
            other optimizer runs in Python.
        params_rref: RRefs to the parameters, or a list of groups of them.
        consistency: "serialized" makes the steps of all optimizers on an owner take turns. "hogwild"
            lets this one's steps race with the others'.
        args, kwargs: for `optimizer_class`.
    """

    def __init__(
        self,
        optimizer_class: Callable[..., torch.optim.Optimizer],
        params_rref: Iterable[Any],
        *args: Any,
        consistency: str = "serialized",
        **kwargs: Any,
    ) -> None:
        plan = _plan(optimizer_class, args, kwargs, consistency)
        groups = placement.as_groups(params_rref)
        for index, group in enumerate(groups):
            placement.normalize(group, groups[:index])
        links = placement.links_for(groups)
        if not links:
            raise ValueError("optimizer got an empty parameter list")
        _check_owners(plan, links)
        defaults, replies = build(links, plan, [placement.part(groups, link) for link in links])
        # A tensor must stay the caller's own, who may change it in place.
        for key, value in (dict(zip(defaults, args, strict=False)) | kwargs).items():
            if isinstance(value, Tensor) and isinstance(defaults.get(key), Tensor):
                defaults[key] = value
        for group in groups:
            group.update(defaults | group)
        edits = Edits(Pickled() if plan.settings else plan.optimizer_class._spec.codec, defaults)  # type: ignore[attr-defined]
        edits.restart(groups, replies)
        own = {"_plan": plan, "_links": links, "_edits": edits}
        # torch's constructor takes only tensors. This is its other way to set an optimizer up.
        self.__setstate__({"defaults": defaults, "param_groups": groups, **own})

    def __getstate__(self) -> dict[str, Any]:
        """Sent over RPC, a copy steps the same state."""
        self._check_groups()
        return {key: vars(self)[key] for key in ("defaults", "param_groups", "_plan", "_links", "_edits")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        defaults = dict(state["defaults"])
        super().__setstate__(state)
        self.defaults = defaults  # Without what torch adds for old pickles.
        self._plan: Plan = state["_plan"]
        self._links: list[Link] = state["_links"]
        self._edits: Edits = state["_edits"]
        self._params = [list(group["params"]) for group in self.param_groups]
        self._lock = threading.RLock()

    def __getattr__(self, name: str) -> Any:
        # Frameworks call these two if an optimizer has them, as ScheduleFreeAdamW does.
        if name in ("train", "eval") and "_plan" in vars(self) and hasattr(self._plan.optimizer_class, name):

            def on_each_owner() -> None:
                self._ask("set_mode", [(name,)] * len(self._links))

            return on_each_owner
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @property
    def kernels(self) -> dict[str, str]:
        """What runs the steps on each owner: "native", "portable" or "python"."""
        return {link.worker: link.kernel for link in self._links}

    @property
    def state(self) -> Mapping[Any, Mapping[str, Any]]:  # type: ignore[override]
        """A read-only copy, by RRef, fetched from the owners. To change it, use `load_state_dict`."""
        params = dict(enumerate(state_dicts.flat(self.param_groups)))
        state = self._fetch()["state"].items()
        return MappingProxyType({params[key]: MappingProxyType(own) for key, own in state if key in params})

    def step(self, context_id: int) -> bool:  # type: ignore[override]
        """One step on every owner. Returns False if `skip_nonfinite` skipped it."""
        if is_observed(self) and type(self).step is DistributedOptimizer.step:
            return self.profile_hook_step(DistributedOptimizer._step)(self, context_id)
        return self._step(context_id)

    # Keeps torch from wrapping it, which would cost a tenth of a small step.
    step.hooked = True  # type: ignore[attr-defined]

    def _step(self, context_id: int) -> bool:
        if not isinstance(context_id, int):
            raise TypeError(
                f"step takes the id of a dist_autograd.context(), not a {type(context_id).__name__}"
            )
        dist_autograd._is_valid_context(context_id)
        plan = self._plan
        with self._lock:
            edits = self._take_edits()
            # Threads take turns where the owners must see their steps, or their options, in one order.
            if edits or plan.settings or plan.kwargs.get("schedule") or (plan.serialized and self._links[1:]):
                stepped, replies = step_all(self._links, context_id, edits)
                self._agree(edits, replies)
                return stepped
        return step_all(self._links, context_id, None)[0]

    def report(self, metric: float) -> None:
        """Gives a metric to a `schedule` that needs one."""
        if self._plan.settings or self._plan.kwargs.get("schedule") is None:
            raise RuntimeError("there is no schedule to report a metric to")
        self._ask("report", [(number("metric", metric),)] * len(self._links))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Does nothing: gradients belong to a context, and each context starts with none."""

    def add_param_group(self, param_group: Group) -> None:
        with self._lock:
            placement.normalize(param_group, self.param_groups)
            group = self.defaults | param_group
            groups = [*self.param_groups, group]
            links, old = placement.links_for(groups), self._links
            _check_owners(self._plan, links)
            parts = [placement.part(groups, link) for link in links]
            new, additions = links[len(old) :], [(part[-1],) for part in parts[: len(old)]]
            for link, same in zip(links, old, strict=False):
                link.owner, link.endpoint, link.kernel = same.owner, same.endpoint, same.kernel
            self._ask("check_group", additions, links[: len(old)])
            if new:
                build(new, self._plan, parts[len(old) :])
            replies = checked(old, ask(old, "add_group", None, additions))
            replies += checked(new, ask(new, "follow", None, [(replies[0][0],)] * len(new)))
            param_group.update(group)
            self.param_groups.append(param_group)
            self._params.append(list(group["params"]))
            self._links = links
            self._edits.restart(self.param_groups, [options for _, options in replies])

    def state_dict(self, *, expand: bool = False) -> dict[str, Any]:
        """A CPU copy of all owners' state, as one optimizer over the same groups would give it.

        With `expand`, in the form that torch.optim loads, whatever `state_dtype` is.
        """
        return save_with_hooks(self, lambda: self._fetch(expand))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Gives each owner its part. If one refuses, all keep what they had."""
        load_with_hooks(self, self._take_state_dict, state_dict)

    def _take_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self._lock:
            self._load(tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), state_dict))

    def _load(self, state_dict: dict[str, Any]) -> None:
        links, edits = self._links, self._take_edits()
        state_dicts.check_fits(state_dict, self.param_groups)
        parts = [
            (state_dicts.cut(state_dict, placement.part(state_dict["param_groups"], link), True),)
            for link in links
        ]
        loads = ask(links, "load", edits, parts)
        keep = not any(isinstance(load, Failure) for load in loads)
        settled = ask(links, "settle", None, [(keep,)] * len(links))
        checked(links, loads, "nothing was loaded")
        checked(links, settled)
        kept = ("params", PROGRESS, *self._storage_keys())
        for group, saved in zip(self.param_groups, copy.deepcopy(state_dict["param_groups"]), strict=True):
            group.update({k: v for k, v in saved.items() if k not in kept})
        self._edits.restart(self.param_groups, [options for _, options in loads])

    def _storage_keys(self) -> tuple[str, ...]:
        """In an optimizer that is not ours, these names would be options like any other."""
        return STORAGE if Optimizer in getattr(self._plan.optimizer_class, "__mro__", ()) else ()

    def _fetch(self, expand: bool = False) -> dict[str, Any]:
        with self._lock:
            parts = self._ask("state_dict", [(expand,)] * len(self._links))
            dropped = self._storage_keys() if expand else ()
            groups = [{k: v for k, v in group.items() if k not in dropped} for group in self.param_groups]
            if PROGRESS in (first := parts[0]["param_groups"][0]):
                groups[0][PROGRESS] = first[PROGRESS]
            return state_dicts.join(groups, parts, [link.indices for link in self._links])

    def _ask(self, method: str, args: Sequence[tuple[Any, ...]], links: Any = None) -> list[Any]:
        with self._lock:
            links, edits = links or self._links, self._take_edits()
            replies = checked(links, ask(links, method, edits, args))
            self._agree(edits, [options for _, options in replies])
        return [result for result, _ in replies]

    def _take_edits(self) -> Options | None:
        self._check_groups()
        return self._edits.take(self.param_groups)

    def _agree(self, edits: Options | None, replies: list[Options]) -> None:
        self._edits.confirm(edits)
        self._edits.show(self.param_groups, replies)

    def _check_groups(self) -> None:
        if [group["params"] for group in self.param_groups] != self._params:
            raise RuntimeError(
                "the parameters in param_groups have been changed, which their owners cannot see; "
                "use add_param_group, or build a new optimizer"
            )
