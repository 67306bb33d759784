"""Makes an optimizer of a user's rule."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

from scriptoptim._engine import traits_of
from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.options import Codec, Group
from scriptoptim._optim.rehearsal import rehearse

_serial = itertools.count()


class _Rule:
    def __init__(self) -> None:
        pass


def _scriptable(cls: type) -> type:
    """A class with the members of `cls` that passes for `_Rule`.

    torch wants a class's source as well as its methods', and in a notebook only the methods have one.
    """
    members: dict[str, Any] = {"__qualname__": _Rule.__qualname__}
    members.update(
        {key: value for key, value in vars(_Rule).items() if key not in ("__dict__", "__weakref__")}
    )
    for base in reversed(cls.__mro__[:-1]):
        members.update({k: v for k, v in vars(base).items() if k == "__init__" or not k.startswith("__")})
    # torch finds a script class by name, and would go on using the first of two that share one.
    members["_jit_override_qualname"] = f"__torch__.scriptoptim.own{next(_serial)}.{cls.__name__}"
    return type(cls.__name__, (), members)


def _check_class(cls: type) -> None:
    for method in ("init", "update"):
        if not callable(getattr(cls, method, None)):
            raise TypeError(f"the rule {cls.__name__} has no method '{method}'")
    if "step" in getattr(cls, "scalars", {}):
        raise ValueError(f"the rule {cls.__name__} declares the scalar 'step', which is batch.step already")


def rule(**defaults: Any) -> Callable[[type], type[Optimizer]]:
    """Turns a class with `init` and `update` into an optimizer whose options have these defaults.

    An option is a number, a bool or a tuple of them. The rule reads `betas` as `beta1` and `beta2`, and
    any other tuple `x` as `x1`, `x2` and so on.
    """
    if reserved := defaults.keys() & {"params", "param_names", *Common.__annotations__}:
        raise ValueError(
            f"every optimizer has the argument '{min(reserved)}', so a rule's option cannot take that name"
        )
    parts = {
        key: tuple(f"{'beta' if key == 'betas' else key}{i + 1}" for i in range(len(value)))
        for key, value in defaults.items()
        if isinstance(value, tuple | list)
    }
    codec = Codec(**parts)
    codec.encode(defaults, defaults)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    options = inspect.Signature(
        [inspect.Parameter(name, kind, default=value) for name, value in defaults.items()]
    )

    def __init__(self: Optimizer, params: Params, *args: Any, **kwargs: Any) -> None:
        common = {name: kwargs.pop(name) for name in Common.__annotations__ if name in kwargs}
        Optimizer.__init__(self, params, defaults | options.bind(*args, **kwargs).arguments, **common)

    def _check_group(self: Optimizer, group: Group) -> None:
        traits = traits_of(self._rule, self._name)
        for dims in {param.dim() for param in group["params"]}:
            rehearse(self._rule(), traits, codec.encode(group, defaults), dims)

    def make_optimizer(cls: type) -> type[Optimizer]:
        _check_class(cls)
        namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
        namespace.update(__init__=__init__, _check_group=_check_group, _built_in=False)
        namespace.update(_name=cls.__name__, _rule=_scriptable(cls), _codec=codec)
        return type(cls.__name__, (Optimizer,), namespace)

    return make_optimizer
