"""Makes an optimizer of a user's rule."""

import inspect
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, ClassVar

from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.engines import traits_of
from scriptoptim._optim.options import HINTS, Codec
from scriptoptim._optim.own.members import hidden_by_accident, ignored_overrides, scriptable
from scriptoptim._optim.own.trial import try_rule
from scriptoptim._optim.settings import HELP
from scriptoptim._optim.spec import Spec
from scriptoptim._optim.values import Group
from scriptoptim.scripted.ranges import Range, bounded


def _codec_for(defaults: Group) -> Codec:
    """Numbers and tuples of them. Where the default is None, the rule reads None as NaN."""
    parts = {
        key: tuple(f"{'beta' if key == 'betas' else key}{i + 1}" for i in range(len(value)))
        for key, value in defaults.items()
        if isinstance(value, tuple | list)
    }
    names = [name for key in defaults for name in parts.get(key, [key])]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the rule would read two of its options as '{twice[0]}'")
    named = Codec(parts).by_name(defaults, defaults)
    nones = {name: math.nan for name, value in named.items() if value is None}
    return Codec(parts, nones, rounds_at_random=True)


class Rule(Optimizer):
    """What `rule` makes of a class. mypy ignores a class's decorators: to tell it, derive from this."""

    _signature: ClassVar[inspect.Signature]
    _default_options: ClassVar[Group]

    def __init__(self, params: Params, *args: Any, **kwargs: Any) -> None:
        if not hasattr(self, "_signature"):
            raise TypeError(f"{type(self).__name__} has no options: decorate it with @scriptoptim.rule(...)")
        if ignored := ignored_overrides(type(self), self._spec.rule):
            raise TypeError(
                f"{type(self).__name__} overrides '{min(ignored)}' of the rule {self._spec.name}, which "
                "would go on using its own: decorate it with @scriptoptim.rule(...)"
            )
        common = {name: kwargs.pop(name) for name in Common.__annotations__ if name in kwargs}
        options = self._signature.bind(*args, **kwargs).arguments
        Optimizer.__init__(self, params, self._default_options | options, **common)

    __init__.__doc__ = HELP

    def add_param_group(self, param_group: Group) -> None:
        # Here and not at each step, since a scheduler may pass through any value, such as a rate of 0.
        if isinstance(param_group, dict):
            self._spec.check_ranges(param_group, self.defaults)
        super().add_param_group(param_group)

    def _check_group(self, group: Group) -> None:
        spec = self._spec
        traits, options = traits_of(spec.rule, spec.name), spec.codec.encode(group, self.defaults)
        try_rule(spec.rule, traits, options, group["params"])


def _check_class(cls: type) -> None:
    for method in ("init", "update"):
        if not callable(getattr(cls, method, None)):
            raise TypeError(f"the rule {cls.__name__} has no method '{method}'")
    if "step" in getattr(cls, "scalars", {}):
        raise ValueError(f"the rule {cls.__name__} declares the scalar 'step', which is batch.step already")
    for mark in ("weights", "never_negative"):
        keys = getattr(cls, mark, ())
        if not (isinstance(keys, tuple | list | set) and all(isinstance(key, str) for key in keys)):
            raise TypeError(f"{cls.__name__}.{mark} is {keys!r}, but must be a tuple of names of state")


def _ranges_of(cls: type, codec: Codec, names: list[str]) -> dict[str, Range]:
    """By the names that the rule reads."""
    lows: dict[str, list[float]] = {}
    highs: dict[str, list[float]] = {}
    for key, bounds in getattr(cls, "ranges", {}).items():
        if key not in names and key not in codec.parts:
            raise ValueError(
                f"{cls.__name__}.ranges has '{key}', which is none of its options: {', '.join(names)}"
            )
        is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
        if not (is_pair and all(bound is None or isinstance(bound, Real) for bound in bounds)):
            raise TypeError(f"{cls.__name__}.ranges['{key}'] is {bounds!r}, but must be (least, greatest)")
        for name in codec.parts.get(key, (key,)):
            for found, bound in zip((lows, highs), bounds, strict=True):
                found.setdefault(name, []).extend([] if bound is None else [bound])
    return {
        name: bounded(least=max(lows[name], default=None), most=min(highs[name], default=None))
        for name in lows
    }


def rule(**defaults: Any) -> Callable[[type], type[Rule]]:
    """Turns a class with `init` and `update` into an optimizer whose options have these defaults.

    An option is a number, a bool, None or a tuple of them. The rule reads `betas` as `beta1` and `beta2`,
    any other tuple `x` as `x1`, `x2` and so on, and None as NaN. The class's other methods become the
    optimizer's.
    """
    if reserved := defaults.keys() & {"params", "param_names", *Common.__annotations__}:
        raise ValueError(
            f"every optimizer has the argument '{min(reserved)}', so a rule's option cannot take that name"
        )
    codec = _codec_for(defaults)
    numbers = codec.encode(defaults, defaults)
    parameter = inspect.Parameter
    options = inspect.Signature(
        [parameter(name, parameter.POSITIONAL_OR_KEYWORD, default=value) for name, value in defaults.items()]
        + [parameter(name, parameter.KEYWORD_ONLY, default=None) for name in HINTS if name not in defaults]
    )

    def make_optimizer(cls: type) -> type[Rule]:
        _check_class(cls)
        namespace = hidden_by_accident(cls, Rule)
        namespace.update({name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")})
        ranges = _ranges_of(cls, codec, list(numbers))
        spec = Spec(cls.__name__, scriptable(cls, numbers), codec=codec, ranges=ranges, built_in=False)
        spec.check_ranges(defaults, defaults)
        # The class's own `__init__` is the compiled rule's.
        namespace.update(__init__=Rule.__init__, _spec=spec, _signature=options, _default_options=defaults)
        # With `cls` among the bases, `super()` in its methods finds the optimizer's.
        return type(cls.__name__, (cls, Rule), namespace)

    return make_optimizer
