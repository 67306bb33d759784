"""Follows the flow of data in a rule's graph, for what its programs cannot tell."""

import enum
from collections.abc import Iterator

import torch

from scriptoptim._native.graphs import FOREACH, all_nodes, constant_of, schema_of
from scriptoptim._native.loops import with_counted_loops


class _Kind(enum.IntEnum):
    """What a value depends on. Where two meet, the later one stands."""

    FIXED = 0  # Nothing that differs between the tensors.
    COUNT = 1  # The number of tensors.
    INDEX = 2  # The index of a loop over the batch.
    OWN = 3  # The tensor that such a loop is at.
    EACH = 4  # A list with one entry for each tensor, which depends on that tensor alone.
    STATE = 5  # A container of such lists.
    BATCH = 6


_SAME_FOR_ALL = {"prim::dtype", "prim::device", "aten::__contains__", "aten::keys"}
_COMPARISONS = {f"aten::{name}" for name in ("eq", "ne", "gt", "ge", "lt", "le", "Bool")}
_PASSING_ON = {"aten::list", "aten::copy", "aten::values", "prim::TupleConstruct", "prim::TupleUnpack"}
_COUNTING = {"prim::min", "prim::ListConstruct"}
# What a branch gives that has left the turn or the function.
_UNSET = "prim::Uninitialized"


class _Crosses(Exception):
    """Data flows from one tensor to another, or it cannot be shown not to."""


class _Flow:
    def __init__(self, graph: torch.Graph) -> None:
        _, batch, _ = graph.inputs()
        self.kinds = {batch.unique(): _Kind.BATCH}
        # The values made before the loop over the batch that is being walked, if one is.
        self.outside: set[int] | None = None
        # The lists that this loop fills, and those that any has filled for only some of the tensors.
        self.filling: set[int] = set()
        self.filtered: set[int] = set()
        self.block(graph)

    def kind(self, value: torch.Value) -> _Kind:
        return self.kinds.get(value.unique(), _Kind.FIXED)

    def block(self, block: torch.Graph | torch.Block) -> list[_Kind]:
        for node in block.nodes():
            if node.kind() == "prim::Loop":
                kinds = self.loop(node)
            elif node.kind() == "prim::If":
                floor = self.kind(node.input())
                kinds = [max(floor, *pair) for pair in zip(*map(self.block, node.blocks()), strict=True)]
            else:
                kinds = [self.node(node)] * node.outputsSize()
            self.kinds.update(zip((value.unique() for value in node.outputs()), kinds, strict=True))
            if self.outside is not None:
                self.outside.update(self.aliases(node, self.outside))
        return [self.kind(value) for value in block.outputs()]

    def aliases(self, node: torch.Node, outside: set[int]) -> Iterator[int]:
        """Its results that may be, or be part of, what all turns of the loop share."""
        for i, value in enumerate(node.outputs()):
            if node.kind() == "prim::If":
                ends = (list(block.outputs())[i] for block in node.blocks())
                sources = [end for end in ends if end.node().kind() != _UNSET]
            elif node.kind() == "prim::Loop":
                sources = [node.inputsAt(2 + i)]
            elif (schema := schema_of(node)) is None:  # It builds a container, or takes one apart.
                sources = [] if node.kind() == "prim::ListConstruct" else list(node.inputs())
            else:
                returns = schema.returns[i : i + 1]
                sources = list(node.inputs())[:1] if any(each.alias_info for each in returns) else []
            own = node.kind() == "aten::__getitem__" and self.kind(value) is _Kind.OWN
            if not own and any(source.unique() in outside for source in sources):
                yield value.unique()

    def loop(self, node: torch.Node) -> list[_Kind]:
        (body,) = node.blocks()
        (count, _, *starts), (index, *carried) = node.inputs(), body.inputs()
        self.kinds.update(
            (value.unique(), self.kind(start)) for value, start in zip(carried, starts, strict=True)
        )
        if self.kind(count) is not _Kind.COUNT:
            return self.block(body)[1:]
        if self.outside is not None:
            raise _Crosses
        self.outside = set(self.kinds) - {value.unique() for value in carried}
        self.kinds[index.unique()] = _Kind.INDEX
        _, *ends = self.block(body)
        self.outside = None
        for inner in all_nodes(body):  # Such a list holds the earlier turns' entries.
            is_own = inner.kind() == "aten::__getitem__" and self.kind(inner.inputsAt(1)) is _Kind.INDEX
            reads = any(value.unique() in self.filling for value in inner.inputs())
            if reads and not is_own and inner.kind() != "aten::append":
                raise _Crosses
        self.filling.clear()
        if not _always_holds(next(body.outputs())):  # It may leave out the later tensors.
            raise _Crosses
        for end, inside, after in zip(ends, carried, node.outputs(), strict=True):
            # Even a counter tells a turn how many went before.
            if inside.uses() or (end is not _Kind.FIXED and after.uses()):
                raise _Crosses
        return ends

    def node(self, node: torch.Node) -> _Kind:
        op, inputs = node.kind(), list(node.inputs())
        kinds = [self.kind(value) for value in inputs]
        widest = max(kinds, default=_Kind.FIXED)
        if op in _COMPARISONS and any(self.counts_some(value) for value in inputs):
            raise _Crosses
        if op in _SAME_FOR_ALL or (op in _COMPARISONS and widest is _Kind.COUNT):
            return _Kind.FIXED
        match op, kinds:
            case "prim::GetAttr", [_Kind.BATCH]:
                return {"params": _Kind.EACH, "grads": _Kind.EACH, "state": _Kind.STATE}.get(
                    node.s("name"), _Kind.FIXED
                )
            case "aten::len", [_Kind.EACH | _Kind.STATE]:
                return _Kind.COUNT if widest is _Kind.EACH else _Kind.FIXED
            case "aten::__getitem__" | "aten::get", [_Kind.STATE, *_]:
                return _Kind.EACH
            case "aten::__getitem__", [_Kind.EACH, _]:
                # A rule that reads tensor 0 expects a batch of one. Any other index means another tensor.
                first = constant_of(inputs[1]) in (0, -1)
                if not (first or kinds[1] is _Kind.INDEX):
                    raise _Crosses
                return _Kind.FIXED if first else _Kind.OWN
            case "aten::_set_item", [_Kind.EACH, _Kind.INDEX, _Kind.OWN] if self.is_own(inputs[2]):
                return _Kind.FIXED
            case "aten::__derive_index", [_Kind.INDEX, *_]:
                return _Kind.INDEX
            case "aten::__range_length", _ if widest is _Kind.COUNT:
                if [constant_of(value) for value in inputs] != [0, None, 1]:  # It skips some tensors.
                    raise _Crosses
                return _Kind.COUNT
            case _ if op in _PASSING_ON or (op in _COUNTING and widest is _Kind.COUNT):
                return widest
        if op.startswith(FOREACH) and widest is _Kind.EACH and self.outside is None:
            return _Kind.EACH
        if self.outside is not None and any(value.unique() in self.outside for value in _written(node)):
            return self.write_outside(node)
        if widest > _Kind.OWN or _Kind.COUNT in kinds or _Kind.INDEX in kinds:
            raise _Crosses
        return widest

    def is_own(self, value: torch.Value) -> bool:
        return self.outside is not None and value.unique() not in self.outside

    def counts_some(self, value: torch.Value) -> bool:
        return value.node().kind() == "aten::len" and value.node().input().unique() in self.filtered

    def write_outside(self, node: torch.Node) -> _Kind:
        """A loop over the batch may fill a list, and set the scalars, which are each parameter's own."""
        target = next(node.inputs())
        if node.kind() == "aten::append":
            self.kinds[target.unique()] = _Kind.EACH
            if node.owningBlock().owningNode().kind() == "prim::If":
                self.filtered.add(target.unique())
            self.filling.add(target.unique())
        elif not (target.node().kind() == "prim::GetAttr" and target.node().s("name") == "scalars"):
            raise _Crosses
        return _Kind.FIXED


def _always_holds(condition: torch.Value) -> bool:
    node = condition.node()
    if node.kind() == "prim::If":
        return all(_always_holds(list(block.outputs())[condition.offset()]) for block in node.blocks())
    return node.kind() == _UNSET or constant_of(condition) is True


def _written(node: torch.Node) -> list[torch.Value]:
    if (schema := schema_of(node)) is None:
        return [node.inputsAt(0)] if node.kind() == "prim::SetAttr" else []
    pairs = zip(node.inputs(), schema.arguments, strict=False)
    return [value for value, argument in pairs if argument.alias_info and argument.alias_info.is_write]


def crosses_tensors(graph: torch.Graph) -> bool:
    """Whether data may flow from one tensor of the batch to another."""
    try:
        _Flow(with_counted_loops(graph))
    except _Crosses:
        return True
    return False


def picks_tensors(graph: torch.Graph) -> bool:
    """Whether it reads more of a fixed entry of a list than all the tensors of a batch have in common."""
    for node in all_nodes(graph):
        if node.kind() == "aten::__getitem__" and isinstance(constant_of(node.inputsAt(1)), int):
            uses = {use.user.kind() for use in node.output().uses()}
            if node.output().type().kind() == "TensorType" and uses - {*_SAME_FOR_ALL, "aten::dim"}:
                return True
    return False
