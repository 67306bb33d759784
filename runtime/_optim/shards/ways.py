"""How a rule steps a shard: alone, in rounds that add up partial results, or on the whole tensor."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from scriptoptim._native.errors import NoKernel
from scriptoptim._native.forms import Forms, forms_of
from scriptoptim._native.rounds import Rounds, rounds_of
from scriptoptim._native.shapes import Axes
from scriptoptim._optim.engines import template_of
from scriptoptim._optim.shards.spreads import cut_dim, hops
from scriptoptim._optim.spec import Spec
from scriptoptim.scripted.batch import is_elementwise


class Way(NamedTuple):
    # None if one rank must have the whole tensor.
    rounds: Rounds | None
    # `Shard.axes`, and the parameter's axes that each entry with another shape varies along.
    dims: dict[str, list[int]]
    axes: dict[str, Axes]

    @property
    def is_alone(self) -> bool:
        return self.rounds is not None and not self.rounds.sources


_ALONE, _WHOLE = Way(Rounds((), (), ()), {}, {}), Way(None, {}, {})


def check(spec: Spec, params: list[Tensor], first: int) -> None:
    traits, seen = template_of(spec).traits, set()
    for index, param in enumerate(params, first):
        if not isinstance(param, DTensor):
            continue
        if spec.search is not None or traits.reach == "batch":
            raise ValueError(
                f"{traits.name} needs all its tensors whole at once, but parameter {index} is a DTensor, "
                "and no rank may hold the whole model"
            )
        if any(placement.is_partial() for placement in param.placements):
            raise ValueError(
                f"parameter {index} is a DTensor with a partial placement, which cannot be stepped"
            )
        if not is_elementwise(traits):
            if id(param) in seen:
                raise ValueError(f"parameter {index} is a DTensor that is listed twice: list it once")
            seen.add(id(param))
            hops(param.device_mesh, param.placements)


@functools.cache
def _forms(spec: Spec) -> Forms | None:
    try:
        return forms_of(template_of(spec).part.module)
    except NoKernel:
        return None


@functools.cache
def _way(spec: Spec, rank: int, sharded: Axes, has_single: bool, doubles: bool) -> Way:
    """`has_single` says whether a sharded axis has length 1."""
    traits, forms = template_of(spec).traits, _forms(spec)
    if forms is None or forms.measure or not (forms.universal or rank in forms.programs):
        return _WHOLE
    program = next(iter(forms.programs.values())) if forms.universal else forms.programs[rank]
    shapes = {key: stream.shape for key, stream in program.state.items() if stream.shape is not None}
    is_merged = any(len(dim) > 1 and sharded.intersection(dim) for shape in shapes.values() for dim in shape)
    # With one row, a sum for each column has the parameter's shape, and is cut like it.
    if is_merged or (has_single and any(shapes.values())) or (doubles and program.needs_floats):
        return _WHOLE
    scalars = dict(zip(traits.scalar_names[1:], traits.scalar_starts[1:], strict=True))
    try:
        rounds = rounds_of(program, program.grad.axes if forms.universal and sharded else sharded, scalars)
    except NoKernel:
        return _WHOLE
    if forms.universal:  # Its axes are those of any tensor.
        every = frozenset(range(rank))
        totals = tuple(total._replace(over=every) for total in rounds.totals)
        rounds = rounds._replace(totals=totals, sizes=(every,) * len(rounds.sizes))
    dims = {key: [dim[0] if len(dim) == 1 else -1 for dim in shape] for key, shape in shapes.items()}
    return Way(rounds, dims, {key: program.state[key].load.axes for key in shapes})


def usual_rounds(spec: Spec) -> list[str]:
    """The rules of the rounds for tensors of up to four dimensions that are cut as FSDP2 cuts them."""
    traits = template_of(spec).traits
    if is_elementwise(traits) or traits.reach == "batch" or spec.search is not None:
        return []
    ways = (_way(spec, rank, frozenset({0}), False, False) for rank in range(1, 5))
    return list(dict.fromkeys(source for way in ways if way.rounds for source in way.rounds.sources))


def way_of(spec: Spec, param: Tensor) -> Way:
    if not isinstance(param, DTensor) or is_elementwise(template_of(spec).traits):
        return _ALONE
    sharded = frozenset(dim for dim in map(cut_dim, param.placements) if dim is not None)
    has_single = any(param.size(axis) == 1 for axis in sharded)
    return _way(spec, param.dim(), sharded, has_single, param.dtype == torch.float64)
