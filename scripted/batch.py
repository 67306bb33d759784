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
        # Only a kernel's graph sets it, to show what `Adapting._measure_all` returns.
        self.totals = [params][:0]


class Traits(NamedTuple):
    """What the engine must know of a rule besides its mathematics."""

    name: str
    # What an element's update reads: only that "element", its "row", its "tensor", or the whole "batch".
    reach: str
    takes_dense: bool
    takes_sparse: bool
    takes_complex: bool
    # Its tensors have two dimensions or more, and those of one batch have one shape.
    matrices_only: bool
    # The numbers of state that each parameter has, "step" first, and their first values.
    scalar_names: list[str]
    scalar_starts: list[float]
    # Whether a parameter counts the steps in which it has no gradient too.
    counts_every_step: bool
    # Whether a step depends on sums over all groups, so that no other process may hold a part of them.
    sums_over_all: bool
    # The entries of state that `state_dtype` leaves wide, and those that need no sign.
    weights: list[str]
    never_negative: list[str]
    # Entries whose difference is far smaller than they are. Where a state has them all, they stay wide.
    cancelling: list[str]
    # The entries that `init` makes whatever the options are. A saved state that lacks one is another rule's.
    required: list[str]
    # Whether it picks a tensor by its place in the batch, as a rule does that expects only one.
    picks_tensors: bool
    # Whether it has the option `ema_decay`.
    keeps_average: bool
    # Whether it writes only float32 or float64 state, so that nothing need be rounded and written back.
    only_measures: bool
    # The rest is what `own/examine.py` finds out about a user's rule.
    # Whether `init` may return the parameter itself, as `param.float()` does, or one tensor twice.
    copies_first_state: bool
    # Whether some state has no rows to gather, so that a sparse gradient must be made dense.
    needs_all_rows: bool
    # Whether `init` takes a norm or a length, say, which would differ for a shard.
    starts_from_whole: bool
    # The options that `init` tests for more than being zero or None.
    thresholds: list[str]
    # Every entry that `init` may make, for any shape and options.
    entries: list[str]


def is_elementwise(traits: Traits) -> bool:
    """Whether tensors may be packed, cut into blocks, stepped by rows, or viewed as reals."""
    return traits.reach == "element"


def needs_other_ranks(traits: Traits) -> bool:
    """Whether a shard may need more than its own elements."""
    return not is_elementwise(traits) or traits.sums_over_all or traits.starts_from_whole
