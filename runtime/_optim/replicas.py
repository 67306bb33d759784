"""`in_backward` under `DistributedDataParallel`, whose gradients are whole once their bucket is reduced."""

import weakref
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from scriptoptim._optim.sync.aliases import has_shards

if TYPE_CHECKING:
    from scriptoptim._optim.backward import Backward, Iteration

# A model takes only one communication hook.
_FOLLOWERS: "weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[Replicas]]" = weakref.WeakKeyDictionary()


def _reduced_by(ddp: DistributedDataParallel) -> set[int]:
    return set(map(id, ddp._module_parameters))


def _install(ddp: DistributedDataParallel) -> "weakref.WeakSet[Replicas]":
    followers: weakref.WeakSet[Replicas] = weakref.WeakSet()
    group, model = ddp.process_group, weakref.proxy(ddp)

    def reduce(_: None, bucket: dist.GradBucket) -> Future[Tensor]:
        if not getattr(model, "_divide_by_initial_world_size", True):
            raise RuntimeError(
                "follow cannot count the ranks that join has left: leave divide_by_initial_world_size on"
            )
        share = bucket.buffer().mul_(1 / group.size())  # As DDP does by itself, to the bit.
        work: Any = dist.all_reduce(share, group=group, async_op=True)
        future: Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
        for replicas in list(followers):
            replicas.on_bucket(bucket, future)
        return future

    ddp.register_comm_hook(None, reduce)
    return followers


class Replicas:
    def __init__(self, backward: "Backward") -> None:
        self.backward: Backward = weakref.proxy(backward)
        # Parameters' ids: those of the models that are followed, and of the others that have been run.
        self.followed: set[int] = set()
        self._seen: set[int] = set()
        self._reduced: set[int] = set()
        # The bucket that is on its way, with its parameters and their gradients.
        self._last: tuple[Future[Tensor], list[tuple[Tensor, Tensor]]] | None = None
        self._watcher: RemovableHandle | None = None

    def __del__(self) -> None:
        if self._watcher:
            self._watcher.remove()

    def follow(self, ddp: DistributedDataParallel) -> None:
        if not isinstance(ddp, DistributedDataParallel):
            raise TypeError(f"follow got a {type(ddp).__name__}, but needs a DistributedDataParallel")
        if ddp not in _FOLLOWERS:
            _FOLLOWERS[ddp] = _install(ddp)
        _FOLLOWERS[ddp].add(self)
        self.followed |= _reduced_by(ddp)
        self._seen -= self.followed
        self.watch()

    def watch(self) -> None:
        """DDP leaves no mark on its parameters, so only its forward pass shows which they are."""
        hooked, own = self.backward.hooked, weakref.ref(self)
        wanted = (
            dist.is_available()
            and dist.is_initialized()
            and any(key not in self.followed and not has_shards([hooked[key][0]]) for key in hooked)
        )

        def note(module: nn.Module, _: Any) -> None:
            if isinstance(module, DistributedDataParallel) and (replicas := own()):
                replicas._seen |= _reduced_by(module) - replicas.followed

        if wanted and not self._watcher:
            self._watcher = register_module_forward_pre_hook(note)
        elif self._watcher and not wanted:
            self._watcher.remove()
            self._watcher = None

    def check(self) -> None:
        if self._seen and not self._seen.isdisjoint(self.backward.hooked):
            raise RuntimeError(
                "in_backward would step each replica of a DistributedDataParallel model on its own "
                "gradients: call opt.follow(model) first"
            )

    def on_bucket(self, bucket: "dist.GradBucket", future: Future[Tensor]) -> None:
        """Steps the bucket before this one, so that every rank does so at the same point of its backward."""
        backward = self.backward
        if backward.is_accumulating or not backward.hooked or (now := backward.iteration) is None:
            return
        params = bucket.parameters()
        self._reduced.update(map(id, params))
        with backward.driver.mirrors[0].hub.lock:
            if self._last and self._last[1]:
                self._last[0].wait()
                backward.step(now, self._last[1])
        # The others wait for DDP to fill `.grad`. It knows if no rank has used one, and its views in a bucket
        # are right only for plain strides.
        pairs = zip(params, bucket.gradients(), strict=True) if not bucket.buffer().is_sparse else ()
        self._last = (
            future,
            [(p, g) for p, g in pairs if id(p) in now.large and now.arrivals[id(p)] and _fits(p, g)],
        )

    def finish(self, now: "Iteration") -> list[Tensor]:
        """When backward has ended: the parameters whose `.grad` is to be stepped on."""
        reduced, unique = self._reduced, [now.params[places[0]] for places in now.places.values()]
        self.forget()
        for param in unique:
            if id(param) in reduced and id(param) in now.stepped:
                param.grad = None  # DDP has filled it again.
        return [param for param in unique if id(param) in reduced or id(param) not in self.followed]

    def forget(self) -> None:
        self._reduced, self._last = set(), None


def _fits(param: Tensor, view: Tensor) -> bool:
    return param.is_contiguous() and view.shape == param.shape and view.dtype == param.dtype
