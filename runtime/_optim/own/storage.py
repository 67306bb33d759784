"""Tells from a rule's graphs which entries of state need more care than `state_dtype` gives by default.

An entry that is divided by must never round to zero, so it takes unsigned codes if it cannot be negative, and
otherwise stays wide. So do copies of the weights. Every doubt ends in "wide", which costs only memory.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from scriptoptim._native.graphs import all_nodes, constant_of, schema_of
from scriptoptim._native.operators import SYNONYMS, TESTS
from scriptoptim._optim.own.aliases import Aliases, Thing, is_same, name_of, written_by

_REDUCTIONS = {
    *("sum", "mean", "norm", "linalg_vector_norm", "linalg_norm", "amax", "amin", "var", "std", "median"),
    *("dot", "any", "all", "count_nonzero", "cosine_similarity", "quantile"),
}
# Their results do not follow the size of their arguments' elements.
_OPAQUE = {
    *(*TESTS, "sign", "zeros_like", "ones_like", "full_like", "empty_like", "rand_like", "randn_like"),
    *("new_zeros", "new_ones", "new_full", "new_empty"),
}
# The place of the argument that is divided by, or near whose zero the result is as steep.
_DIVISORS = {"div": 1, "addcdiv": 2, "atan2": 1, "reciprocal": 0, "rsqrt": 0, "log": 0, "log2": 0, "log10": 0}
_NEVER_NEGATIVE = {
    *TESTS,
    *("abs", "square", "sqrt", "rsqrt", "exp", "sigmoid", "relu", "norm", "linalg_vector_norm", "var", "std"),
    *("zero", "zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones"),
}
_KEEPS_SIGN = {
    *("add", "div", "lerp", "reciprocal", "addcdiv", "sum", "mean", "amax", "clone", "to", "where"),
    *("min", "minimum", "clamp", "clamp_max", "masked_fill", "Float", "Int", "item", "FloatImplicit"),
}
_END = 2**62  # A time after every operation.
# The place of the one argument that decides the sign.
_SIGN_OF = {"pow": 0, "copy": 1, "fill": 1, "full": 1, "full_like": 1, "new_full": 2}


class _Operation(NamedTuple):
    name: str  # The same for an operator's in-place and foreach forms.
    args: list[torch.Value]
    time: int
    is_conditional: bool


class Marks(NamedTuple):
    weights: set[str]
    never_negative: set[str]
    cancelling: set[str]


def _is_conditional(node: torch.Node) -> bool:
    owner = node.owningBlock().owningNode()
    return owner is not None and (owner.kind() == "prim::If" or _is_conditional(owner))


class History:
    """The operations that make or write each tensor of a graph, in order."""

    def __init__(self, graph: torch.Graph, aliases: Aliases) -> None:
        self.tensors = aliases.tensors
        self.operations: list[_Operation] = []
        self.writers: defaultdict[Thing, list[_Operation]] = defaultdict(list)
        for time, node in enumerate(filter(schema_of, all_nodes(graph))):
            name = name_of(node).removeprefix("_foreach_")
            name = name if name.endswith("__") else name.removesuffix("_")
            operation = _Operation(SYNONYMS.get(name, name), [*node.inputs()], time, _is_conditional(node))
            self.operations.append(operation)
            made = (aliases.made.get((value.unique(), True)) for value in node.outputs())
            written = (tensor for value in written_by(node) for tensor in aliases.tensors(value))
            for tensor in filter(None, (*made, *written)):
                self.writers[tensor].append(operation)

    def last(self, tensor: Thing, time: int) -> _Operation | None:
        """An operation in place has the tensor among its arguments, which leads on to the earlier ones."""
        return next((each for each in reversed(self.writers[tensor]) if each.time < time), None)

    def trace(
        self, value: torch.Value, time: int, follows: Callable[[_Operation], bool]
    ) -> tuple[set[Thing], list[_Operation]]:
        """The parameter, the gradient and the state that it comes from, and the operations between."""
        sources, passed, waiting = set(), {}, [(value, time)]
        while waiting:
            value, time = waiting.pop()
            for tensor in self.tensors(value):
                if tensor.role:
                    sources.add(tensor)
                elif (made := self.last(tensor, time)) and made.time not in passed and follows(made):
                    passed[made.time] = made
                    waiting += [(arg, made.time) for arg in made.args]
        return sources, list(passed.values())

    def feeding(self, entry: Thing, follows: Callable[[_Operation], bool]) -> set[Thing]:
        """What is written to an entry of state."""
        args = ((arg, each.time) for each in filter(follows, self.writers[entry]) for arg in each.args)
        return {source for arg, time in args for source in self.trace(arg, time, follows)[0]}

    def reduces(self, operation: _Operation) -> bool:
        tensors = [arg for arg in operation.args if self.tensors(arg)]
        return operation.name in _REDUCTIONS or (operation.name in ("max", "min") and len(tensors) == 1)

    def is_elementwise(self, operation: _Operation) -> bool:
        return operation.name not in _OPAQUE and not self.reduces(operation)

    def scales(self, operation: _Operation) -> bool:
        """Whether it is a tensor times or over a number that is not negative."""
        numbers = operation.args[1:]
        return operation.name in ("clone", "mul", "div") and all(
            not self.tensors(number) and _Signs(self, set()).holds(number, operation.time)
            for number in numbers
        )


class _Signs:
    """Proves values not negative, if these entries of state are not, nor any option or `1 - beta`."""

    def __init__(self, data: History, assumed: set[Thing]) -> None:
        self.data, self.assumed = data, assumed
        self.known: dict[int, bool] = {}

    def holds(self, value: torch.Value, time: int) -> bool:
        if tensors := self.data.tensors(value):
            return all(
                tensor in self.assumed if tensor.role else self.of_result(self.data.last(tensor, time))
                for tensor in tensors
            )
        node = value.node()
        match name_of(node), list(node.inputs()):
            case "Constant", _:
                return not (isinstance(number := constant_of(value), int | float) and number < 0)
            case "If", _:
                return all(self.holds([*block.outputs()][value.offset()], time) for block in node.blocks())
            case "sub", [first, _]:
                return bool(constant_of(first) == 1)
            case "__getitem__", [container, _]:
                return container.node().kind() == "prim::Param"  # The options.
            case "pow", [base, _]:
                return self.holds(base, time)
            case name, args if name in (*_KEEPS_SIGN, "mul", "max", "sqrt"):
                return all(self.holds(arg, time) for arg in args)
        return name_of(node) in ("GetAttr", "exp", "abs", "numel", "size", "dtype", "device")

    def of_result(self, operation: _Operation | None) -> bool:
        if operation is None:
            return False
        if operation.time not in self.known:
            self.known[operation.time] = self._proves(operation.name, operation.args, operation.time)
        return self.known[operation.time]

    def _proves(self, name: str, args: list[torch.Value], time: int) -> bool:
        if name in _NEVER_NEGATIVE or (name == "pow" and constant_of(args[1]) in (2, 4)):
            return True
        if name in ("mul", "addcmul"):
            added, factors = (args[:1], args[1:]) if name == "addcmul" else ([], args)
            return all(self.holds(value, at) for value, at in self._unpaired(factors, time)) and all(
                self.holds(value, time) for value in added
            )
        if name in _SIGN_OF:
            return self.holds(args[_SIGN_OF[name]], time)
        if name in ("max", "maximum", "clamp_min") and len(args) > 1 and self.data.tensors(args[1]):
            return self.holds(args[0], time) or self.holds(args[1], time)
        return name in (*_KEEPS_SIGN, "max", "clamp_min") and all(self.holds(arg, time) for arg in args)

    def _factors(self, values: list[torch.Value], time: int) -> Iterator[tuple[torch.Value, int]]:
        for value in values:
            made = [self.data.last(tensor, time) for tensor in self.data.tensors(value)]
            if name_of(value.node()) == "mul" and len(made) == 1 and made[0] and made[0].name == "mul":
                yield from self._factors(made[0].args, made[0].time)
            else:
                yield value, time

    def _unpaired(self, values: list[torch.Value], time: int) -> list[tuple[torch.Value, int]]:
        """The factors of a product, less those that come twice, as `g` does in `0.1 * g * g`."""
        left: list[tuple[torch.Value, int]] = []
        for value, at in self._factors(values, time):
            twins = [i for i, (other, _) in enumerate(left) if is_same(value, other)]
            if twins:
                del left[twins[0]]
            else:
                left.append((value, at))
        return left


def _divisor(operation: _Operation) -> torch.Value | None:
    if operation.name == "pow":
        exponent = constant_of(operation.args[1])
        return None if isinstance(exponent, int | float) and exponent > 0 else operation.args[0]
    return operation.args[_DIVISORS[operation.name]] if operation.name in _DIVISORS else None


def _is_root(operation: _Operation) -> bool:
    is_power = operation.name == "pow" and constant_of(operation.args[1]) in (0.5, -0.5, 0.25, -0.25)
    return is_power or operation.name in ("sqrt", "rsqrt")


def _state(things: Iterable[Thing]) -> set[Thing]:
    return {thing for thing in things if thing.role == "state"}


def _negates(number: torch.Value) -> bool:
    name, constant = name_of(number.node()), constant_of(number)
    if name in ("mul", "div"):
        return any(map(_negates, number.node().inputs()))
    return name == "neg" or (isinstance(constant, int | float) and constant < 0)


def _subtracts(operation: _Operation) -> bool:
    has_sign = operation.name in ("add", "addcmul", "addcdiv", "mul") and any(map(_negates, operation.args))
    return has_sign or operation.name in ("sub", "rsub", "neg")


def _never_negative(init: History, first: dict[str, set[Thing]], update: History) -> set[Thing]:
    """The entries that are written, and that start and stay not negative."""

    def starts_so(entry: Thing) -> bool:
        made = (init.last(tensor, _END) for tensor in first.get(entry.key, ()))
        return all(map(_Signs(init, set()).of_result, made))

    # A negative entry whose root is always taken would be NaN in any format.
    roots = (each for each in update.operations if _is_root(each) and not each.is_conditional)
    rooted = _state(
        entry for each in roots for entry in update.trace(each.args[0], each.time, update.scales)[0]
    )
    found = rooted | set(filter(starts_so, _state(update.writers)))
    while True:
        signs = _Signs(update, found)
        unproven = {entry for entry in found - rooted if not all(map(signs.of_result, update.writers[entry]))}
        if not unproven:
            return found
        found = found - unproven


def _weights(init: History, first: dict[str, set[Thing]], update: History) -> set[str]:
    """The entries that start from the parameter's elements, or that take in those and nothing else."""

    def is_from_param(tensor: Thing) -> bool:
        made = init.last(tensor, _END)
        if made is None or not init.is_elementwise(made):
            return tensor.role == "params"
        return any(init.trace(arg, made.time, init.is_elementwise)[0] for arg in made.args)

    found = {key for key, tensors in first.items() if any(map(is_from_param, tensors))}
    for entry in _state(update.writers):
        if {source.role for source in update.feeding(entry, update.is_elementwise) - {entry}} == {"params"}:
            found.add(entry.key)
    return found


def infer_marks(init: History, first: dict[str, set[Thing]], update: History) -> Marks:
    """`first` has the tensors that `init` may return for each entry."""
    divisors: set[Thing] = set()
    under_roots: set[Thing] = set()
    cancelling: set[Thing] = set()
    for operation in update.operations:
        if _is_root(operation):
            under_roots |= _state(update.trace(operation.args[0], operation.time, update.is_elementwise)[0])
        if (divisor := _divisor(operation)) is not None:
            sources, passed = update.trace(divisor, operation.time, update.is_elementwise)
            divisors |= _state(sources)
            if any(map(_subtracts, passed)):  # Rounded apart, its terms can leave it zero or negative.
                cancelling |= _state(sources)
    for entry in list(divisors):  # As AMSGrad's second moment goes into its maximum.
        divisors |= _state(update.feeding(entry, lambda each: each.name in ("copy", "max", "maximum")))
    positive = _never_negative(init, first, update)
    weights = _weights(init, first, update) | {entry.key for entry in cancelling | (divisors - positive)}
    unsigned = {entry.key for entry in (divisors | under_roots) & positive} - weights
    return Marks(weights, unsigned, {entry.key for entry in cancelling})
