"""What operators on one tensor come to in a program: arithmetic, views, reductions and new tensors."""

import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from scriptoptim._native import operators, shapes
from scriptoptim._native.builder import OWN, SHARED, Builder, Cell, Choice
from scriptoptim._native.program import Node, Type
from scriptoptim._native.shapes import Dim, Shape, axes_of, merged

# In script a dtype is a number.
_FLOAT32, _FLOAT64, _BOOL = 6, 7, 11
_STRIDED = 0
# The dimension that `torch.stack` makes of one number for each tensor of the batch.
STACKED: Shape = ((-1,),)

_ALIASES = ("detach", "data", "alias", "resolve_conj", "conj")
_FILLS = {"zeros": 0.0, "empty": 0.0, "ones": 1.0, "full": "fill_value"}
_NORMS = ("norm", "linalg_vector_norm", "linalg_norm", "frobenius_norm")
_EXTREMES = ("amax", "amin", "max", "min")
_REDUCTIONS = (*_NORMS, *_EXTREMES, "sum", "mean", "any", "all", "var", "std")
# These copy a tensor whose elements do not lie in order.
_COPYING = ("contiguous", "flatten", "reshape", "reshape_as")
# What `max` and `min` over a dimension give besides the values. No operator takes it.
_INDICES = object()


@dataclass(frozen=True)
class Value:
    """A tensor as the rule holds it. Its views have the same cell. A mask holds ones and zeros."""

    cell: Cell | Choice
    shape: Shape
    mask: bool = False
    # Whether torch may hold it as integers, which a kernel does not: a count, say.
    integer: bool = False

    @property
    def rounds(self) -> bool:
        """Whether a number that is written to it may not stay as it is."""
        return self.mask or self.integer


class Unsupported(Exception):
    """The operator, or this use of it."""


@functools.cache
def is_pointwise(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    # `max` of one tensor reduces, though that of two does not.
    unary = [op for op in overloads if [str(arg.type) for arg in op._schema.arguments] == ["Tensor"]]
    tags = {tag for op in unary or overloads for tag in op.tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def known(value: Any) -> Any:
    if not (isinstance(value, Node) and value.op == "constant"):
        raise Unsupported
    return value.value


def _dim(tensor: Value, dim: Any, extra: int = 0) -> int:
    count = max(1, len(tensor.shape) + extra)
    if not -count <= known(dim) < count:
        raise Unsupported
    return int(known(dim) % count)


def _dim_of_length(length: Any) -> Dim:
    if isinstance(length, Node) and length.op == "size":
        return tuple(sorted(length.span))
    if known(length) != 1:
        raise Unsupported
    return ()


class Tensors(Builder):
    def __init__(self, rank: int) -> None:
        super().__init__(rank)
        # Whether what is made now is one tensor's own, and not the whole batch's.
        self.for_each = False
        self.needs_rank = self.needs_contiguous = self.needs_floats = False

    def new(self, node: Node, shape: Shape, mask: bool = False, integer: bool = False) -> Value:
        return Value(self.new_cell(OWN if self.for_each else SHARED, node), shape, mask, integer and not mask)

    def copy_of(self, tensor: Value) -> Value:
        return self.new(self.node_of(tensor), tensor.shape, tensor.mask, tensor.integer)

    def node_of(self, value: Any) -> Node:
        if not isinstance(value, Value | Node):
            raise Unsupported
        return self.read(value.cell) if isinstance(value, Value) else value

    def operators_for(self, shape: Shape) -> Callable[..., Node]:
        return functools.partial(self.on_elements, frozenset() if shape == STACKED else axes_of(shape))

    def call(self, name: str, given: dict[str, Any]) -> Any:
        """`given` has the arguments by their names in the operator's schema, in its order."""
        target = given.pop("out", None)
        if name.startswith("__i") and name.endswith("__"):
            name, target = f"__{name[3:]}", given["self"]
        elif name.endswith("_") and not name.endswith("__"):
            name, target = name[:-1], given["self"]
        name = operators.SYNONYMS.get(name, name)
        kinds = self.fact, self.view, self.conversion, self.creation, self.compound, self.reduction
        for kind in (*kinds, self.arithmetic):
            if (result := kind(name, given)) is not None:
                break
        if target is None:
            return result
        if not isinstance(result, Value) or result.cell == target.cell:
            raise Unsupported
        held = self.read(target.cell)
        whole = target.shape == STACKED or axes_of(target.shape) <= held.axes  # An expanded one is not.
        if (
            not whole
            or shapes.broadcast(target.shape, result.shape) != target.shape
            or target.mask > result.mask
            or target.integer > result.rounds
        ):
            raise Unsupported
        node = self.read(result.cell)
        self.write(target.cell, node if node.axes >= held.axes else self.on_elements(held.axes, "copy", node))
        return target

    def fact(self, name: str, given: dict[str, Any]) -> Any:
        tensor = next(iter(given.values()), None)
        if not isinstance(tensor, Value) or tensor.shape == STACKED:
            return None
        match name:
            case "numel":
                return self.size(axes_of(tensor.shape))
            case "layout":
                return self.constant(_STRIDED)
            case "dtype" if not tensor.integer:
                return self.constant(_BOOL) if tensor.mask else self.input("dtype", Type.INT)
            case "device":
                return "device"
            case "is_complex" | "is_sparse":
                return self.constant(False)
            case "is_same_size" if given["other"].shape == tensor.shape:
                return self.constant(True)
            case "dim":
                self.needs_rank = True
                return self.constant(len(tensor.shape))
            case "size" | "len":
                self.needs_rank = True
                sizes = [self.size(frozenset(dim)) for dim in tensor.shape]
                if name == "size" and "dim" not in given:
                    return sizes
                if not sizes:
                    raise Unsupported
                return sizes[_dim(tensor, given.get("dim", self.constant(0)))]
            case "item" | "Float" | "FloatImplicit" | "ScalarImplicit" | "Int" | "Bool" | "is_nonzero":
                if axes_of(tensor.shape):
                    raise Unsupported
                node = self.node_of(tensor)
                node = self.reduce("sum", node, node.axes, frozenset())
                if name in ("Bool", "is_nonzero"):
                    return self.add("aten::Bool", Type.BOOL, node)
                return self.add("aten::Int", Type.INT, node) if name == "Int" else node
        return None

    def view(self, name: str, given: dict[str, Any]) -> Value | None:
        tensor = next(iter(given.values()), None)
        if not isinstance(tensor, Value):
            return None
        if name in _ALIASES:
            return tensor
        old = shape = tensor.shape
        rest = list(given.values())[1:]
        match name, rest:
            case "contiguous", _:
                pass
            case "flatten", [first, last]:
                first, last = _dim(tensor, first), _dim(tensor, last) + 1
                shape = (*old[:first], merged(old[first:last]), *old[last:])
            case "view_as" | "reshape_as" | "expand_as", [Value() as other]:
                shape = other.shape
            case "expand" | "broadcast_to", [list(lengths), *_]:
                padded = ((),) * (len(lengths) - len(old)) + old
                shape = tuple(
                    dim if n.op == "constant" and n.value == -1 else _dim_of_length(n)
                    for n, dim in zip(lengths, padded, strict=False)
                )
            case "view" | "reshape", [list(lengths)]:
                dims = [None if n.op == "constant" and n.value == -1 else _dim_of_length(n) for n in lengths]
                others = tuple(axis for axis in merged(old) if axis not in merged(filter(None, dims)))
                shape = tuple(others if dim is None else dim for dim in dims)
            case "unsqueeze", [dim]:
                shape = (*old[: _dim(tensor, dim, 1)], (), *old[_dim(tensor, dim, 1) :])
            case "squeeze", [Node() as dim] if old and old[_dim(tensor, dim)] == ():
                shape = (*old[: _dim(tensor, dim)], *old[_dim(tensor, dim) + 1 :])
            case "squeeze", [] if not axes_of(old):  # Any of the parameter's lengths might be 1 too.
                shape = ()
            case "slice", [_, None, None, step] if known(step) == 1:
                pass
            case _:
                return None
        expands = name in ("expand", "expand_as", "broadcast_to")
        fits = shapes.broadcast(old, shape) == shape if expands else merged(shape) == merged(old)
        if not fits or old == STACKED:
            raise Unsupported
        self.needs_rank = True
        self.needs_contiguous |= name in (*_COPYING, "view", "view_as")
        if name in _COPYING and not axes_of(old) <= self.node_of(tensor).axes:
            raise Unsupported  # Whether an expanded tensor is copied depends on its lengths.
        return replace(tensor, shape=shape)

    def converted(self, tensor: Value, dtype: Any) -> Value:
        """A rule's tensors have one dtype, so to convert one is mostly to get that very tensor."""
        if dtype is None:
            return tensor
        if isinstance(dtype, Node) and dtype.op != "dtype":
            if known(dtype) == _BOOL:
                return tensor if tensor.mask else self.arithmetic("ne", {"a": tensor, "b": self.constant(0)})
            a_number = not self.node_of(tensor).axes  # Those are computed in float64.
            if known(dtype) != _FLOAT32 and not (known(dtype) == _FLOAT64 and a_number):
                raise Unsupported
            if known(dtype) == _FLOAT64:
                return self.new(self.node_of(tensor), tensor.shape)
            self.needs_floats |= not tensor.rounds
        return self.new(self.node_of(tensor), tensor.shape) if tensor.rounds else tensor

    def conversion(self, name: str, given: dict[str, Any]) -> Value | None:
        if name not in ("to", "type_as", "clone"):
            return None
        tensor, other = given["self"], given.get("other")
        if not isinstance(tensor, Value) or given.get("device") not in (None, "device"):
            raise Unsupported
        tensor = self.converted(tensor, self.call("dtype", {"a": other}) if other else given.get("dtype"))
        copies = name == "clone" or ("copy" in given and known(given["copy"]))
        return self.copy_of(tensor) if copies else tensor

    def creation(self, name: str, given: dict[str, Any]) -> Value | None:
        like: Any = given.get("self")
        dtype = given.get("dtype")
        shape: Shape
        if name in ("tensor", "scalar_tensor", "as_tensor"):
            fill, shape = next(iter(given.values())), ()
        elif (kind := name.removeprefix("new_").removesuffix("_like")) in _FILLS:
            fill = given.get(str(_FILLS[kind]), _FILLS[kind])
            shape = like.shape if name.endswith("_like") else tuple(map(_dim_of_length, given["size"]))
        else:
            return None
        fill = self.constant(fill) if isinstance(fill, float) else fill
        # Without a dtype, an int or a bool makes a tensor that rounds what is written to it.
        floating = dtype is not None or (isinstance(fill, Node) and fill.type is Type.FLOAT and not like)
        if not isinstance(fill, Node) or not (floating or (like and not like.rounds)):
            raise Unsupported
        if shapes.broadcast(shape) != shape or shape == STACKED:
            raise Unsupported
        axes = axes_of(shape) | (self.node_of(like).axes if name.endswith("_like") else frozenset())
        return self.converted(self.new(self.on_elements(axes, "copy", fill), shape), dtype)

    def compound(self, name: str, given: dict[str, Any]) -> Any:
        """Operators that come to several others."""

        def of(name: str, tensor: Value, *args: Any, **named: Any) -> Any:
            return self.call(name, {"self": tensor, **{str(i): arg for i, arg in enumerate(args)}, **named})

        match name, list(given.values()):
            case "dot" | "vdot" | "inner", [Value(shape=[_]) as a, Value(shape=[_]) as b]:
                return of("sum", of("mul", a, b))
            case "count_nonzero", [tensor, dim]:
                return of("sum", of("ne", tensor, self.constant(0)), dim=dim)
            case "cosine_similarity", [a, b, dim, eps] if a.shape == b.shape:
                keep = self.constant(True)
                a, b = (
                    of("div", x, of("clamp_min", of("norm", x, dim=dim, keepdim=keep), eps)) for x in (a, b)
                )
                return of("sum", of("mul", a, b), dim=dim)
            case "index_put", [tensor, [Value(mask=True) as mask], Value(shape=()) as value, accumulates]:
                if mask.shape == tensor.shape and not known(accumulates):
                    return of("masked_fill", tensor, mask, value)
            case "nan_to_num", [Value(rounds=False) as tensor, nan, above, below]:
                x, op = self.node_of(tensor), self.operators_for(tensor.shape)
                if x.axes:  # Only among doubles is the largest double finite.
                    doubles = op("lt", op("copy", sys.float_info.max), math.inf)
                else:
                    doubles = op("eq", self.input("dtype", Type.INT), _FLOAT64)
                most = op("where", doubles, sys.float_info.max, torch.finfo(torch.float32).max)
                node = op("where", op("eq", x, math.inf), above or most, x)
                node = op("where", op("eq", x, -math.inf), below or op("neg", most), node)
                return self.new(op("where", op("ne", x, x), nan or 0.0, node), tensor.shape)
        return None

    def reduction(self, name: str, given: dict[str, Any]) -> Any:
        if name not in _REDUCTIONS or "other" in given:
            return None
        tensor, dims = given["self"], given.get("dim")
        if not isinstance(tensor, Value):
            raise Unsupported
        tensor = self.converted(tensor, given.get("dtype"))
        dims = [dims] if isinstance(dims, Node) else dims
        if dims == [] and name in ("any", "all"):  # For these alone, no dimension does not mean all.
            raise Unsupported
        chosen = {_dim(tensor, dim) for dim in dims} if dims else set(range(len(tensor.shape)))
        keep = "keepdim" in given and known(given["keepdim"])
        self.needs_rank |= bool(dims or keep)
        shape = tuple(
            () if i in chosen else dim for i, dim in enumerate(tensor.shape) if keep or i not in chosen
        )
        order = given.get("ord", given.get("p"))
        if name == "linalg_norm" and order is not None and len(chosen) != 1:  # A matrix norm.
            raise Unsupported
        self.needs_rank |= name == "linalg_norm" and order is not None
        unbiased = name in ("var", "std") and known(
            given.get("unbiased") or given.get("correction") or self.constant(1)
        )
        node = self.reduced(name, tensor, axes_of(shape), 2 if order is None else known(order), unbiased)
        mask = name in ("any", "all") or (tensor.mask and name in _EXTREMES)
        result = self.new(node, shape, mask, tensor.rounds and name in ("sum", *_EXTREMES))
        return [result, _INDICES] if name in ("max", "min") and dims else result

    def reduced(self, name: str, tensor: Value, kept: shapes.Axes, order: float, correction: float) -> Node:
        x, inner = self.node_of(tensor), self.operators_for(tensor.shape)
        outer, span = functools.partial(self.on_elements, kept), axes_of(tensor.shape) | x.axes
        stacked = tensor.shape == STACKED

        def over(kind: str, node: Node) -> Node:
            return self.gather(kind, node) if stacked else self.reduce(kind, node, span, kept)

        def least(node: Node) -> Node:
            return outer("neg", over("max", inner("neg", node)))

        count = over("sum", self.constant(1.0)) if stacked else self.size(axes_of(tensor.shape) - kept)
        match name:
            case "sum":
                return over("sum", x)
            case "mean":
                return outer("div", over("sum", x), count)
            case "amax" | "max" | "any":
                return over("max", inner("ne", x, 0.0) if name == "any" else x)
            case "amin" | "min" | "all":
                return least(inner("ne", x, 0.0) if name == "all" else x)
            case "var" | "std":
                apart = inner("sub", x, outer("div", over("sum", x), count))
                freedom = outer("at_least", outer("sub", count, correction), 0.0)
                variance = outer("div", over("sum", inner("mul", apart, apart)), freedom)
                return variance if name == "var" else outer("sqrt", variance)
        if order == 2:
            return outer("sqrt", over("sum", inner("mul", x, x)))
        if math.isinf(order):
            return over("max", inner("abs", x)) if order > 0 else least(inner("abs", x))
        if order in (0, 1):
            return over("sum", inner("abs", x) if order else inner("ne", x, 0.0))
        return outer("pow", over("sum", inner("pow", inner("abs", x), float(order))), 1 / order)

    def arithmetic(self, name: str, given: dict[str, Any]) -> Value:
        if given.pop("rounding_mode", None) is not None:
            raise Unsupported
        values = list(given.values())
        if name in ("outer", "matmul", "mm"):
            name, values = "mul", self.factors(name, *values)
        tensors = [value for value in values if isinstance(value, Value)]
        shape = shapes.broadcast(*(tensor.shape for tensor in tensors))
        if shape is None or not tensors or (-1 in axes_of(shape) and shape != STACKED):
            raise Unsupported
        operands = tensors[1:] if name == "where" else tensors
        masks = all(tensor.mask for tensor in operands)
        if (name in operators.ON_MASKS and not masks) or (name == "add" and masks and len(tensors) > 1):
            raise Unsupported
        if name in ("fill", "masked_fill") and tensors[0].rounds:
            raise Unsupported
        op, args = self.operators_for(shape), [value and self.node_of(value) for value in values]
        if name == "clamp":
            node = args[0]
            for bound, kind in zip(args[1:], ("clamp_min", "clamp_max"), strict=True):
                if bound is not None:
                    node = operators.COMPOSITE[kind, 2](op, node, bound)
        elif None in args:
            raise Unsupported
        elif name == "lerp" and isinstance(values[-1], Node):
            node = self.lerp(op, *args)
        elif name == "pow" and args[1].op == "constant" and args[1].value in operators.POWERS:
            node = operators.POWERS[args[1].value](op, args[0])
        elif name in ("add", "sub", "rsub") and args[2:] and args[2].op == "constant" and args[2].value == 1:
            node = op("sub", args[1], args[0]) if name == "rsub" else op(name, *args[:2])
        elif (name, len(args)) in operators.COMPOSITE:
            node = operators.COMPOSITE[name, len(args)](op, *args)
        elif is_pointwise(name) or name in (*operators.TESTS, "where"):
            node = op(name, *args)
        else:
            raise Unsupported
        keeps_masks = (
            name in ("mul", "where", "maximum", "minimum", "max", "min", "copy") and len(operands) > 1
        )
        floats = name in operators.TO_FLOATS or any(
            isinstance(v, Node) and v.type is Type.FLOAT for v in values
        )
        integer = not floats and all(tensor.rounds for tensor in operands)
        return self.new(node, shape, name in operators.TESTS or (masks and keeps_masks), integer)

    def factors(self, name: str, a: Value, b: Value) -> list[Value]:
        """A column times a row, which is the one product of matrices that needs no sum."""
        self.needs_rank = True
        if name == "outer" and len(a.shape) == len(b.shape) == 1:
            return [replace(a, shape=(*a.shape, ())), b]
        if name == "outer" or min(len(a.shape), len(b.shape)) < 2 or a.shape[-1] or b.shape[-2]:
            raise Unsupported
        return [a, b]

    def lerp(self, op: Callable[..., Node], start: Node, end: Node, weight: Node) -> Node:
        """As torch's, exact at both ends. With one weight, which end to go from is decided once."""
        near = self.add("aten::lt", Type.BOOL, self.add("prim::abs", Type.FLOAT, weight), 0.5)
        distance = op("sub", end, start)
        from_end = op("fma", op("sub", weight, 1.0), distance, end)
        return self.select(near, op("fma", weight, distance, start), from_end)
