"""The Python that takes part in training, and that no artifact can hold."""

import inspect
from typing import Any

from torch import nn

from scriptoptim._optim.backward import Hook
from scriptoptim._optim.base import Optimizer


def left_by_optimizer(opt: Optimizer, carried: list[Any]) -> list[str]:
    """Each thing that the file would lack, with the way round. `carried` are the schedulers that it has."""
    found = []
    for known in opt._driver.schedulers:
        scheduler = known.reference()
        # One that is gone may have left a warm-up's rate behind, unless another has taken its place.
        if not any(scheduler is each for each in carried) and (scheduler is not None or not carried):
            rates = ", ".join(f"{float(group['lr']):g}" for group in opt.param_groups[:8] if "lr" in group)
            found = [f"the {known.name} that drives it, and stay at lr {rates} (pass it as scheduler=)"]
    # A copy of a scheduler, or another package's, does not make itself known, but leaves this key.
    has_schedule = any(mirror.groups.schedule for mirror in opt._driver.mirrors)
    if not (found or carried or has_schedule) and any("initial_lr" in group for group in opt.param_groups):
        found = ["the scheduler that has put initial_lr into its groups (pass one of torch's as scheduler=)"]
    own_step = vars(opt).get("step")
    home = inspect.getmodule(inspect.unwrap(type(opt).step))
    is_replaced = own_step is not None and not hasattr(own_step, "_wrapped_by_lr_sched")
    if is_replaced or not (home and home.__name__.startswith("scriptoptim.")):
        found.append(f"the step that overrides {type(opt).__name__}'s own (a scriptoptim.rule is saved)")
    if opt._optimizer_step_pre_hooks or opt._optimizer_step_post_hooks:
        found.append("its step hooks")
    for place, part in enumerate(vars(opt).get("parts", ())):
        found += [f"for part {place}, {lacking}" for lacking in left_by_optimizer(part, carried)]
    return found


def left_by_model(model: nn.Module) -> list[str]:
    """TorchScript compiles forward hooks, and drops these."""
    hooked = [
        name
        for name, param in model.named_parameters()
        if param._backward_hooks
        or not all(isinstance(hook, Hook) for hook in (param._post_accumulate_grad_hooks or {}).values())
    ]
    hooked += [
        name or "the model"
        for name, module in model.named_modules()
        if module._backward_hooks or module._backward_pre_hooks
    ]
    return [f"the gradient hooks of {', '.join(hooked[:4])}{', ...' * (len(hooked) > 4)}"] if hooked else []
