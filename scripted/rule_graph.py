"""The module that shows a rule's graph to the hosts."""

from torch import Tensor, nn

from scriptoptim.scripted.batch import Batch
from scriptoptim.scripted.jit import export
from scriptoptim.scripted.protocols import Rule


class RuleGraph(nn.Module):
    """Holds a rule by its own type and not by the interface, so that its graph can be inlined."""

    def __init__(self, rule: Rule) -> None:
        super().__init__()
        self.concrete_rule = rule

    @export
    def _init(self, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
        """Tells the generator the shapes of the state."""
        return self.concrete_rule.init(param, options)

    @export
    def _update(self, batch: Batch, options: dict[str, float]) -> None:
        """Never called: this graph is what a native kernel is generated from and keyed by."""
        if hasattr(self.concrete_rule, "_measure_all"):
            batch.totals = self.concrete_rule._measure_all(batch, options)
        self.concrete_rule.update(batch, options)
