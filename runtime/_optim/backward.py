"""`in_backward`: steps each parameter from a hook, as soon as its gradient is whole."""

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from scriptoptim._native import cache
from scriptoptim._optim.replicas import Replicas
from scriptoptim._optim.sync.aliases import has_shards
from scriptoptim._optim.values import Options, same
from scriptoptim._optim.wrappers import callers

if TYPE_CHECKING:
    from scriptoptim._optim.driver import Driver

_queue_callback = torch.autograd.Variable._execution_engine.queue_callback
_ARMED: "weakref.WeakSet[Backward]" = weakref.WeakSet()


def _is_nested() -> bool:
    """Whether a custom function's backward has started this one, as a reentrant checkpoint's does."""
    return any(callers("torch.autograd.function"))


class Hook:
    def __init__(self, backward: "weakref.ref[Backward]") -> None:
        self.backward = backward

    def __call__(self, param: Tensor) -> None:
        if backward := self.backward():
            backward._on_gradient(param)


class Iteration:
    """From the first gradient to `opt.step()`. The keys are the parameters' ids."""

    def __init__(self, params: list[Tensor], least_sizes: list[int]) -> None:
        self.params = params
        self.places: dict[int, list[int]] = {}
        for index, param in enumerate(params):
            self.places.setdefault(id(param), []).append(index)
        self.large = {id(p) for p, least in zip(params, least_sizes, strict=True) if p.numel() >= least}
        # Whether each of autograd's tasks is nested.
        self.tasks: dict[int, bool] = {}
        self.arrivals: collections.Counter[int] = collections.Counter()
        self.stepped: set[int] = set()
        # Each group's, when backward had ended and stepped something.
        self.options: list[Options] | None = None
        self.handles: list[RemovableHandle] = []


class Backward:
    """The hooks of one driver. They hold it weakly, so an optimizer that is dropped steps no more."""

    def __init__(self, driver: "Driver") -> None:
        self.driver: Driver = weakref.proxy(driver)
        self.is_on = False
        self.is_accumulating = False
        self.replicas = Replicas(self)
        self.iteration: Iteration | None = None
        self.hooked: dict[int, tuple[Tensor, RemovableHandle]] = {}
        # The optimizer that was given one of these parameters later.
        self._successor: weakref.ref[Backward] | None = None
        # The parameters that got their gradient in one piece in the last iteration.
        self._come_once: set[int] = set()
        # See cpp/native/recycling.h.
        self._recycle: Callable[[bool, bool], None] | None = None

    def __del__(self) -> None:
        self._unhook(list(self.hooked))
        if self._recycle:
            self._recycle(False, False)

    def _unhook(self, keys: list[int]) -> None:
        for key in keys:
            self.hooked.pop(key)[1].remove()

    def take_over(self) -> None:
        """An earlier optimizer of the same parameters may live on, as in a scheduler, and must not step."""
        for other in list(_ARMED):
            groups = (group for mirror in self.driver.mirrors for group in mirror.groups.live)
            if other is not self and any(id(p) in other.hooked for group in groups for p in group["params"]):
                other._unhook(list(other.hooked))
                other._successor = weakref.ref(self)

    def check_has_ended(self) -> None:
        """A checkpoint would have the parameters of this iteration, and the schedule of the last."""
        if self.iteration and self.driver.engine._has_stepped_early():
            raise RuntimeError("with in_backward, backward has begun a step: call opt.step() before you save")

    def arm(self, on: bool) -> None:
        """Hooks the parameters that are new, or no longer frozen. Until then `opt.step()` steps them."""
        groups = [group for mirror in self.driver.mirrors for group in mirror.groups.live] if on else []
        params = {id(p): p for group in groups for p in group["params"] if p.requires_grad and not is_lazy(p)}
        self.is_on, self._successor, own = on, None, weakref.ref(self)
        self._unhook([key for key in self.hooked if key not in params])
        if new := params.keys() - self.hooked.keys():
            self.take_over()
            _ARMED.add(self)

        for key in new:
            self.hooked[key] = params[key], params[key].register_post_accumulate_grad_hook(Hook(own))
        self.replicas.watch()

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        before, self.is_accumulating = self.is_accumulating, True
        try:
            yield
        finally:
            self.is_accumulating = before

    # Within backward.

    def _on_gradient(self, param: Tensor) -> None:
        with self.driver.mirrors[0].hub.lock:
            self._check_is_first(param)
            if self.is_accumulating:
                return
            now, key = self.begin(), id(param)
            now.arrivals[key] += 1
            # Each nested backward brings its own share of a gradient, and so does each use of FSDP2's module.
            may_come_again = now.tasks[torch._C._current_graph_task_id()] or has_shards([param])
            if key not in self.replicas.followed and (key in self._come_once or not may_come_again):
                self._step_if_large(now, param)

    def _check_is_first(self, param: Tensor) -> None:
        now = self.iteration
        if now is None or (now.options is None and id(param) not in now.stepped):
            return
        if not self.driver.engine._has_stepped_early():  # A load has begun anew.
            return self._forget()
        param.grad = None
        if now.options is not None:
            raise RuntimeError(
                "with in_backward, the last backward has stepped the parameters: call opt.step() before the "
                "next, or add up gradients under `with opt.accumulating():`. If another optimizer has "
                "replaced this one, set this one's in_backward to False"
            )
        raise RuntimeError(
            f"with in_backward, parameter {now.places[id(param)][0]} has been stepped and now gets another "
            "gradient. After a backward that failed, call opt.step(). If a checkpoint shares the parameter, "
            "pass it use_reentrant=False"
        )

    def begin(self) -> Iteration:
        """Also sees to it that the end of the running backward is heard."""
        self.replicas.check()
        if (now := self.iteration) is None:
            sizes = self.driver.prepare_early()
            now = self.iteration = Iteration(self.driver.params, sizes)
            if any(mirror.native for mirror in self.driver.mirrors):
                self._recycle = cache.library().recycle
                self._recycle(True, True)
        if (task := torch._C._current_graph_task_id()) not in now.tasks:
            now.tasks[task] = _is_nested()
            _queue_callback(lambda: self._on_end(now))
        return now

    def _on_end(self, now: Iteration) -> None:
        if (outer := torch._C._current_autograd_node()) is None:
            _queue_callback(lambda: self._step_rest(now))  # After DDP's and FSDP2's own callbacks.
            return

        def in_outer_task(_: Any) -> None:
            self.begin()

        now.handles += [node.register_prehook(in_outer_task) for node, _ in outer.next_functions if node]

    def step(self, now: Iteration, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """These parameters, on these gradients."""
        grads: list[Tensor | None] = [None] * len(now.params)
        for param, grad in pairs:
            for index in now.places[id(param)]:
                grads[index] = grad
        self.driver.step_early(grads)
        for param, _ in pairs:
            now.stepped.add(id(param))
            param.grad = None

    def _step_if_large(self, now: Iteration, param: Tensor) -> None:
        if id(param) in now.large and param.grad is not None:
            self.step(now, [(param, param.grad)])

    def _step_rest(self, now: Iteration) -> None:
        with self.driver.mirrors[0].hub.lock:
            ready = self.replicas.finish(now)
            for param in ready:  # One by one, so that their first state takes their gradients' place.
                self._step_if_large(now, param)
            if rest := [(param, param.grad) for param in ready if param.grad is not None]:
                self.step(now, rest)
            self._come_once = {key for key, count in now.arrivals.items() if count == 1}
            if now.stepped:
                now.options = [options.copy() for options in self._options()]
            else:
                self._forget()

    def _options(self) -> list[Options]:
        return [seen.options for mirror in self.driver.mirrors for seen in mirror.groups.seen]

    def _forget(self) -> None:
        for handle in self.iteration.handles if self.iteration else ():
            handle.remove()
        self.iteration = None
        self.replicas.forget()
        if self._recycle:
            self._recycle(False, True)

    @contextlib.contextmanager
    def ending(self, is_scaled: bool) -> Iterator[None]:
        """Around `opt.step()`, which steps whatever is left."""
        if is_scaled:
            raise RuntimeError(
                "in_backward steps on gradients that GradScaler has not unscaled or checked yet: "
                "leave one of them out, or train in bfloat16, which needs no scaler"
            )
        if self._successor and (successor := self._successor()) and successor.hooked:
            raise RuntimeError("a later optimizer with in_backward has taken over this one's parameters")
        self.driver.sync()
        used = self.iteration.options if self.iteration and self.driver.engine._has_stepped_early() else None
        late = [
            name
            for before, after in zip(used or (), self._options(), strict=False)
            for name in before
            if not same(before[name], after.get(name))
        ]
        yield
        self._forget()
        for param in self.driver.params:
            param.grad = None
        self.arm(self.is_on)
        if late:
            raise RuntimeError(
                f"{late[0]} was changed after backward, which with in_backward had taken the step already: "
                "set it before backward, or after opt.step()"
            )
