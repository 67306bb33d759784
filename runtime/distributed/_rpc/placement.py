"""Finds the owners of the parameters, and cuts the groups into each one's part."""

from typing import Any

from torch import Tensor
from torch.distributed import rpc

from scriptoptim._optim.state_dicts import flat
from scriptoptim._optim.values import Group
from scriptoptim.distributed._rpc.edits import LISTS
from scriptoptim.distributed._rpc.links import Link


def _listed(params: Any) -> list[Any]:
    if isinstance(params, set):
        raise TypeError("the parameters are in a set, whose order changes from run to run; use a list")
    return [params] if isinstance(params, Tensor | rpc.PyRRef) else list(params)


def as_groups(params: Any) -> list[Group]:
    groups = _listed(params)
    if not groups:
        raise ValueError("optimizer got an empty parameter list")
    return groups if isinstance(groups[0], dict) else [{"params": groups}]


def normalize(group: Group, earlier: list[Group]) -> None:
    """Makes "params" a list of RRefs, and moves their names, if they have any, to "param_names"."""
    if not isinstance(group, dict):
        raise TypeError(f"a parameter group must be a dict, but got {type(group).__name__}")
    params = _listed(group["params"])
    if params and all(isinstance(param, tuple) for param in params):
        group["param_names"], params = [name for name, _ in params], [param for _, param in params]
    for index, param in enumerate(params, sum(len(other["params"]) for other in earlier)):
        if not isinstance(param, rpc.PyRRef):
            hint = "; wrap a local parameter as rpc.RRef(parameter)" if isinstance(param, Tensor) else ""
            raise TypeError(f"parameter {index} is a {type(param).__name__}, but must be an RRef{hint}")
    if earlier and ("param_names" in group) != ("param_names" in earlier[0]):
        raise ValueError("either all parameter groups have names, or none")
    group["params"] = params


def links_for(groups: list[Group]) -> list[Link]:
    """The owners, in the order of their first parameters."""
    indices: dict[str, list[int]] = {}
    for index, param in enumerate(flat(groups)):
        indices.setdefault(param.owner_name(), []).append(index)
    return [Link(worker, own) for worker, own in indices.items()]


def part(groups: list[Group], link: Link) -> list[Group]:
    """Every group, if only an empty one, so that a schedule with per-group arguments fits every owner."""
    own, first, parts = set(link.indices), 0, []
    for group in groups:
        lists = {
            key: [item for index, item in enumerate(group[key], first) if index in own]
            for key in LISTS
            if key in group
        }
        parts.append(group | lists)
        first += len(group["params"])
    return parts
