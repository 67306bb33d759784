"""The `param_groups` and the `state` of a combination, made of its parts'."""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

from torch import Tensor

from scriptoptim._optim.base import Optimizer
from scriptoptim._optim.values import Group, identical


class JoinedGroups:
    def __init__(self, parts: Sequence[Optimizer], cycles_beta1: bool) -> None:
        self.parts = parts
        # The parts that take a scheduler's "momentum" for their `beta1`.
        self.with_betas = [part for part in parts if cycles_beta1 and "momentum" not in part.defaults]
        # The list that user code sees, and its contents when they last agreed with the parts' lists.
        self.live: list[Group] = []
        self.agreed: list[Group] = []

    def is_edited(self) -> bool:
        return not identical(self.live, self.agreed)

    def follow(self) -> None:
        """Brings the list up to date with the parts' or, if user code has changed it, theirs with it."""
        theirs = [group for part in self.parts for group in part.param_groups]
        if self.is_edited():
            if len(self.live) != len(theirs):
                raise RuntimeError(
                    f"param_groups has {len(self.live)} groups, but the parts have {len(theirs)}: "
                    "add or remove a group in the part that it belongs to, which is in `parts`"
                )
            owners = [part for part in self.parts for _ in part.param_groups]
            homes = {id(group): part for group, part in zip(theirs, owners, strict=True)}
            for place, (group, part) in enumerate(zip(self.live, owners, strict=True)):
                if (home := homes.get(id(group), part)) is not part:
                    raise RuntimeError(
                        f"a group of {home._spec.name} has moved to place {place} of param_groups, which is "
                        f"{part._spec.name}'s: the groups must stay in the order of their parts"
                    )
            given = iter(self.live)
            for part in self.parts:
                part.param_groups[:] = [next(given) for _ in part.param_groups]
            self.agreed[:] = self.live
        elif not identical(self.live, theirs):
            self.live[:] = self.agreed[:] = theirs
        for group in (group for part in self.with_betas for group in part.param_groups):
            if "momentum" in group:
                group["betas"] = (group.pop("momentum"), *group["betas"][1:])


class JoinedState(MutableMapping[Any, Any]):
    """A live view, which makes missing entries as a defaultdict does. Copies are plain defaultdicts."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        self._parts = parts
        # Where a parameter was last found: its part, its group and its place there, by its id.
        self._places: dict[int, tuple[int, int, int]] = {}

    def _is_at(self, key: Any, place: tuple[int, int, int]) -> bool:
        part, group, index = place
        found = [
            own["params"][index : index + 1] for own in self._parts[part].param_groups[group : group + 1]
        ]
        return any(key is param for params in found for param in params)

    def _home(self, key: Any) -> defaultdict[Any, Any]:
        """The state of the part that has this parameter. The first part keeps any other key."""
        for part in self._parts:
            if key in part.state:
                return part.state
        if isinstance(key, Tensor) and not self._is_at(key, self._places.get(id(key), (0, 0, 0))):
            self._places = {
                id(param): (place, number, index)
                for place, part in enumerate(self._parts)
                for number, group in enumerate(part.param_groups)
                for index, param in enumerate(group["params"])
            }
        return self._parts[self._places.get(id(key), (0,))[0] if isinstance(key, Tensor) else 0].state

    def __getitem__(self, key: Any) -> Any:
        return self._home(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._home(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._home(key)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter([key for part in self._parts for key in part.state])

    def __len__(self) -> int:
        return sum(len(part.state) for part in self._parts)

    def __bool__(self) -> bool:
        """torch.distributed.checkpoint takes any state for a sign that all has been made, but Adagrad's
        comes early."""
        states = [part.state for part in self._parts]
        return all(states) or (any(states) and self._parts[0]._driver.engine._steps() > 0)

    # The inherited ones count on a KeyError.

    def __contains__(self, key: Any) -> bool:
        return any(key in part.state for part in self._parts)

    def get(self, key: Any, default: Any = None) -> Any:
        return next((part.state[key] for part in self._parts if key in part.state), default)

    def pop(self, key: Any, *default: Any) -> Any:
        return self._home(key).pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self._home(key).setdefault(key, default)

    def copy(self) -> defaultdict[Any, Any]:
        return defaultdict(dict, self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())

    def __repr__(self) -> str:
        return repr(self.copy())
