"""What a worker keeps for one `DistributedOptimizer` whose parameters it owns."""

import abc
import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed import rpc
from torch.utils._pytree import tree_map

from scriptoptim._errors import plain_errors
from scriptoptim._native import kernels
from scriptoptim._optim.base import Optimizer
from scriptoptim._optim.values import Group
from scriptoptim.distributed._rpc.edits import Options
from scriptoptim.scripted import jit
from scriptoptim.scripted.lock import Lock
from scriptoptim.scripted.parallel import remote

# RPC serves trainers on many threads, and TorchScript compiles on one at a time.
compiling = threading.RLock()
# Python's threads wait here, asleep, for their turn at a lock that may spin.
_lobby = threading.Lock()
_shared: dict[str, Any] = {}


@functools.cache
def script_calls() -> dict[str, Any]:
    """RPC sends only a script function's name, so both of its ends must have compiled it."""
    with compiling:
        return {"measure": jit.script(remote.measure), "step": jit.script(remote.step)}


def _mutex(native: bool = False) -> Any:
    jit.script(Lock)
    mutex = jit.script(remote.Mutex())
    if native:
        kernels.attach_mutex(mutex._c)
    return mutex


def locks(shared: bool, native: bool = False) -> tuple[Any, Any]:
    """An endpoint's `queue` and `turn`.

    A lock cannot change its kind while it is in use, and the native one may come late or never. So the
    one that all of a worker's optimizers share spins, and the native one, in front of it, keeps it calm.
    """
    with compiling:
        pool = _shared if shared else {}
        if "turn" not in pool:
            pool["turn"] = _mutex()
        if "queue" not in pool and native:
            pool["queue"] = _mutex(native)
        return pool["queue"] if "queue" in pool else _mutex(), pool["turn"]


def local_groups(groups: list[Group], present: list[Tensor]) -> list[Group]:
    """The groups with tensors in place of RRefs. `present` are the parameters that the optimizer has."""
    groups = [{**group, "params": [rref.local_value() for rref in group["params"]]} for group in groups]
    seen = set(map(id, present))
    for index, param in enumerate((param for group in groups for param in group["params"]), len(present)):
        if not isinstance(param, Tensor):
            raise TypeError(f"parameter {index} is an RRef to a {type(param).__name__}, not to a tensor")
        if not (param.is_leaf or param.retains_grad):
            raise ValueError(f"parameter {index} is not a leaf tensor, so it gets no gradient")
        if id(param) in seen:
            raise ValueError(f"parameter {index} is listed twice; list each once")
        seen.add(id(param))
    return groups


def _detached(value: Any) -> Any:
    """A copy that RPC can send without a device map, while later steps write the original."""
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)


class Owner(abc.ABC):
    """Trainers call its methods inside `held`. Groups are numbered as on the trainer."""

    kernel: str
    optimizer: torch.optim.Optimizer
    _locks: tuple[Any, Any]
    _replaced: dict[str, Any] | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keeps steps out."""
        with _lobby, contextlib.ExitStack() as stack, plain_errors():
            for lock in self._locks:
                lock.acquire()
                stack.callback(lock.release)
            yield

    @abc.abstractmethod
    def params(self) -> list[Tensor]: ...

    @abc.abstractmethod
    def options(self) -> Options: ...

    @abc.abstractmethod
    def edit(self, edits: Options | None) -> None: ...

    @abc.abstractmethod
    def add_group(self, group: Group) -> Any:
        """Returns what an owner that joins with this group must `follow`."""

    @abc.abstractmethod
    def follow(self, position: Any) -> None: ...

    def check_group(self, group: Group) -> None:
        """Raises what `add_group` would raise here and not on the other owners."""
        (group,) = local_groups([group], self.params())
        if isinstance(self.optimizer, Optimizer):
            self.optimizer._check_group(group)

    def state_dict(self, expand: bool = False) -> dict[str, Any]:
        how = {"expand": True} if expand and isinstance(self.optimizer, Optimizer) else {}
        state_dict: dict[str, Any] = tree_map(_detached, self.optimizer.state_dict(**how))
        return state_dict

    def set_mode(self, name: str) -> None:
        """Calls the optimizer's `train` or `eval`."""
        getattr(self.optimizer, name)()

    def load(self, state_dict: dict[str, Any]) -> None:
        # Loading replaces the state's tensors and writes none, so this needs no copy.
        self._replaced = self.optimizer.state_dict()
        self.optimizer.load_state_dict(state_dict)

    def settle(self, keep: bool) -> None:
        """Ends a load, which is undone unless every owner has taken its part."""
        replaced, self._replaced = self._replaced, None
        if replaced is not None and not keep:
            self.optimizer.load_state_dict(replaced)


class ScriptedOwner(Owner):
    """An ordinary optimizer, whose engine the trainers step through `endpoint`."""

    optimizer: Optimizer

    def __init__(self, make: Callable[[list[Group]], Any], groups: list[Group], serialized: bool) -> None:
        groups = local_groups(groups, [])
        with compiling:
            script_calls()
            self.optimizer = make(groups)
            self.kernel = self.optimizer.kernel
            self._engine: Any = self.optimizer.module
            self._editor = self.optimizer._mirror.editor
            self._locks = locks(serialized, self.kernel == "native")
            scheduled = self.optimizer._mirror.groups.schedule is not None
            self._endpoint = jit.script(remote.Endpoint(jit.wrap(self._editor), *self._locks, scheduled))

    def endpoint(self) -> Any:
        return rpc.RRef(self._endpoint, remote.Remote)

    def params(self) -> list[Tensor]:
        return list(self._engine.params())

    def options(self) -> Options:
        return list(self._editor.get_options()[0])

    def edit(self, edits: Options | None) -> None:
        self._endpoint.edit(edits)

    def add_group(self, group: Group) -> Any:
        self.optimizer.add_param_group(local_groups([group], self.params())[0])
        return self.options(), self._editor.get_progress()

    def follow(self, position: Any) -> None:
        options, progress = position
        self.edit(options)
        self._editor.resume(progress)

    def report(self, metric: float) -> None:
        self._engine.report(metric)
