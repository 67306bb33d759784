"""The sums that a rule takes over all groups, from stock operators."""

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.protocols import Adapting


class Measuring:
    """Passes for a rule, so that `_measure_all` gets its tensors just as `update` does."""

    def __init__(self, adapting: Adapting) -> None:
        self.adapting = adapting
        # By device: for each sum, its terms.
        self.terms: dict[str, list[list[Tensor]]] = {}
        # Unless it is written here, the compiler makes it a constant that all steps share.
        self.terms.clear()

    def init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        return {"": param}

    def update(self, batch: Batch, options: dict[str, float]) -> None:
        device, more = str(batch.params[0].device), self.adapting._measure_all(batch, options)
        if device in self.terms:
            for terms, others in zip(self.terms[device], more):
                terms.extend(others)
        else:
            self.terms[device] = more

    def added_to(self, totals: list[float]) -> list[float]:
        """It waits once for each device. An empty list stands for zeros."""
        for sums in self.terms.values():
            table = torch.stack([torch.stack(terms) for terms in sums]).cpu()
            own: list[float] = table.double().sum(1).tolist()
            totals = own if len(totals) == 0 else [a + b for a, b in zip(totals, own)]
        return totals
