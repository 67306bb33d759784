"""The step of `capturable=True`, in which a GPU counts, clips and skips with no word to the host."""

from torch import Tensor

from scriptoptim.scripted.protocols import Adapting, Fused, Rule, Schedule
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.step.checks import check_count
from scriptoptim.scripted.step.counting import count_idle
from scriptoptim.scripted.step.kernels import Kernels, OnDevice
from scriptoptim.scripted.step.local_step import advance, check, finish, local_step, make_state, needs_norm


def settle(store: Store, kernels: Kernels) -> bool:
    """Counts the steps that only a GPU knows of, which waits for it. Returns whether it skipped the last."""
    native = kernels.native
    if native is None or not kernels.has_tally:
        return False
    applied, skipped, skipped_last = native.settle()
    store.steps += applied
    store.skipped += skipped
    if skipped_last and kernels.last_step_is_tallied:
        kernels.last_step = (0, 0)
    return skipped_last


def refuse_capture(cause: str) -> None:
    raise RuntimeError(f"this step cannot be captured in a CUDA graph, since {cause}")


def _read_rates(store: Store, rates: list[Tensor | None]) -> None:
    changes: dict[int, dict[str, float]] = {}
    for group, rate in enumerate(rates):
        if rate is not None:
            changes[group] = {"lr": float(rate)}
    if len(changes) > 0:
        store.change_options(changes)


def _keep_counts_on_device(store: Store, kernels: Kernels, capturing: bool) -> None:
    """Once there they stay, since a graph may hold their address."""
    kernels.counts_on_device = True
    for param in store.params:
        if param.is_cuda:
            if param.device != store.scalars.device:
                if capturing:
                    refuse_capture("its counts are not on the device yet: take one step before the capture")
                store.scalars = store.scalars.to(param.device)
                store.revision += 1
            break


def capturable_step(
    store: Store,
    rule: Rule,
    fused: Fused | None,
    adapting: Adapting | None,
    schedule: Schedule | None,
    kernels: Kernels,
    grads: list[Tensor | None],
    given: OnDevice,
    capturing: bool,
) -> None:
    """One step, under the caller's lock. What one GPU cannot do alone takes the usual way, and waits."""
    native, recipe = kernels.native, store.recipe
    assert native is not None
    _keep_counts_on_device(store, kernels, capturing)
    if capturing:
        if adapting is not None:
            refuse_capture(f"{store.traits.name} keeps its groups' numbers on the host")
        check_count(store, len(grads), "gradients")
        for index, grad in enumerate(grads):  # Before the checks, which read a sparse gradient's indices.
            if grad is not None and grad.is_sparse:
                refuse_capture(f"gradient {store.label(index)} is sparse")
    _, unready, _ = check(store, rule, kernels, grads, True)
    if len(unready) > 0:
        if capturing:  # Every replay would make it anew.
            refuse_capture(
                f"parameter {store.label(unready[0])} lacks state: take one step before the capture"
            )
        _read_rates(store, given.rates)  # The first state may depend on them.
        _, unready, _ = check(store, rule, kernels, grads)
        make_state(store, rule, kernels, unready)

    scale, found_inf = given.grad_scale, given.found_inf
    # Then the host cannot know how many steps there have been, so the GPU keeps a tally.
    tallied = capturing or recipe.skip_nonfinite or found_inf is not None
    count = -1
    if adapting is None:
        count = native.step_on_gpu(
            store, grads, recipe.max_grad_norm, recipe.skip_nonfinite, 1.0, True, given, tallied
        )
    if count >= 0:
        kernels.norm, kernels.norm_is_on_gpu = -1.0, needs_norm(store)
        if store.traits.counts_every_step and count < len(grads):
            count_idle(store, grads)
        kernels.last_step, kernels.last_step_is_tallied = (count, 0), tallied
        kernels.has_tally = kernels.has_tally or tallied
        if capturing:  # A replay writes to this table, even after the store has taken another.
            kernels.captured.append(store.scalars)
        if not tallied:
            finish(store, schedule)
        elif schedule is not None and not settle(store, kernels):
            advance(store, schedule)
    elif capturing:
        refuse_capture(
            "the CUDA kernel cannot take it all: that needs one device, no shared memory, gradients with "
            + "their parameters' strides, a tensor lr in float32 or float64, and one step before the capture"
        )
    elif found_inf is None or not bool(found_inf):
        _read_rates(store, given.rates)
        grad_scale = 1.0 if scale is None else float(scale)
        local_step(store, rule, fused, adapting, schedule, kernels, grads, None, grad_scale, True)
