"""The sums that a rule takes over all groups, from stock operators."""

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.portable.compact import Converter
from scriptoptim.scripted.portable.loose import step_loose
from scriptoptim.scripted.portable.update import RuleCalls, Update
from scriptoptim.scripted.protocols import Adapting
from scriptoptim.scripted.state.store import Store


def added(a: list[float], b: list[float]) -> list[float]:
    """An empty list stands for zeros."""
    return a + b if len(a) == 0 or len(b) == 0 else [x + y for x, y in zip(a, b)]


class Measuring:
    """Passes for a rule, so that `_measure_all` gets its tensors just as `update` does."""

    def __init__(self, adapting: Adapting) -> None:
        self.adapting = adapting
        self.totals: list[float] = []

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return {"": param}

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        self.totals = added(self.totals, self.adapting._measure_all(batch, options))


def totals(
    store: Store,
    adapting: Adapting,
    compact: Converter,
    grads: list[Tensor | None],
    indices: list[int],
    factor: float,
) -> list[float]:
    measuring = Measuring(adapting)
    table: list[list[float]] = store.scalars.tolist()
    with torch.no_grad():
        for index in indices:
            layout, options = store.layouts[index], store.options[store.groups[index]]
            if layout is not None and grads[index] is not None:
                names, scalars = store.traits.scalar_names, table[store.firsts[index]]
                update = Update(RuleCalls(measuring, None, layout.keys, options, names, scalars, factor))
                update.writes = False
                step_loose(update, compact, store, [index], grads, False)
    return measuring.totals
