"""Hooks, cutting and joining for state dicts, which optimizers that are made of others need."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer

from scriptoptim._optim.values import Group

StateDict = dict[str, Any]


def save_with_hooks(opt: Optimizer, save: Callable[[], StateDict]) -> StateDict:
    for pre_hook in opt._optimizer_state_dict_pre_hooks.values():
        pre_hook(opt)
    state_dict = save()
    for post_hook in opt._optimizer_state_dict_post_hooks.values():
        result = post_hook(opt, state_dict)
        state_dict = state_dict if result is None else result
    return state_dict


def load_with_hooks(opt: Optimizer, load: Callable[[StateDict], None], state_dict: StateDict) -> None:
    state_dict = dict(state_dict)
    for pre_hook in opt._optimizer_load_state_dict_pre_hooks.values():
        result = pre_hook(opt, state_dict)
        state_dict = state_dict if result is None else result
    load(state_dict)
    for post_hook in opt._optimizer_load_state_dict_post_hooks.values():
        post_hook(opt)


def check_fits(state_dict: StateDict, groups: list[Group]) -> None:
    for part in ("state", "param_groups"):
        if part not in state_dict:
            raise KeyError(f"the state dict has no '{part}': it is not an optimizer's")
    saved = state_dict["param_groups"]
    if len(saved) != len(groups):
        raise ValueError(
            f"the state dict has {len(saved)} parameter groups, but the optimizer has {len(groups)}"
        )
    for index, (group, other) in enumerate(zip(groups, saved, strict=True)):
        if len(other["params"]) != len(group["params"]):
            raise ValueError(
                f"group {index} of the state dict has {len(other['params'])} parameters, "
                f"but the optimizer's has {len(group['params'])}"
            )


def flat(groups: list[Group]) -> list[Any]:
    return [param for group in groups for param in group["params"]]


def cut(state_dict: StateDict, groups: list[Group], with_loose: bool) -> StateDict:
    """The share of `groups`, which list some of its parameters. State is loose if it is no parameter's."""
    own, known = set(flat(groups)), set(flat(state_dict["param_groups"]))
    state = {
        key: entry
        for key, entry in state_dict["state"].items()
        if key in own or (with_loose and key not in known)
    }
    return {**state_dict, "state": state, "param_groups": groups}


def join(groups: list[Group], shares: Sequence[StateDict], all_indices: Sequence[Sequence[int]]) -> StateDict:
    """As one optimizer over `groups` gives it.

    `all_indices` has the places of each share's parameters in those.
    """
    state: dict[Any, Any] = {}
    loose: dict[Any, Any] = {}
    ids = list(range(len(flat(groups))))
    for share, indices in zip(shares, all_indices, strict=True):
        firsts: dict[Any, int] = {}
        for key, index in zip(flat(share["param_groups"]), indices, strict=True):
            ids[index] = firsts.setdefault(key, index)
        for key, entry in share["state"].items():
            if key in firsts:
                state[firsts[key]] = entry
            else:
                loose.setdefault(key, entry)
    remaining = iter(ids)
    packed = [{**group, "params": [next(remaining) for _ in group["params"]]} for group in groups]
    extras = {key: value for share in reversed(shares) for key, value in share.items()}
    return {**shares[0], **extras, "state": dict(sorted(state.items())) | loose, "param_groups": packed}
