"""The steps in which a GPU clips, skips and counts, so that the CPU need not wait for it."""

import torch
from torch import Tensor

from scriptoptim.scripted.control import Control, clip_divisor
from scriptoptim.scripted.jit import interface
from scriptoptim.scripted.part import Part, Share
from scriptoptim.scripted.protocols import OnDevice, Protocol
from scriptoptim.scripted.step.local_step import apply, check, check_count, finish, local_step, note_stepped


def refuse_capture(cause: str) -> None:
    raise RuntimeError(f"this step cannot be captured in a CUDA graph, since {cause}")


def _read_rates(part: Part, rates: list[Tensor | None]) -> None:
    for group, rate in enumerate(rates):
        if rate is not None:
            part.store.change_options({group: {"lr": float(rate)}})


def _keep_counts_on_gpu(part: Part, capturing: bool) -> None:
    """Once there they stay, since a graph may hold their address."""
    store = part.store
    part.kernels.counts_on_gpu = True
    for param in store.params:
        if param.is_cuda:
            if param.device != store.scalars.device:
                if capturing:
                    refuse_capture("its counts are not on the device yet: take one step before the capture")
                store.scalars = store.scalars.to(param.device)
                store.revision += 1
            break


def _check_capture(parts: list[Part], grads: list[Tensor | None]) -> None:
    """Before the usual checks, which read a sparse gradient's indices."""
    check_count(parts, len(grads), "gradients")
    for part in parts:
        if part.adapting is not None:
            refuse_capture(f"{part.store.traits.name} keeps its groups' numbers on the CPU")
    for index, grad in enumerate(grads):
        if grad is not None and grad.is_sparse:
            refuse_capture(f"gradient {index} is sparse")


def _numbers_by_part(parts: list[Part], given: OnDevice) -> list[OnDevice]:
    numbers: list[OnDevice] = []
    start = 0
    for part in parts:
        end = start + len(part.store.options)
        numbers.append(OnDevice(given.rates[start:end], given.grad_scale, given.found_inf))
        start = end
    return numbers


@interface
class GpuSteps(Protocol):
    """`Ledger`, which a step on the CPU would otherwise pay for having inlined."""

    def clipped_step(
        self, control: Control, parts: list[Part], shares: list[Share], grad_scale: float, bump_versions: bool
    ) -> None:
        pass

    def counted_step(
        self,
        control: Control,
        parts: list[Part],
        grads: list[Tensor | None],
        given: OnDevice,
        capturing: bool,
    ) -> None:
        pass

    def note_cpu_step(self, control: Control) -> None:
        pass

    def settle(self, control: Control, parts: list[Part]) -> bool:
        pass

    def last_norm(self) -> Tensor | None:
        pass


def _no_tensors() -> tuple[Tensor | None, list[Tensor]]:
    """An attribute has the type of its first value, whatever its annotation says."""
    tensors: list[Tensor] = []
    tensors.clear()  # Unless it is written here, the compiler makes it a constant that all engines share.
    return None, tensors


class Ledger:
    """Takes such steps, and keeps what they leave on the GPU: the norm, and a tally of the steps.

    Those stay in their places, since a CUDA graph may write them. A lone native part has places of its own.
    """

    def __init__(self) -> None:
        none, tensors = _no_tensors()
        self.norm = none
        # How many steps were applied, and whether the latest was skipped. `settle` has seen `settled` of
        # them.
        self.tally = none
        self.settled = 0
        self.has_native_tally = False
        # Which of the two has the latest step: "native", "own", or neither.
        self.last_tally = ""
        # What graphs write to, even after it has been replaced here.
        self.captured = tensors

    def step_natively(
        self,
        control: Control,
        parts: list[Part],
        share: Share,
        grad_scale: float,
        bump_versions: bool,
        given: OnDevice | None,
        tallied: bool,
    ) -> bool:
        """Measures and applies in the CUDA kernel's own launches, if it can take the whole engine."""
        part = parts[0]
        native = part.kernels.native
        if native is None or len(parts) > 1 or part.adapting is not None:
            return False
        if part.store.traits.keeps_average and len(share.lacking_state) > 0 and given is None:
            return False  # Only `apply` knows what to do for a parameter that joins late.
        limit, skips = control.max_grad_norm, control.skips_nonfinite
        count = native.step_on_gpu(
            part.store, share.grads, limit, skips, grad_scale, bump_versions, given, tallied
        )
        if count >= 0:
            note_stepped(part, share.grads, count, 0)
            self.norm = native.norm_on_gpu()
            self.has_native_tally = self.has_native_tally or tallied
        return count >= 0

    def divisor(
        self, control: Control, parts: list[Part], shares: list[Share], scale: Tensor | None
    ) -> Tensor | None:
        """What unscales and clips the gradients, from stock operators."""
        limit = control.max_grad_norm
        if limit is None:
            return scale
        device = parts[0].store.params[0].device
        norms: list[Tensor] = []
        for part, share in zip(parts, shares):
            own = part.kernels.portable.norms(part.each_once(share.grads), list(range(len(share.grads))))
            norms.extend([each.to(device) for each in own])
        norm = norms[0] if len(norms) > 0 else torch.zeros([], dtype=torch.float64, device=device)
        for other in norms[1:]:
            norm = torch.hypot(norm, other)
        if scale is not None:
            norm = norm / scale.reshape([])
        place = self.norm
        self.norm = (
            norm if place is None or place.device != device or place.is_inference() else place.copy_(norm)
        )
        divisor = clip_divisor(limit, norm)
        return divisor if scale is None else divisor.mul_(scale.reshape([]))

    def clipped_step(
        self, control: Control, parts: list[Part], shares: list[Share], grad_scale: float, bump_versions: bool
    ) -> None:
        """A step that cannot be skipped, so that the CPU can count it."""
        for part, share in zip(parts, shares):
            part.make_state(share.lacking_state)
        if not self.step_natively(control, parts, shares[0], grad_scale, bump_versions, None, False):
            scale: Tensor | None = None
            if grad_scale != 1.0:
                scale = torch.full(
                    [], grad_scale, dtype=torch.float64, device=parts[0].store.params[0].device
                )
            divisor = self.divisor(control, parts, shares, scale)
            for part, share in zip(parts, shares):
                apply(control, part, share, 1.0, divisor, bump_versions)
        control.norm.value, self.last_tally = 0.0, ""
        finish(control, parts)

    def counted_step(
        self,
        control: Control,
        parts: list[Part],
        grads: list[Tensor | None],
        given: OnDevice,
        capturing: bool,
    ) -> None:
        """A step with the counts on the GPU, as `capturable=True` has them."""
        numbers = _numbers_by_part(parts, given)
        for part in parts:
            _keep_counts_on_gpu(part, capturing)
        if capturing:
            _check_capture(parts, grads)
        shares = check(control, parts, grads, True)
        for place, part in enumerate(parts):
            lacking = shares[place].lacking_state
            if len(lacking) > 0:
                if capturing:  # Every replay would make it anew.
                    refuse_capture(
                        f"parameter {part.store.label(lacking[0])} lacks state: "
                        + "take one step before the capture"
                    )
                _read_rates(part, numbers[place].rates)  # The first state may depend on them.
                share = part.check(control, shares[place].grads, False)
                part.make_state(share.lacking_state)
                shares[place] = Share(share.grads, share.doubtful, lacking[:0], share.sparse)

        found_inf = given.found_inf
        # Then the CPU cannot know how many steps there have been.
        tallied = capturing or control.skips_nonfinite or found_inf is not None
        natively = self.step_natively(control, parts, shares[0], 1.0, True, given, tallied)
        if not natively:
            if control.skips_nonfinite or not parts[0].store.scalars.is_cuda:
                return self.waiting_step(control, parts, shares, numbers, capturing)
            self.step_each_part(control, parts, shares, numbers, capturing)
            self.count(parts[0].store.scalars, found_inf, tallied)
        control.norm.value = 0.0 if control.needs_norm else -1.0
        self.last_tally = "" if not tallied else "native" if natively else "own"
        if capturing:
            self.captured.extend([part.store.scalars for part in parts])
            for kept in [self.norm, self.tally]:
                if kept is not None:
                    self.captured.append(kept)
        if not tallied:
            finish(control, parts)
        elif any([part.schedule is not None for part in parts]) and not self.settle(control, parts):
            for part in parts:
                part.advance_schedule()

    def waiting_step(
        self,
        control: Control,
        parts: list[Part],
        shares: list[Share],
        numbers: list[OnDevice],
        capturing: bool,
    ) -> None:
        if capturing:
            refuse_capture(
                "only the CUDA kernel can skip a step, and only if it has all parameters in one part"
            )
        scale, found_inf = numbers[0].grad_scale, numbers[0].found_inf
        if found_inf is None or not bool(found_inf):
            for part, own in zip(parts, numbers):
                _read_rates(part, own.rates)
            local_step(control, parts, shares, None, 1.0 if scale is None else float(scale), True)
            self.note_cpu_step(control)

    def step_each_part(
        self,
        control: Control,
        parts: list[Part],
        shares: list[Share],
        numbers: list[OnDevice],
        capturing: bool,
    ) -> None:
        divisor = self.divisor(control, parts, shares, numbers[0].grad_scale)
        for part, share, own in zip(parts, shares, numbers):
            native, fused, found_inf = part.kernels.native, part.fused, own.found_inf
            given, natively, portably = OnDevice(own.rates, divisor, found_inf), -1, -1
            if native is not None and part.adapting is None:
                natively = native.step_on_gpu(part.store, share.grads, None, False, 1.0, True, given, False)
            elif native is None and fused is not None:
                portably = part.kernels.portable.step_counted(part.store, fused, share.grads, given)
            if max(natively, portably) >= 0:
                note_stepped(part, share.grads, max(natively, 0), max(portably, 0))
            elif capturing:
                refuse_capture(
                    "the CUDA kernel cannot take it all: that needs one device, "
                    + "no shared memory, gradients with "
                    + "their parameters' strides, a tensor lr in float32 or float64, "
                    + "and one step before the capture"
                )
            elif found_inf is None or not bool(found_inf):
                _read_rates(part, own.rates)
                apply(control, part, share, 1.0, divisor, True)

    def count(self, table: Tensor, found_inf: Tensor | None, tallied: bool) -> None:
        tally = self.tally
        if tally is None or tally.device != table.device or tally.is_inference():
            tally = table.new_zeros([2]) if tally is None else tally.to(table.device, copy=True)
            self.tally = tally
        if tallied:
            if found_inf is None:
                tally[1].zero_()
            else:
                tally[1].copy_(found_inf.reshape([]) != 0.0)
            tally[0].add_(1.0).sub_(tally[1])

    def note_cpu_step(self, control: Control) -> None:
        self.last_tally = ""
        place = self.norm
        if place is not None and len(self.captured) > 0 and not place.is_inference():
            place.fill_(control.norm.value)
        else:
            self.norm = None

    def settle(self, control: Control, parts: list[Part]) -> bool:
        """Counts the steps that only the GPU knows of, which waits for it.

        Returns whether it skipped the last.
        """
        tally, skipped_last = self.tally, False
        for part in parts:
            native = part.kernels.native
            if native is not None and self.has_native_tally:
                applied, skipped, latest = native.settle()
                control.steps += applied
                control.skipped += skipped
                skipped_last = latest and self.last_tally == "native"
        if tally is not None:
            counts: list[float] = tally.tolist()
            control.steps += int(counts[0]) - self.settled
            self.settled = int(counts[0])
            skipped_last = skipped_last or (counts[1] != 0.0 and self.last_tally == "own")
        if skipped_last:
            for part in parts:
                part.kernels.last_step = (0, 0)
        return skipped_last

    def last_norm(self) -> Tensor | None:
        return self.norm


def _ledger() -> GpuSteps:
    return Ledger()


class Gpu:
    """Holds them for one process: it is never saved. `is_used` spares a step on the CPU any call."""

    def __init__(self) -> None:
        self.steps = _ledger()
        self.is_used = False

    def __getstate__(self) -> int:
        return 0

    def __setstate__(self, state: int) -> None:
        self.__init__()  # type: ignore[misc]
