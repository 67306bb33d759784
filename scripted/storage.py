"""What follows from a group's `state_dtype` and `stochastic_rounding`. Python runs these as they stand."""


def choose_rounding(options: dict[str, float], by_default: bool) -> None:
    """Gives `stochastic_rounding=None` its meaning."""
    if by_default or options.get("state_dtype", 0.0) != 0.0:
        options.setdefault("stochastic_rounding", 1.0)


def draws_random_bits(options: dict[str, float], has_halves: bool) -> bool:
    """`has_halves` says whether one of the group's parameters is bf16 or fp16."""
    bits = options.get("state_dtype", 0.0)
    return bits == 8.0 or (options.get("stochastic_rounding", 0.0) != 0.0 and (has_halves or bits == 16.0))
