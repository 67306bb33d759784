"""Work that needs whole tensors. Each goes to one rank, a bucket at a time, so that none holds many."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from scriptoptim._optim.shards.deputies import Grads, new_deputy
from scriptoptim._optim.shards.exchange import Exchange, Piece
from scriptoptim._optim.shards.layout import Shards
from scriptoptim._optim.shards.spreads import Spread, hops, local, spread_of
from scriptoptim._optim.sync.mirror import Mirror

# How many elements of parameters one rank gets at a time, unless one tensor has more.
BUCKET = {"cpu": 2**22, "other": 2**25}

Owners = dict[int, tuple[int, ...]]
# By a parameter's index and a name: that of an entry of state, or one of these.
Named = dict[tuple[int, Any], Tensor]
_PARAM, _GRAD, _SCALARS = range(3)


def _cost(param: Tensor) -> int:
    """As that of a product with its transpose."""
    rows = max(1, param.size(0)) if param.dim() else 1
    return param.numel() * min(rows, param.numel() // rows)


def _buckets(params: dict[int, DTensor]) -> Iterator[tuple[Exchange, Owners]]:
    """All ranks wait for a bucket's slowest, so tensors of like cost go together, each to the idlest rank."""
    alike: dict[Any, list[int]] = {}
    for index, param in sorted(params.items(), key=lambda item: -_cost(item[1])):
        alike.setdefault((param.device_mesh, hops(param.device_mesh, param.placements)), []).append(index)
    for (mesh, order), indices in alike.items():
        exchange, limit = Exchange(mesh, order), BUCKET.get(mesh.device_type, BUCKET["other"])
        places = list(itertools.product(*map(range, mesh.shape)))
        owners: Owners = {}
        costs, sizes = dict.fromkeys(places, 0), dict.fromkeys(places, 0)
        for index in indices:
            owner, size = min(places, key=lambda place: (costs[place], sizes[place])), params[index].numel()
            if sizes[owner] and sizes[owner] + size > limit:
                yield exchange, owners
                owners, costs, sizes = {}, dict.fromkeys(places, 0), dict.fromkeys(places, 0)
            owners[index] = owner
            costs[owner] += _cost(params[index])
            sizes[owner] += size
        yield exchange, owners


class Wholes:
    """For one part. A rank whose work raises keeps the error in `failure`, and joins the collectives."""

    def __init__(self, mirror: Mirror, phases: Any, params: dict[int, DTensor]) -> None:
        self.mirror, self.phases, self.params = mirror, phases, params
        self.shards: Shards = mirror.states.view.listing.aliases  # type: ignore[assignment]
        self.failure: Exception | None = None

    @functools.cached_property
    def deputy(self) -> Any:
        shards = list(map(local, self.params.values()))
        return new_deputy(self.mirror, self.mirror.spec, shards, self.mirror.native)

    def _pieces(self, owners: Owners, grads: Grads, states: dict[int, dict[str, Tensor]]) -> dict[Any, Piece]:
        pieces: dict[Any, Piece] = {}
        for index, owner in owners.items():
            param, state, row = self.params[index], states[index], self.phases.scalars()[index]
            spreads = self.shards.spreads(index, param, state)
            pieces[index, _PARAM] = Piece(local(param).detach(), spread_of(param), owner)
            pieces[index, _SCALARS] = Piece(row, Spread(row.shape, (Replicate(),) * len(owner)), owner)
            pieces.update(((index, key), Piece(value, spreads[key], owner)) for key, value in state.items())
            if grads and (grad := grads[index]) is not None:
                pieces[index, _GRAD] = Piece(grad.detach().to_dense(), spread_of(param), owner)
        return pieces

    def _run(
        self,
        grads: Grads,
        states: dict[int, dict[str, Tensor]],
        comes: Callable[[Any], bool],
        work: Callable[[dict[int, Tensor], Named], None],
        returns: Callable[[Any], bool] | None,
    ) -> None:
        """`work` gets this rank's whole parameters, and may change all that `comes` picks by name."""
        for exchange, owners in _buckets({index: self.params[index] for index in states}):
            pieces = self._pieces(owners, grads, states)
            names = [name for name in pieces if comes(name[1])]
            wholes = {
                names[n]: whole for n, whole in exchange.gather([pieces[name] for name in names]).items()
            }
            try:
                work({index: whole for (index, name), whole in wholes.items() if name == _PARAM}, wholes)
            except Exception as error:
                self.failure = self.failure or error
            if returns is not None:
                back = {name: piece for name, piece in pieces.items() if returns(name[1])}
                results = {
                    number: wholes[name] if name in wholes else piece.shard.new_zeros(piece.spread.shape)
                    for number, (name, piece) in enumerate(back.items())
                    if piece.owner == exchange.place
                }
                exchange.scatter(results, list(back.values()))
        if states:
            self.deputy.take({}, {}, None)

    def first_states(self, indices: list[int]) -> dict[int, dict[str, Tensor]]:
        """The entries that these shards lack, as `init` makes them of the whole parameters."""
        made = {index: room for index in indices if (room := self.phases.room_for_lacking(index))}

        def start(params: dict[int, Tensor], wholes: Named) -> None:
            self.deputy.take(params, {}, None)
            self.deputy.make_state(list(params), {})
            for index, state in zip(params, self.deputy.in_use(list(params)), strict=True):
                wholes.update(((index, key), value) for key, value in state.items())

        self._run([], made, lambda name: name == _PARAM, start, lambda name: isinstance(name, str))
        return made

    def _lend(self, params: dict[int, Tensor], wholes: Named, count: int) -> Grads:
        states: dict[int, dict[str, Tensor]] = {index: {} for index in params}
        for (index, name), whole in wholes.items():
            if isinstance(name, str):
                states[index][name] = whole
        self.deputy.take(params, states, None)
        return [wholes.get((index, _GRAD)) for index in range(count)]

    def _in_use(self, indices: list[int]) -> dict[int, dict[str, Tensor]]:
        return dict(zip(indices, self.phases.in_use(indices), strict=True))

    def totals(self, indices: list[int], grads: Grads, factor: float) -> list[list[float]]:
        """This rank's terms of the sums over all groups."""
        found = []

        def measure(params: dict[int, Tensor], wholes: Named) -> None:
            found.append(self.deputy.totals(self._lend(params, wholes, len(grads)), factor))

        self._run(grads, self._in_use(indices), lambda name: True, measure, None)
        return found

    def step(self, indices: list[int], grads: Grads, factor: float) -> bool:
        """Returns whether this rank's share ran natively."""
        counts = []

        def step(params: dict[int, Tensor], wholes: Named) -> None:
            counts.append(self.deputy.apply_to(self._lend(params, wholes, len(grads)), factor))
            wholes.update(((index, _SCALARS), self.deputy.scalars()[index]) for index in params)

        self._run(grads, self._in_use(indices), lambda name: True, step, lambda name: name != _GRAD)
        return self.mirror.native and not any(portably for _, portably in counts)
