"""Runs torch.optim's hooks around a `state_dict` or a `load_state_dict` that does not go through torch's."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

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
