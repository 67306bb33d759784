"""What a part has that belongs to this process, and is never saved."""

from torch import Tensor

from scriptoptim.scripted.jit import interface
from scriptoptim.scripted.portable.kernel import Portable
from scriptoptim.scripted.portable.plan import Work
from scriptoptim.scripted.protocols import Adapting, Fused, OnDevice, Protocol, Rule
from scriptoptim.scripted.state.schema import Schemas
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.step.full_checks import FullChecks


@interface
class Native(Protocol):
    """What the native library attaches. Its methods are called in this order, under the engine's lock."""

    def watch(self, tensors: list[Tensor]) -> None:
        pass

    def has_moved(self) -> bool:
        """Whether one of the tensors that `watch` got last has other memory now, as after assigning
        `.data`."""
        pass

    def gather(self, store: Store) -> list[Tensor | None]:
        """The parameters' `.grad`, which script cannot tell from None."""
        pass

    def screen(self, store: Store, grads: list[Tensor | None], may_capture: bool) -> list[int]:
        """The gradients that it cannot vouch for. Refuses a step in a CUDA graph, unless it `may_capture`."""
        pass

    def step_on_gpu(
        self,
        store: Store,
        grads: list[Tensor | None],
        max_grad_norm: float | None,
        skip_nonfinite: bool,
        grad_scale: float,
        bump_versions: bool,
        on_device: OnDevice | None,
        tallied: bool,
    ) -> int:
        """For the next three, with no wait. Returns how many it stepped: -1 unless one GPU can do all.

        With `on_device` and the table of scalars on the GPU, that keeps the counts too, and only then may it
        skip. `settle` reports a step that is `tallied`.
        """
        pass

    def sum_of_squares(self, grads: list[Tensor | None]) -> tuple[float, list[int]]:
        """The sum over the gradients that it can read, and the others."""
        pass

    def totals(
        self, store: Store, grads: list[Tensor | None], factor: float
    ) -> tuple[list[float], list[int]]:
        """`Adapting._measure_all` over the parameters that it can prove safe, and the others."""
        pass

    def apply(
        self, store: Store, grads: list[Tensor | None], factor: float, bump_versions: bool
    ) -> tuple[int, list[int]]:
        """Steps the parameters that it can prove safe. Returns their number, and the others."""
        pass

    def overlapping(self) -> list[int]:
        """Those of the others that it has not shown to have memory of their own."""
        pass

    def settle(self) -> tuple[int, int, bool]:
        """The steps that a GPU has applied and skipped since the last call, and if it skipped the last."""
        pass

    def norm_on_gpu(self) -> Tensor:
        """The gradients' norm in the last `step_on_gpu`, where that has left it."""
        pass


# The next two have one implementation each. They are interfaces so that they are not inlined: every call
# of a step would pay for their registers, and its first calls for optimising them.


@interface
class PortableKernel(Protocol):
    """`Portable`."""

    def screen(self, store: Store, grads: list[Tensor | None]) -> list[int]:
        pass

    def norms(self, grads: list[Tensor | None], indices: list[int]) -> list[Tensor]:
        pass

    def totals(
        self,
        store: Store,
        adapting: Adapting,
        grads: list[Tensor | None],
        indices: list[int],
        factor: float,
        others: list[float],
    ) -> list[float]:
        pass

    def apply(
        self,
        store: Store,
        rule: Rule,
        fused: Fused | None,
        work: Work,
        factor: float,
        divisor: Tensor | None,
        bump_versions: bool,
    ) -> int:
        pass

    def step_counted(self, store: Store, fused: Fused, grads: list[Tensor | None], given: OnDevice) -> int:
        pass


@interface
class Checks(Protocol):
    """`FullChecks`."""

    def check(
        self,
        store: Store,
        rule: Rule,
        schemas: Schemas,
        grads: list[Tensor | None],
        indices: list[int],
        for_norm: bool,
    ) -> tuple[list[Tensor | None], list[int], list[int]]:
        pass

    def complete(
        self, store: Store, rule: Rule, schemas: Schemas, indices: list[int], catches_up: bool
    ) -> None:
        pass

    def all_finite(self, grads: list[Tensor | None]) -> bool:
        pass


def _first_values() -> tuple[Native | None, PortableKernel, Checks, dict[int, Tensor] | None]:
    """An attribute has the type of its first value whatever its annotation says, so they come from here."""
    return None, Portable(), FullChecks(), None


class Kernels:
    """`last_step` counts the parameters that the native and the portable kernel stepped last time.

    `early` has the parameters that have been stepped within a backward, until a step ends that iteration.
    """

    def __init__(self) -> None:
        native, portable, checks, early = _first_values()
        self.native = native
        self.portable = portable
        self.checks = checks
        self.schemas = Schemas()
        self.last_step = (0, 0)
        self.early = early
        self.counts_on_gpu = False

    def __getstate__(self) -> int:
        return 0

    def __setstate__(self, state: int) -> None:
        self.__init__()  # type: ignore[misc]
