"""What a rule is given, and what it declares."""

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

# In script a foreach operator returns a list, but torch's annotations say a tuple.
if TYPE_CHECKING:
    Tensors = list[Tensor] | tuple[Tensor, ...]
else:
    Tensors = list[Tensor]


class Batch:
    """Real float32 or float64 tensors that take one update together.

    `params`, `grads` and every list in `state` line up, and share a device and a dtype. A rule writes
    `params` and `state` in place, may set `scalars`, and never writes `grads`. `step` counts this step.
    """

    def __init__(
        self,
        params: list[Tensor],
        grads: list[Tensor],
        state: dict[str, list[Tensor]],
        scalars: dict[str, float],
        step: float,
    ) -> None:
        self.params = params
        self.grads = grads
        self.state = state
        self.scalars = scalars
        self.step = step


class Traits(NamedTuple):
    """What the engine must know of a rule besides its mathematics."""

    name: str
    # Each element's update reads only that element, so tensors may be packed, cut or stepped by rows.
    elementwise: bool
    takes_dense: bool
    takes_sparse: bool
    takes_complex: bool
    matrices_only: bool
    # The numbers of state that each parameter has, "step" first, and their first values.
    scalar_names: list[str]
    scalar_starts: list[float]
