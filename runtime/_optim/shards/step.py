"""The step of an optimizer that has DTensors. Plain tensors beside them are the same on every rank."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from scriptoptim._optim.shards.deputies import Grads, only
from scriptoptim._optim.shards.layout import check_like, shard_of
from scriptoptim._optim.shards.partials import Partials
from scriptoptim._optim.shards.spreads import local
from scriptoptim._optim.shards.ways import way_of
from scriptoptim._optim.shards.wholes import Wholes
from scriptoptim._optim.sync.mirror import Mirror
from scriptoptim.scripted import jit
from scriptoptim.scripted.batch import is_elementwise, needs_other_ranks
from scriptoptim.scripted.parallel.phases import Phases

# For each mesh, its parameters' indices by the number of ranks that hold each element.
Copies = dict[DeviceMesh, dict[int, set[int]]]


def _copies(params: list[Tensor], first: DeviceMesh) -> Copies:
    found: Copies = {}
    for index, param in enumerate(params):
        mesh, copies = first, first.size()
        if isinstance(param, DTensor):
            mesh, sizes = param.device_mesh, zip(param.device_mesh.shape, param.placements, strict=True)
            copies = math.prod(size for size, placement in sizes if placement.is_replicate())
        found.setdefault(mesh, {}).setdefault(copies, set()).add(index)
    return found


def _sum(mesh: DeviceMesh, numbers: Sequence[float]) -> list[float]:
    """Over the whole mesh, replicas included, so that all its ranks get the same bits."""
    total = torch.tensor(numbers, dtype=torch.float64, device=mesh.device_type)
    for group in mesh.get_all_groups() if mesh.get_coordinate() is not None else ():
        dist.all_reduce(total, group=group)
    return total.tolist()


def _columns(rows: Iterable[Sequence[float]], count: int) -> list[float]:
    """Their sums. An empty row stands for zeros."""
    return [sum(column) for column in itertools.zip_longest([0.0] * count, *rows, fillvalue=0.0)]


def _dispute(index: int) -> ValueError:
    return ValueError(f"parameter {index} has a gradient, or its state, on some ranks only")


class _Part:
    def __init__(self, mirror: Mirror, first_mesh: DeviceMesh) -> None:
        self.params, self.traits = mirror.states.view.listing.params, mirror.template.traits
        self.phases = jit.script(Phases(jit.wrap(mirror.editor.engine)))._c
        self.copies, self.adapts = (
            _copies(self.params, first_mesh),
            hasattr(mirror.spec.rule, "_advance_groups"),
        )
        shards = {index: param for index, param in enumerate(self.params) if isinstance(param, DTensor)}
        # Another pipeline stage's, say.
        self.elsewhere = {
            index for index, param in shards.items() if param.device_mesh.get_coordinate() is None
        }
        shards = {index: param for index, param in shards.items() if index not in self.elsewhere}
        ways = {index: way_of(mirror.spec, param) for index, param in shards.items()}
        self.whole = [index for index, way in ways.items() if way.rounds is None]
        staged = {i: shards[i] for i, way in ways.items() if way.rounds is not None and not way.is_alone}
        self.alone = set(range(len(self.params))).difference(self.whole, staged)
        self.total_count = getattr(mirror.spec.rule, "_sums_over_all", 0)
        self.starts_whole = not is_elementwise(self.traits) or self.traits.starts_from_whole
        self.wholes = Wholes(mirror, self.phases, shards)
        self.partials = Partials(mirror, self.phases, staged, len(self.params))

    def first_states(self, indices: list[int]) -> dict[int, dict[str, Tensor]]:
        shards = [index for index in indices if index in self.wholes.params] if self.starts_whole else []
        return self.wholes.first_states(shards)

    def _totals(self, grads: Grads, factor: float) -> list[float]:
        sums = []
        for mesh, by_copies in self.copies.items():
            own = set().union(*by_copies.values())
            terms = self.wholes.totals(
                [i for i in self.whole if i in own and grads[i] is not None], grads, factor
            )
            for copies, indices in by_copies.items():
                terms.append(
                    [term / copies for term in self.phases.totals(only(grads, indices & self.alone), factor)]
                )
            sums.append(_sum(mesh, _columns(terms, self.total_count)))
        return _columns(sums, self.total_count)

    def apply(self, grads: Grads, factor: float, is_under_way: bool) -> tuple[int, int]:
        if self.adapts and not is_under_way:
            self.phases.advance_groups([])
        if self.traits.sums_over_all:
            self.phases.advance_groups(self._totals(grads, factor))
        counts = [self.phases.apply_to(only(grads, self.alone), factor), self.partials.step(grads, factor)]
        whole = [index for index in self.whole if grads[index] is not None]
        counts.append((len(whole), 0) if self.wholes.step(whole, grads, factor) else (0, len(whole)))
        return sum(natively for natively, _ in counts), sum(portably for _, portably in counts)


class ShardedStep:
    def __init__(self, engine: Any, mirrors: list[Mirror], params: list[Tensor]) -> None:
        self.engine, self.mirrors, self.params = engine, mirrors, params
        self.basis = self._basis()
        first = next(param.device_mesh for param in params if isinstance(param, DTensor))
        self.copies = _copies(params, first)
        with torch.inference_mode(False):
            self.parts = [_Part(mirror, first) for mirror in mirrors]
        # To agree would be the only wait for a GPU in an elementwise step.
        self.always_agrees = first.device_type == "cpu" or any(
            needs_other_ranks(part.traits) for part in self.parts
        )

    def _basis(self) -> list[Any]:
        views = [mirror.states.view for mirror in self.mirrors]
        return [(list(map(id, view.listing.params)), view.outlines) for view in views]

    def holds(self) -> bool:
        """Whether the parameters and their memory are still those that it was built for."""
        return self._basis() == self.basis

    def _by_part(self, grads: Grads) -> list[Grads]:
        rest = iter(grads)
        shares = [list(itertools.islice(rest, len(part.params))) for part in self.parts]
        return [
            [None if index in part.elsewhere else grad for index, grad in enumerate(share)]
            for part, share in zip(self.parts, shares, strict=True)
        ]

    def _agree(self, failure: Exception | None, facts: Sequence[int] = ()) -> None:
        """Raises on every rank if one has failed, or if they differ in a fact about some parameter."""
        failed, disputed = float(failure is not None), []
        for mesh, by_copies in self.copies.items():
            indices = sorted(set().union(*by_copies.values())) if facts else []
            own = [facts[index] for index in indices]
            failed, *sums = _sum(mesh, [failed, *own, *(fact**2 for fact in own)])
            count = mesh.size() if mesh.get_coordinate() is not None else 1
            disputed += [
                i for i, a, b in zip(indices, sums, sums[len(own) :], strict=False) if a * a != b * count
            ]
        if failure is not None:
            raise failure
        if failed:
            raise RuntimeError("the step has failed on another rank, whose error names the cause")
        if len(self.copies) > 1 and facts:  # The ranks of other meshes have not seen it.
            self._agree(_dispute(disputed[0]) if disputed else None)
        elif disputed:
            raise _dispute(disputed[0])

    def _check(self, grads: list[Any]) -> list[list[int]]:
        """With no collective. Returns each part's parameters whose state may be lacking."""
        if len(grads) != len(self.params):
            self.engine._measure([None] * len(grads))  # It words the error.
        shards = grads.copy()
        for index, (grad, param) in enumerate(zip(grads, self.params, strict=True)):
            if isinstance(grad, Tensor):
                check_like(grad, param, f"gradient {index}")
                moves = isinstance(grad, DTensor) and grad.placements != param.placements  # type: ignore[attr-defined]
                shards[index] = (
                    torch.empty_like(local(param), dtype=grad.dtype) if moves else shard_of(grad, param)
                )
        return [part.phases.check(own) for part, own in zip(self.parts, self._by_part(shards), strict=True)]

    def _checked(self, grads: list[Any]) -> list[list[int]]:
        if not (self.always_agrees or self.engine._needs_norm()):
            return self._check(grads)
        failure, lacking, facts = None, [], [0] * len(self.params)
        try:
            lacking = self._check(grads)
            facts, first = [int(grad is not None) for grad in grads], 0
            for part, indices in zip(self.parts, lacking, strict=True):
                for index in indices if part.starts_whole else ():
                    facts[first + index] += len(part.phases.room_for_lacking(index))
                first += len(part.params)
        except Exception as error:
            failure = error
        self._agree(failure, facts)
        return lacking

    def _raise_any_failure(self, has_shared_work: bool) -> None:
        """A rule that raises on a whole tensor does so on one rank."""
        failures = [part.wholes.failure for part in self.parts if part.wholes.failure]
        for part in self.parts:
            part.wholes.failure = None
        if has_shared_work:
            self._agree(next(iter(failures), None))

    @torch.no_grad()
    def make_state(self, lacking: list[list[int]]) -> None:
        """For these parameters of each part."""
        made = [part.first_states(indices) for part, indices in zip(self.parts, lacking, strict=True)]
        self._raise_any_failure(any(made))
        for part, indices, entries in zip(self.parts, lacking, made, strict=True):
            if indices:
                part.phases.make_state(indices, entries)

    def _sum_of_squares(self, grads: Grads) -> float:
        total = 0.0
        for mesh, by_copies in self.copies.items():
            own = sum(
                self.engine._measure(only(grads, chosen)) / copies for copies, chosen in by_copies.items()
            )
            total += _sum(mesh, [own])[0]
        return total

    @torch.no_grad()
    def __call__(self, grads: list[Any], grad_scale: float, is_early: bool = False) -> None:
        lacking = self._checked(grads)
        shards = [g if g is None else shard_of(g, param) for g, param in zip(grads, self.params, strict=True)]
        total = self._sum_of_squares(shards) if self.engine._needs_norm() else 0.0
        if (factor := self.parts[0].phases.decide(total, grad_scale)) is None:
            return
        for part in self.parts if is_early else ():
            part.phases.begin_early()
        self.make_state(lacking)
        is_under_way = self.engine._has_stepped_early()
        for part, own, new in zip(self.parts, self._by_part(shards), lacking, strict=True):
            aside = part.phases.set_averages_aside(own, new)
            part.phases.note(own, *part.apply(own, factor, is_under_way), aside)
            if not is_early:
                part.phases.finish(part is self.parts[-1])
        # A DTensor counts its versions apart from its shard.
        pairs = zip(self.params, grads, strict=True)
        torch.autograd.graph.increment_version([param for param, grad in pairs if grad is not None])
        self._raise_any_failure(any(part.whole for part in self.parts))
