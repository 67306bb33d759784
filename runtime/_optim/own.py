"""Makes an optimizer of a user's rule."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.options import Codec

_serial = itertools.count()


def rule(**defaults: Any) -> Callable[[type], type[Optimizer]]:
    """Turns a class with `init` and `update` into an optimizer whose options have these defaults.

    An option is a number, a bool or a tuple of them. The rule reads `betas` as `beta1` and `beta2`, and
    any other tuple `x` as `x1`, `x2` and so on.
    """
    if reserved := defaults.keys() & {"params", *Common.__annotations__}:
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

    def make_optimizer(cls: type) -> type[Optimizer]:
        for method in ("init", "update"):
            if not callable(getattr(cls, method, None)):
                raise TypeError(f"the rule {cls.__name__} has no method '{method}'")
        if "__init__" not in vars(cls):
            cls.__init__ = _no_attributes  # type: ignore[misc]
        # torch finds a script class by name, and would go on using the first of two that share one.
        cls._jit_override_qualname = f"__torch__.scriptoptim.own{next(_serial)}.{cls.__name__}"  # type: ignore[attr-defined]
        namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
        namespace.update(__init__=__init__, _name=cls.__name__, _rule=cls, _codec=codec, _built_in=False)
        return type(cls.__name__, (Optimizer,), namespace)

    return make_optimizer


def _no_attributes(self) -> None:  # type: ignore[no-untyped-def]
    """A script class needs an `__init__`."""
    pass
