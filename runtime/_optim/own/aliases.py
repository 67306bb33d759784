"""Works out which tensors and containers each value of a graph may be, over all branches and turns."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch

from scriptoptim._native.graphs import constant_of, schema_of

# The key under which a container has the items whose place is not known.
ANYWHERE = None

# They may return an argument or a view of it, though their schemas do not say so.
_HIDDEN_VIEWS = {
    *("type_as", "to_dense", "sum_to_size", "dropout", "broadcast_tensors", "meshgrid"),
    *("atleast_1d", "atleast_2d", "atleast_3d", "unsafe_split", "unsafe_chunk", "flatten_dense_tensors"),
}
_CASTS = ("unchecked_cast", "unchecked_unwrap_optional", "_unwrap_optional")
_LOOKUPS = ("__getitem__", "TupleIndex", "get", "pop", "setdefault")
_FLOAT32, _FLOAT64 = 6, 7  # In script a dtype is a number.


@dataclass(eq=False)
class Thing:
    """A tensor's memory, or a container. One stands for a whole list's tensors, or all that a line makes."""

    is_tensor: bool
    # For what the rule is given: "params", "grads", "state", "scalars", "options", "batch" or "self".
    role: str = ""
    # That of an entry of state.
    key: str = ""
    items: defaultdict[object, set["Thing"]] = field(default_factory=lambda: defaultdict(set))


def holding(role: str, items: dict[object, Thing], key: str = "") -> Thing:
    return Thing(False, role, key, defaultdict(set, {place: {item} for place, item in items.items()}))


def _items(containers: Iterable[Thing], key: object = ANYWHERE) -> set[Thing]:
    places = (pair for container in containers for pair in container.items.items())
    return {item for place, items in places if ANYWHERE in (key, place) or key == place for item in items}


def _key(value: torch.Value) -> object:
    key = constant_of(value)
    return key if isinstance(key, str) or (isinstance(key, int) and key >= 0) else ANYWHERE


def name_of(node: torch.Node) -> str:
    return node.kind().partition("::")[2]


def is_tensor(value: torch.Value) -> bool:
    return value.type().kind() == "TensorType"


def _is_followed(value: torch.Value) -> bool:
    """Tensors and their containers, and those of numbers that the rule may have been given."""
    return any(word in str(value.type()) for word in ("Tensor", "Dict", "__torch__", "Any")) or (
        name_of(value.node()) == "GetAttr" and value.type().kind() == "ListType"
    )


def is_same(a: torch.Value, b: torch.Value) -> bool:
    """Whether they are one value, or the same lookup written twice."""
    first, second = a.node(), b.node()
    if a == b or first.kind() != second.kind():
        return a == b
    if name_of(first) == "Constant":
        return not is_tensor(a) and constant_of(a) == constant_of(b)
    is_lookup = name_of(first) == "__getitem__" or (
        name_of(first) == "GetAttr" and first.s("name") == second.s("name")
    )
    return is_lookup and all(map(is_same, first.inputs(), second.inputs()))


def _changed(node: torch.Node) -> Iterator[tuple[torch.Value, bool]]:
    """The arguments that it changes, and for each whether it writes tensors or rearranges a container."""
    if name_of(node) == "SetAttr":
        yield node.inputsAt(0), False
    elif schema := schema_of(node):
        for value, argument in zip(node.inputs(), schema.arguments, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                yield value, str(argument.type) in ("Tensor", "List[Tensor]", "Optional[Tensor]")


def written_by(node: torch.Node) -> list[torch.Value]:
    """The tensors, and the lists of tensors, whose elements it writes."""
    return [value for value, elements in _changed(node) if elements]


def rearranged_by(node: torch.Node) -> list[torch.Value]:
    """The containers and objects that it adds to, takes from or assigns in."""
    return [value for value, elements in _changed(node) if not elements]


def _viewed(node: torch.Node, schema: torch.FunctionSchema) -> list[torch.Value]:
    """The arguments whose memory its results may have."""
    name, inputs = name_of(node), list(node.inputs())
    if name == "to":
        given = {each.name: constant_of(value) for each, value in zip(schema.arguments, inputs, strict=False)}
        # A rule's tensors are float32 or float64, so any other dtype makes a copy.
        return [] if given.get("copy") or given.get("dtype") not in (None, _FLOAT32, _FLOAT64) else inputs[:1]
    if name == "einsum":
        operands = inputs[1].node()
        return [] if operands.kind() == "prim::ListConstruct" and operands.inputsSize() > 1 else inputs[1:2]
    return inputs[:1] if name in _HIDDEN_VIEWS or any(each.alias_info for each in schema.returns) else []


class Aliases:
    """It ignores order: a container may hold at any time whatever is ever put into it."""

    def __init__(self, graph: torch.Graph, inputs: list[Thing]) -> None:
        self.things: defaultdict[int, set[Thing]] = defaultdict(set)
        self.made: dict[tuple[int, bool], Thing] = {}
        for value, thing in zip(graph.inputs(), inputs, strict=True):
            self.of(value).add(thing)
        self.grew = True
        while self.grew:
            self.grew = False
            self._block(graph)

    def of(self, value: torch.Value) -> set[Thing]:
        return self.things[value.unique()]

    def tensors(self, value: torch.Value) -> set[Thing]:
        """Those that it may be or hold."""
        found = set(self.of(value))
        while more := _items(found) - found:
            found |= more
        return {thing for thing in found if thing.is_tensor}

    def _add(self, known: set[Thing], things: set[Thing]) -> None:
        self.grew |= not things <= known
        known |= things

    def _new(self, value: torch.Value, is_tensor: bool) -> Thing:
        return self.made.setdefault((value.unique(), is_tensor), Thing(is_tensor))

    def _container(self, value: torch.Value, items: Iterable[tuple[object, set[Thing]]]) -> set[Thing]:
        container = self._new(value, False)
        for key, things in items:
            self._add(container.items[key], things)
        return {container}

    def _flow(self, targets: Iterable[torch.Value], sources: Iterable[torch.Value]) -> None:
        for target, source in zip(targets, sources, strict=True):
            self._add(self.of(target), self.of(source))

    def _block(self, block: torch.Graph | torch.Block) -> None:
        for node in block.nodes():
            for inner in node.blocks():
                self._block(inner)
                ends = list(inner.outputs())
                if name_of(node) == "If":
                    self._flow(node.outputs(), ends)
                elif name_of(node) == "Loop":
                    for sources in (list(node.inputs())[2:], ends[1:]):
                        self._flow(list(inner.inputs())[1:], sources)
                        self._flow(node.outputs(), sources)
            for container in rearranged_by(node):
                self._store(node, self.of(container))
            for value in node.outputs() if not list(node.blocks()) else ():
                if _is_followed(value):
                    self._add(self.of(value), self._result(node, value))

    def _store(self, node: torch.Node, containers: set[Thing]) -> None:
        name, inputs = name_of(node), list(node.inputs())
        key: object = ANYWHERE
        if name in ("SetAttr", "_set_item", "setdefault"):
            key, things = node.s("name") if name == "SetAttr" else _key(inputs[1]), self.of(inputs[-1])
        elif name == "append":
            things = self.of(inputs[1])
        elif name == "update":
            for other in self.of(inputs[1]):
                for container in containers:
                    for place, items in list(other.items.items()):
                        self._add(container.items[place], items)
            return
        elif inputs[0].type().kind() == "ListType":  # It may move the items that are there, too.
            things = _items(containers) | (
                self.of(inputs[-1]) if name == "insert" else _items(self.of(inputs[-1]))
            )
        else:
            return
        for container in containers:
            self._add(container.items[key], things)

    def _result(self, node: torch.Node, value: torch.Value) -> set[Thing]:
        name, inputs, schema = name_of(node), list(node.inputs()), schema_of(node)
        given = [self.of(each) for each in inputs]
        if name in _CASTS:
            return given[0]
        if name == "GetAttr":
            return _items(given[0], node.s("name"))
        if name in ("TupleUnpack", "ListUnpack"):
            return _items(given[0], value.offset())
        if name in _LOOKUPS and not is_tensor(inputs[0]):
            return _items(given[0], _key(inputs[1])).union(*given[2:])
        if name in ("ListConstruct", "TupleConstruct"):
            return self._container(value, enumerate(given))
        if name == "DictConstruct":
            return self._container(value, zip(map(_key, inputs[::2]), given[1::2], strict=True))
        if name == "items":
            pair = self.made.setdefault((-1 - value.unique(), False), Thing(False))
            self._add(pair.items[1], _items(given[0]))
            return self._container(value, [(ANYWHERE, {pair})])
        if name in ("copy", "list") and not is_tensor(inputs[0]):
            return self._container(value, [pair for each in given[0] for pair in each.items.items()])
        if changed := [each for each, _ in _changed(node)]:
            return self.of(changed[min(value.offset(), len(changed) - 1)])
        if name in ("Uninitialized", "CreateObject"):
            return self._container(value, [])
        if schema and any("Tensor" in str(result.type) for result in schema.returns):
            things = {tensor for each in _viewed(node, schema) for tensor in self.tensors(each)}
        elif schema:  # It builds a list from others, as a slice does.
            return self._container(value, [(ANYWHERE, _items(set().union(*given)))])
        else:  # A constant, or a call into Python.
            things = {tensor for each in inputs for tensor in self.tensors(each)}
        things = things or {self._new(value, True)}
        is_one = is_tensor(value) or str(value.type()) == "Optional[Tensor]"
        return things if is_one else self._container(value, [(ANYWHERE, things)])
