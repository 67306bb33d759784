"""Refuses a rule for what its graph may do on any branch: write, replace or read the wrong thing."""

import torch

from scriptoptim._native.graphs import all_nodes, constant_of, place_of
from scriptoptim._optim.own.aliases import Aliases, Thing, is_same, name_of, rearranged_by, written_by
from scriptoptim._optim.own.errors import Fault

_ON_SELF = (
    "keeps a value on self, which no checkpoint holds and which changes with how the tensors are batched",
    "keep numbers in batch.scalars and tensors in batch.state; batch.step counts the steps",
)
_REPLACES = ("puts new tensors into the batch, where they are lost", "write in place, as with `x.copy_(new)`")
_RESHAPING = {
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"),
    *("resize_", "resize_as_", "as_strided_", "set_"),
}


def _fault(node: torch.Node, deed: str, advice: str) -> Fault:
    return Fault(f"{deed}{place_of(node)}; {advice}")


def _puts_back(node: torch.Node) -> bool:
    """Whether it assigns a list's entry to itself, as `params[i] -= x` does at its end."""
    if name_of(node) != "_set_item":
        return False
    container, index, item = node.inputs()
    while written := written_by(item.node()):
        item = written[0]
    lookup = item.node()
    return name_of(lookup) == "__getitem__" and all(map(is_same, lookup.inputs(), (container, index)))


def _check_write(method: str, node: torch.Node, tensor: Thing) -> None:
    if tensor.role == "grads":
        advice = "leave out the operator's underscore, write `g = g + x` for `g += x`, or clone first"
        raise _fault(node, "update writes batch.grads in place", advice)
    if tensor.role == "self":
        raise _fault(node, f"{method} {_ON_SELF[0]}", _ON_SELF[1])
    if tensor.role == "params" and method == "init":
        raise _fault(node, "init writes the parameter", "clone it first")
    if tensor.role and name_of(node) in _RESHAPING:
        raise _fault(node, "update changes the shape or the memory of the batch's tensors", "take a view")


def _check_rearranging(method: str, node: torch.Node, container: Thing) -> None:
    role = node.s("name") if container.role == "batch" else container.role
    if container.role == "self":
        raise _fault(node, f"{method} {_ON_SELF[0]}", _ON_SELF[1])
    if role == "options":
        raise _fault(node, f"{method} writes its options", "keep numbers in batch.scalars")
    if role in ("params", "state") and not _puts_back(node):
        raise _fault(node, f"update {_REPLACES[0]}", _REPLACES[1])
    if role == "scalars" and name_of(node) not in ("_set_item", "update"):
        raise _fault(node, "update changes which scalars there are", "assign to `batch.scalars[name]`")


def check_effects(method: str, graph: torch.Graph, aliases: Aliases) -> set[Thing]:
    """Returns the tensors and containers that it may change, of those that it is given."""
    changed = set()
    # Containers first: once a gradient is put among the parameters, every write seems to be to a gradient.
    for node in all_nodes(graph):
        for container in (container for value in rearranged_by(node) for container in aliases.of(value)):
            _check_rearranging(method, node, container)
            changed.add(container)
    for node in all_nodes(graph):
        if name_of(node) == "grad":
            raise _fault(node, f"{method} reads a tensor's .grad, which may be unset", "use batch.grads")
        for tensor in (tensor for value in written_by(node) for tensor in aliases.tensors(value)):
            _check_write(method, node, tensor)
            changed.add(tensor)
    return {thing for thing in changed if thing.role}


def check_keys(graph: torch.Graph, aliases: Aliases, known: dict[str, list[str]]) -> None:
    """`known` has the keys of the options, the scalars and the state."""
    lookups = [
        node for node in all_nodes(graph) if name_of(node) in ("__getitem__", "_set_item", "__contains__")
    ]
    asked = {constant_of(node.inputsAt(1)) for node in lookups if name_of(node) == "__contains__"}
    for node in lookups:
        key, roles = constant_of(node.inputsAt(1)), {thing.role for thing in aliases.of(node.inputsAt(0))}
        if not isinstance(key, str) or len(roles) != 1 or (role := roles.pop()) not in known:
            continue
        if key not in known[role] and name_of(node) == "_set_item":
            raise _fault(
                node, f"update sets the scalar '{key}'", "declare it in the class attribute `scalars`"
            )
        if key not in known[role] and key not in asked:
            has = ", ".join(known[role]) or "none"
            raise _fault(node, f"it reads '{key}', which is not among its {role}", f"it has {has}")
