"""What every schedule checks before it changes anything."""


def check_room(name: str, groups: int, capacity: int) -> None:
    """`capacity` is the length of the schedule's per-group arguments, or 0 if it has none."""
    if capacity > 0 and groups > capacity:
        raise ValueError(
            f"{name} was given values for {capacity} groups and has none for another: "
            + "give it one value for all groups"
        )


def check_state(name: str, found: dict[str, list[float]], wanted: dict[str, list[float]]) -> None:
    for key in found.keys():
        if key not in wanted:
            raise ValueError(f"the schedule's state has '{key}', which {name} does not keep")
    for key, values in wanted.items():
        if key not in found:
            raise ValueError(f"the schedule's state lacks '{key}', which {name} needs")
        if len(found[key]) != len(values):
            raise ValueError(
                f"the schedule's '{key}' has {len(found[key])} values, but {name} keeps {len(values)}"
            )


def count_in(state: dict[str, list[float]], key: str) -> int:
    value = state[key][0]
    if not (value >= 0.0 and value < 2.0**62):
        raise ValueError(f"the schedule's '{key}' is {value}, but it must be a count")
    return int(value)
