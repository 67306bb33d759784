"""The `state` and the state dict of a combination, made of its parts'."""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

from scriptoptim._optim.base import Optimizer

StateDict = dict[str, Any]


class JoinedState(MutableMapping[Any, Any]):
    """A live view, which makes missing entries as a defaultdict does. Copies are plain defaultdicts."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        self._parts = parts

    def _home(self, key: Any) -> defaultdict[Any, Any]:
        """The state of the part that has this parameter. The first part keeps any other key."""
        for part in self._parts:
            if key in part.state:
                return part.state
        for part in self._parts:
            if any(key is param for group in part.param_groups for param in group["params"]):
                return part.state
        return self._parts[0].state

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


def join_state_dicts(state_dicts: Sequence[StateDict]) -> StateDict:
    """As torch.optim gives it for one optimizer over all the groups."""
    state, groups, first = {}, [], 0
    for saved in state_dicts:
        ids = {key: first + key for group in saved["param_groups"] for key in group["params"]}
        state.update({ids.get(key, key): entry for key, entry in saved["state"].items()})
        groups += [
            {**group, "params": list(map(ids.get, group["params"]))} for group in saved["param_groups"]
        ]
        first += sum(len(group["params"]) for group in saved["param_groups"])
    return {"state": state, "param_groups": groups}


def split_state_dict(saved: StateDict, parts: Sequence[Optimizer]) -> list[StateDict]:
    groups, state = iter(saved["param_groups"]), dict(saved["state"])
    shares: list[StateDict] = []
    for part in parts:
        own = [next(groups) for _ in part.param_groups]
        ids = [key for group in own for key in group["params"]]
        shares.append({"state": {key: state.pop(key) for key in ids if key in state}, "param_groups": own})
    shares[0]["state"].update(state)
    return shares
