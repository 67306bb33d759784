"""Shapes in terms of the parameter's, whose lengths a kernel does not know.

A dimension lists the parameter's axes that it runs over, so one of length 1 is empty. A matrix has the shape
((0,), (1,)), its rows' means with `keepdim` ((0,), ()), and flattened it has ((0, 1),). The axes always stand
in their own order, so every tensor's elements lie as the parameter's do.
"""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

Dim = tuple[int, ...]
Shape = tuple[Dim, ...]
Axes = frozenset[int]

# The lengths of a parameter that `init` is tried on. They are primes, so each length of state names its axes.
PROBE = (3, 5, 7, 11, 13)


def of_param(rank: int) -> Shape:
    return tuple((axis,) for axis in range(rank))


def merged(shape: Iterable[Dim]) -> Dim:
    return tuple(axis for dim in shape for axis in dim)


def axes_of(shape: Iterable[Dim]) -> Axes:
    return frozenset(merged(shape))


def _if_in_order(shape: Shape) -> Shape | None:
    return shape if list(merged(shape)) == sorted(axes_of(shape)) else None


def broadcast(*shapes: Shape) -> Shape | None:
    dims = [set(filter(None, column)) or {()} for column in zip_longest(*map(reversed, shapes), fillvalue=())]
    if any(len(choices) > 1 for choices in dims):
        return None
    return _if_in_order(tuple(choices.pop() for choices in reversed(dims)))


def from_probe(lengths: Sequence[int], rank: int) -> Shape | None:
    dims = []
    for length in lengths:
        dims.append(tuple(axis for axis in range(rank) if length % PROBE[axis] == 0))
        for axis in dims[-1]:
            length //= PROBE[axis]
        if length != 1:
            return None
    return _if_in_order(tuple(dims))


def runs(rank: int, all_axes: Iterable[Axes]) -> list[int]:
    """Numbers the stretches of neighbouring axes that nothing tells apart, so that the last is 2."""
    cuts = {axis for axes in all_axes for axis in range(1, rank) if (axis in axes) != (axis - 1 in axes)}
    return [2 - sum(cut > axis for cut in cuts) for axis in range(max(rank, 1))]
