"""Steps the engine of one optimizer, or of a combination's parts, from Python."""

import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scriptoptim._errors import plain, plain_errors
from scriptoptim._optim import capture, settings, wrappers
from scriptoptim._optim.backward import Backward
from scriptoptim._optim.engines import stepper_over
from scriptoptim._optim.sync.aliases import DIRECT, has_shards
from scriptoptim._optim.sync.interrupts import to_the_end
from scriptoptim._optim.sync.mirror import Mirror
from scriptoptim._optim.sync.view import Listing
from scriptoptim._optim.values import identical
from scriptoptim.scripted import jit

Grads = Sequence[Tensor | None]

_GRAD = operator.attrgetter("grad")


def _listed(grads: Grads) -> list[Tensor | None]:
    if isinstance(grads, Tensor | dict):
        raise TypeError(f"grads is a {type(grads).__name__}, but must be a list with one entry per parameter")
    return list(grads)


def _check_types(grads: list[Any]) -> None:
    for index, grad in enumerate(grads):
        if grad is not None and not isinstance(grad, Tensor):
            raise TypeError(
                f"gradient {index} is a {type(grad).__name__}, but must be a tensor or None"
            ) from None


class KnownScheduler(NamedTuple):
    """One of torch's that has been built on the optimizer, after `steps` steps."""

    reference: weakref.ref[Any]
    name: str
    steps: int


class Driver:
    """`on_new_params` may edit the state, or refuse them."""

    def __init__(self, mirrors: list[Mirror], on_new_params: Callable[[], None] | None = None) -> None:
        self.mirrors, self.on_new_params = mirrors, on_new_params
        self.hub = mirrors[0].hub
        self.join()
        self.stepper = mirrors[0].editor if len(mirrors) == 1 else stepper_over([m.editor for m in mirrors])
        self.engine, self._step_unlocked = self.stepper.engine, self.stepper.step_unlocked
        self._module: jit.ScriptModule | None = None
        # What user code has set `_step_supports_amp_scaling` to.
        self.unscales: bool | None = None
        self.schedulers: list[KnownScheduler] = []
        self._summed_step = wrappers.summed_step(self.engine)
        self._split = self._summed_step and self._summed_step.split
        # Whether the present parameters and settings have been held to the wrapper that splits them.
        self._is_checked = False
        # What follows from the mirrors' listings, as they were last seen.
        self._listings = dict.fromkeys(mirrors, Listing([], [], [], 0, DIRECT))
        self.params: list[Tensor] = []
        self._has_shards = False
        self._sharded_step: Any = None
        self._gathers = False
        self.hub.leader = weakref.ref(self)
        self.backward = Backward(self)
        self.backward.take_over()
        self.arm()

    def arm(self) -> None:
        """After `in_backward` or the parameters have changed. A combination hooks its parts' parameters."""
        leader: Driver = self.mirrors[0].hub.leader() or self
        if (on := leader.engine._in_backward()) or leader.backward.is_on:
            leader.backward.arm(on)
        if leader is not self:
            self.backward.arm(False)

    def join(self) -> None:
        """A part shares the hub of the combination that it was last stepped in."""
        for mirror in self.mirrors:
            if mirror.hub is not self.hub:
                mirror.join(self.hub)

    def note_scheduler(self, scheduler: Any) -> None:
        name = type(scheduler).__name__
        if any(mirror.groups.schedule for mirror in self.mirrors):
            raise ValueError(
                f"the optimizer has a schedule=, and torch's {name} would set its rate too: "
                "leave one of them out, or join them with scriptoptim.schedules.ChainedScheduler"
            )
        if not any(known.reference() is scheduler for known in self.schedulers):
            self.schedulers.append(KnownScheduler(weakref.ref(scheduler), name, self.engine._steps()))

    def push(self, unread: Mapping[Mirror, set[int]] | None = None) -> bool:
        """Returns whether the next step may be an idle one."""
        known, zeroed = True, False
        for mirror in self.mirrors:
            mirror.push(True, unread[mirror] if unread else ())
            known = known and mirror.states.view.listing is self._listings[mirror]
            zeroed = zeroed or mirror.groups.zeroed
        if not known:
            self._follow_params()
        return zeroed

    def _follow_params(self) -> None:
        listings = [mirror.states.view.listing for mirror in self.mirrors]
        if self.on_new_params and not all(
            identical(a.params, b.params) for a, b in zip(listings, self._listings.values(), strict=True)
        ):
            self.on_new_params()
            for mirror in self.mirrors:
                mirror.push()
            listings = [mirror.states.view.listing for mirror in self.mirrors]
            self.stepper.number_parameters()
        params = [param for listing in listings for param in listing.params]
        self._has_shards = any(listing.aliases is not DIRECT for listing in listings) and has_shards(params)
        self._is_checked = False
        # Only the native library can read `.grad`, and an alias has none.
        self._gathers = all(m.native for m in self.mirrors) and all(
            each.aliases is DIRECT for each in listings
        )
        self.params, self._listings = params, dict(zip(self.mirrors, listings, strict=True))

    def pull(self) -> None:
        for mirror in self.mirrors:
            mirror.pull()

    def sync(self) -> None:
        with self.mirrors[0].hub.lock, plain_errors():
            self.push()
            self.pull()

    def _rebuild(self, to_hand_out: bool = False, unread: Mapping[Mirror, set[int]] | None = None) -> None:
        for mirror in self.mirrors:
            mirror.rebuild(unread[mirror] if unread else (), to_hand_out)
        self._follow_params()

    def hand_out(self) -> jit.ScriptModule:
        with self.mirrors[0].hub.lock, plain_errors():
            self.push()
            self._rebuild(to_hand_out=True)
            self.pull()
            self.stepper.settle()
            self.mirrors[0].hub.hand_out()
            return self.module()

    def module(self) -> jit.ScriptModule:
        if self._module is None:
            self._module = jit.wrap(self.engine)
        return self._module

    def assign(self, name: str, value: Any) -> None:
        """`opt.name = value`, for one of the settings."""
        with self.mirrors[0].hub.lock:
            if self.engine._has_stepped_early() and value != self.mirrors[0].settings()[name]:
                raise RuntimeError(f"backward has taken the step already: set {name} after opt.step()")
            for mirror in self.mirrors:
                chosen = mirror.settings()
                if name not in settings.ASSIGNABLE and value != chosen[name]:
                    raise AttributeError(
                        f"{name} is fixed when an optimizer is built: build another, and load_state_dict"
                    )
                chosen = settings.checked(chosen | {name: value})
                for group in mirror.groups.live:
                    settings.check_group(group, chosen)
                mirror.check_in_backward(chosen)
                if name == "in_backward" and value:
                    mirror.states.view.writes = -1  # The next push finds the parameters that share memory.
            mirror.configure(chosen)
            self._is_checked = False
            self.arm()

    def prepare_early(self) -> list[int]:
        """Before the first `step_early` of an iteration. Returns the engine's `_early_sizes`."""
        with plain_errors():
            self.push()
            if self.stepper.has_moved():
                self._rebuild()
            if not self._is_checked:
                self._check_wrapper()
            if self._split:
                raise ValueError(
                    f"in_backward would step before {self._split.wrapper} has reduced the gradients"
                )
            sizes: list[int] = self.engine._early_sizes()
        return sizes

    def step_early(self, grads: list[Tensor | None]) -> None:
        try:
            with plain_errors():
                if self._has_shards:
                    self._across_shards()(grads, 1.0, is_early=True)
                else:
                    self.engine._step_early(grads)
        finally:
            to_the_end(self.pull)

    def step(self, grads: Grads | None, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        """The last two are `GradScaler`'s."""
        given = None if grads is None else _listed(grads)
        with self.mirrors[0].hub.lock:
            try:
                revision = -1
                on_gpu = torch.cuda._initialized and not (self._summed_step and self.engine._needs_norm())
                if on_gpu and (counted := capture.plan(self.mirrors, found_inf)):
                    self._step_counted(given, counted, grad_scale, found_inf)
                else:
                    zeroed = self.push()
                    if not (found_inf or (zeroed and self._step_if_idle(given))):
                        revision = self._step(given, 1.0 if grad_scale is None else float(grad_scale))
                for mirror in self.mirrors:
                    mirror.pull(revision if len(self.mirrors) == 1 else -1)
            except BaseException as error:
                to_the_end(self.pull)  # The engine may have stepped.
                if isinstance(error, jit.Error):
                    raise plain(error) from None
                if isinstance(error, RuntimeError):
                    _check_types(given or [])
                raise

    def _gradients(self, given: list[Tensor | None] | None) -> list[Tensor | None] | None:
        return list(map(_GRAD, self.params)) if given is None and not self._gathers else given

    def _check_wrapper(self) -> None:
        self._split = self._split or wrappers.flattening(self.params)
        for mirror in self.mirrors if self._split else ():
            wrappers.check(self._split, mirror)  # type: ignore[arg-type]
        self._is_checked = True

    def _across_shards(self) -> Any:
        from scriptoptim._optim.shards.step import ShardedStep

        if self._sharded_step is None or not self._sharded_step.holds():
            self._sharded_step = ShardedStep(self.engine, self.mirrors, self.params)
        return self._sharded_step

    def _step(self, given: list[Tensor | None] | None, grad_scale: float) -> int:
        """Returns the engine's revision, or -1 if it is not known."""
        if not self._is_checked:
            self._check_wrapper()
        if self._has_shards or (self._summed_step and self.engine._needs_norm()):
            if self.stepper.has_moved():
                self._rebuild()
            across_ranks: Any = self._across_shards() if self._has_shards else self._summed_step
            across_ranks(list(map(_GRAD, self.params)) if given is None else given, grad_scale)
            return -1
        step = self.stepper.step if self.mirrors[0].hub.handed_out else self._step_unlocked
        revision: int = step(given if self._gathers else self._gradients(given), grad_scale)
        if revision < 0:
            self._rebuild()
            revision = step(self._gradients(given), grad_scale)
        return revision

    def _step_counted(
        self,
        given: list[Tensor | None] | None,
        plan: capture.Plan,
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
    ) -> None:
        if plan.capturing:
            capture.check(self.mirrors)
        zeroed = self.push(plan.unread)
        if self.stepper.has_moved():
            self._rebuild(unread=plan.unread)
        if not self._is_checked:
            self._check_wrapper()
        if not (zeroed and self._step_if_idle(given)):
            self.stepper.counted_step(
                self._gradients(given), plan.rates, grad_scale, found_inf, plan.capturing
            )

    def _step_if_idle(self, given: list[Tensor | None] | None) -> bool:
        """torch.distributed.checkpoint makes state by a step with zero rates and gradients, and then puts the
        rates back. A schedule must not count that step, and every rule must take it."""
        for mirror in self.mirrors:
            mirror.groups.zeroed = False
        if given is not None:
            return False
        if any(seen.options.get("lr") for mirror in self.mirrors for seen in mirror.groups.seen):
            return False
        if any(grad is not None and grad.any() for grad in map(_GRAD, self.params)):
            return False
        if not all(
            m.template.traits.takes_dense and not hasattr(m.spec.rule, "_moved_weights") for m in self.mirrors
        ):
            # Such a rule would refuse dense gradients, or a step before `train()`.
            listings = [mirror.states.view.listing for mirror in self.mirrors]
            wanted = [
                [i for i, param in enumerate(each.params) if param.grad is not None] for each in listings
            ]
            if self._has_shards:
                self._across_shards().make_state(wanted)
            for mirror, indices in zip(self.mirrors, wanted, strict=True):
                mirror.editor.make_state(indices)
            return True
        before = [(m.editor, m.editor.get_options()[0], m.editor.get_progress()) for m in self.mirrors]
        self._step(None, 1.0)
        for editor, options, progress in before:
            editor.resume(progress)
            editor.change_options(dict(enumerate(options)))
        return True
