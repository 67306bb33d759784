"""What constructors work out from their options, and what they refuse beyond each option's own range.

Python runs these as they stand, and the SDK compiled. An option that is None is not among `options`.
"""

import math


def nothing(options: dict[str, float]) -> None:
    pass


def check_nesterov(options: dict[str, float]) -> None:
    if options["nesterov"] != 0.0 and (options["momentum"] == 0.0 or options["dampening"] != 0.0):
        raise ValueError("nesterov=True needs a momentum above 0 and no dampening")


def check_caution(options: dict[str, float]) -> None:
    if options["cautious_weight_decay"] != 0.0 and options["weight_decouple"] == 0.0:
        raise ValueError("cautious_weight_decay needs a decoupled decay, but weight_decouple is False")


def first_rate_if_decoupled(options: dict[str, float]) -> None:
    """With `decouple_lr`, weight decay follows lr / max_lr, where max_lr is the first lr unless given."""
    if options["decouple_lr"] != 0.0:
        options.setdefault("max_lr", options["lr"])


def first_rate(options: dict[str, float]) -> None:
    if options["corrected_weight_decay"] != 0.0 and options["lr"] == 0.0:
        raise ValueError("lr is 0, but must be above 0 with corrected_weight_decay")
    options["max_lr"] = options["lr"]


def most_evaluations(options: dict[str, float]) -> None:
    options.setdefault("max_eval", float(math.floor(options["max_iter"] * 1.25)))


def first_step_size(options: dict[str, float]) -> None:
    for name in ["d", "d_max", "d_hat", "d_last"]:
        options[name] = options["d0"]
