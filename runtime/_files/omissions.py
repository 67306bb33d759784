"""The Python around an optimizer that takes part in its steps, and that no artifact can hold."""

import inspect

from scriptoptim._optim.base import Optimizer


def omissions(opt: Optimizer) -> list[str]:
    """Each thing that the file of `opt` would lack, with the way round."""
    found = []
    own_step = vars(opt).get("step")
    scheduled = hasattr(own_step, "_wrapped_by_lr_sched")
    if scheduled or opt._driver.has_plateau_scheduler:
        rates = ", ".join(f"{float(group['lr']):g}" for group in opt.param_groups[:8] if "lr" in group)
        found.append(
            f"the torch.optim.lr_scheduler that drives it, so it stays at lr {rates} "
            "(a schedule= from scriptoptim.schedules is saved)"
        )
    home = inspect.getmodule(inspect.unwrap(type(opt).step))
    if not (home and home.__name__.startswith("scriptoptim.")) or (own_step is not None and not scheduled):
        found.append(f"the step that overrides {type(opt).__name__}'s own (a scriptoptim.rule is saved)")
    if opt._optimizer_step_pre_hooks or opt._optimizer_step_post_hooks:
        found.append("its step hooks")
    for place, part in enumerate(vars(opt).get("parts", ())):
        found += [f"for part {place}, {lacking}" for lacking in omissions(part)]
    return found
