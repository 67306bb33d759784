"""The stores of a combination's parts, seen as one. Groups and parameters are numbered through all parts."""

from typing import Any

from torch import Tensor

from scriptoptim.scripted.protocols import Schedule
from scriptoptim.scripted.state import snapshot
from scriptoptim.scripted.state.making import no_state
from scriptoptim.scripted.state.store import Recipe, Store


def param_starts(stores: list[Store]) -> list[int]:
    """Where each part begins, and where the last ends. Tells each store too, for its messages."""
    starts = [0]
    for part in stores:
        part.offset = starts[-1]
        starts.append(starts[-1] + len(part.params))
    return starts


def _group_starts(stores: list[Store]) -> list[int]:
    starts = [0]
    for part in stores:
        starts.append(starts[-1] + len(part.options))
    return starts


def _find(starts: list[int], index: int) -> tuple[int, int]:
    place = 0
    while index >= starts[place + 1]:
        place += 1
    return place, index - starts[place]


def find_group(stores: list[Store], group: int) -> tuple[int, int]:
    """Its part, and its number there."""
    starts = _group_starts(stores)
    if group < 0 or group >= starts[-1]:
        raise ValueError(f"there is no group {group}: the optimizer has {starts[-1]}")
    return _find(starts, group)


def recipe(stores: list[Store]) -> Recipe:
    first = stores[0].recipe
    return Recipe(
        first.max_grad_norm, first.skip_nonfinite, any([part.recipe.master_weights for part in stores])
    )


def _limit(part: Store) -> float:
    limit = part.recipe.max_grad_norm
    return -1.0 if limit is None else limit


def check_recipes(stores: list[Store]) -> None:
    for place, part in enumerate(stores):
        if _limit(part) != _limit(stores[0]) or part.recipe.skip_nonfinite != stores[0].recipe.skip_nonfinite:
            raise RuntimeError(
                f"parts 0 and {place} differ in max_grad_norm or skip_nonfinite, which hold for all parts "
                + "together: set them on the combination"
            )


def store(stores: list[Store]) -> Store:
    """One to read names, options and counts from. It has no state, and the first part's traits."""
    whole = Store(stores[0].traits, recipe(stores))
    for part in stores:
        whole.groups = whole.groups + [len(whole.options) + group for group in part.groups]
        whole.options = whole.options + part.options
        whole.params = whole.params + part.params
        whole.names = whole.names + part.names
        whole.steps, whole.skipped = max(whole.steps, part.steps), max(whole.skipped, part.skipped)
    return whole


def join_states(stores: list[Store], states: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """As one engine's `get_state`, but for the scalars and the schedule, which are under `parts.N`."""
    starts = {"state": param_starts(stores), "options": _group_starts(stores)}
    flat: dict[str, Tensor] = {}
    for place, state in enumerate(states):
        for key, value in state.items():
            words = key.split(".", 2)
            if words[0] in starts:
                flat[f"{words[0]}.{starts[words[0]][place] + int(words[1])}.{words[2]}"] = value
            elif key == "steps" or key == "skipped":
                flat[key] = value.maximum(flat.get(key, value))
            else:
                flat[f"parts.{place}.{key}"] = value
    return flat


def split_state(stores: list[Store], flat: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    starts = {
        "state": param_starts(stores),
        "options": _group_starts(stores),
        "parts": list(range(len(stores) + 1)),
    }
    states = no_state(len(stores))
    for key, value in flat.items():
        words = key.split(".", 2)
        if key == "steps" or key == "skipped":
            for state in states:
                state[key] = value
        elif (
            len(words) == 3
            and words[0] in starts
            and words[1].isdigit()
            and int(words[1]) < starts[words[0]][-1]
        ):
            place, index = _find(starts[words[0]], int(words[1]))
            states[place][words[2] if words[0] == "parts" else f"{words[0]}.{index}.{words[2]}"] = value
        else:
            raise ValueError(f"the state has '{key}', which this optimizer does not")
    return states


class Undo:
    """For `with`: unless cancelled, it takes back the loads inside it, which write no old tensor."""

    def __init__(self, stores: list[Store], schedules: list[Schedule | None]) -> None:
        self.stores = stores
        self.schedules = schedules
        self.states = [part.state for part in stores]
        self.scalars = [part.scalars for part in stores]
        self.options = [part.options for part in stores]
        self.progress = [snapshot.get_progress(part, schedules[place]) for place, part in enumerate(stores)]
        self.wanted = True

    def cancel(self) -> None:
        self.wanted = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if self.wanted:
            for place, part in enumerate(self.stores):
                part.state, part.scalars = self.states[place], self.scalars[place]
                part.options = self.options[place]
                snapshot.set_progress(part, self.schedules[place], self.progress[place])
                part.forget_layouts()
                part.stamps = [part.revision] * len(part.state)
                part.options_revision += 1
