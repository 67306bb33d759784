"""Makes an optimizer of a user's rule."""

import inspect
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, ClassVar

from torch.nn.parameter import is_lazy

from scriptoptim._engine import traits_of
from scriptoptim._optim.base import Common, Optimizer, Params
from scriptoptim._optim.options import HINTS, Codec, Group
from scriptoptim._optim.own_class import hidden_by_accident, scriptable
from scriptoptim._optim.rehearsal import check_marks, rehearse

Ranges = dict[str, tuple[float, float]]


class _Options(Codec):
    """Numbers and tuples of them. Where the default is None, the rule reads None as NaN."""

    def __init__(self, defaults: Group) -> None:
        self.parts = {
            key: tuple(f"{'beta' if key == 'betas' else key}{i + 1}" for i in range(len(value)))
            for key, value in defaults.items()
            if isinstance(value, tuple | list)
        }
        named = [pair for key, value in defaults.items() for pair in self._named(key, value)]
        self.names = [name for name, _ in named]
        self.optional = {name for name, value in named if value is None}
        if twice := [name for name in self.names if self.names.count(name) > 1]:
            raise ValueError(f"the rule would read two of its options as '{twice[0]}'")

    def _named(self, key: str, value: Any) -> list[tuple[str, Any]]:
        return list(zip(self.parts[key], value, strict=True)) if key in self.parts else [(key, value)]

    def encode_one(self, key: str, value: Any) -> dict[str, float]:
        if value is None and key in self.optional:
            value = math.nan
        elif isinstance(value, tuple | list) and len(value) == len(self.parts.get(key, ())) > 0:
            value = [math.nan if v is None and n in self.optional else v for n, v in self._named(key, value)]
        return super().encode_one(key, value)

    def decode_one(self, group: Group, name: str, value: float) -> None:
        if not (name in self.optional and math.isnan(value)):
            return super().decode_one(group, name, value)
        for key, names in self.parts.items():
            if name in names:
                group[key] = tuple(None if n == name else old for n, old in self._named(key, group[key]))
                return None
        group[name] = None


class _OwnOptimizer(Optimizer):
    _built_in = False
    _codec: ClassVar[_Options]
    _ranges: ClassVar[Ranges]

    @classmethod
    def _check_ranges(cls, group: Group, defaults: Group) -> None:
        for name, value in cls._codec.encode(group, defaults).items():
            if name in cls._ranges and not (name in cls._codec.optional and math.isnan(value)):
                low, high = cls._ranges[name]
                if not low <= value <= high:
                    bounds = [f"at least {low}"] * (low > -math.inf) + [f"at most {high}"] * (high < math.inf)
                    raise ValueError(f"{name} is {value}, but must be {' and '.join(bounds) or 'a number'}")

    def add_param_group(self, param_group: Group) -> None:
        # Here and not at each step, since a scheduler may pass through any value, such as a rate of 0.
        if isinstance(param_group, dict):
            self._check_ranges(param_group, self.defaults)
        super().add_param_group(param_group)

    def _check_group(self, group: Group) -> None:
        traits, options = traits_of(self._rule, self._name), self._codec.encode(group, self.defaults)
        if group.get("state_dtype"):
            check_marks(self._rule(), traits, options)
        for dims in {param.dim() for param in group["params"] if not is_lazy(param)}:
            rehearse(self._rule(), traits, options, dims)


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


def _ranges_of(cls: type, codec: _Options) -> Ranges:
    """By the names that the rule reads."""
    ranges: Ranges = {}
    for key, bounds in getattr(cls, "ranges", {}).items():
        if key not in codec.names and key not in codec.parts:
            known = ", ".join(codec.names)
            raise ValueError(f"{cls.__name__}.ranges has '{key}', which is none of its options: {known}")
        is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
        if not (is_pair and all(bound is None or isinstance(bound, Real) for bound in bounds)):
            raise TypeError(f"{cls.__name__}.ranges['{key}'] is {bounds!r}, but must be (least, greatest)")
        for name in codec.parts.get(key, (key,)):
            low, high = ranges.get(name, (-math.inf, math.inf))
            ranges[name] = (
                low if bounds[0] is None else max(low, bounds[0]),
                high if bounds[1] is None else min(high, bounds[1]),
            )
    return ranges


def rule(**defaults: Any) -> Callable[[type], type[Optimizer]]:
    """Turns a class with `init` and `update` into an optimizer whose options have these defaults.

    An option is a number, a bool, None or a tuple of them. The rule reads `betas` as `beta1` and `beta2`,
    any other tuple `x` as `x1`, `x2` and so on, and None as NaN. The class's other methods become the
    optimizer's.
    """
    if reserved := defaults.keys() & {"params", "param_names", *Common.__annotations__}:
        raise ValueError(
            f"every optimizer has the argument '{min(reserved)}', so a rule's option cannot take that name"
        )
    codec = _Options(defaults)
    codec.encode(defaults, defaults)
    parameter = inspect.Parameter
    options = inspect.Signature(
        [parameter(name, parameter.POSITIONAL_OR_KEYWORD, default=value) for name, value in defaults.items()]
        + [parameter(name, parameter.KEYWORD_ONLY, default=None) for name in HINTS if name not in defaults]
    )

    def __init__(self: _OwnOptimizer, params: Params, *args: Any, **kwargs: Any) -> None:
        common = {name: kwargs.pop(name) for name in Common.__annotations__ if name in kwargs}
        chosen = defaults | options.bind(*args, **kwargs).arguments
        self._check_ranges(chosen, chosen)
        Optimizer.__init__(self, params, chosen, **common)

    def make_optimizer(cls: type) -> type[Optimizer]:
        _check_class(cls)
        namespace = hidden_by_accident(cls, _OwnOptimizer)
        namespace.update({name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")})
        namespace.update(__init__=__init__, _built_in=False, _ranges=_ranges_of(cls, codec))
        namespace.update(_name=cls.__name__, _rule=scriptable(cls), _codec=codec)
        # With `cls` among the bases, `super()` in its methods finds the optimizer's.
        made: type[_OwnOptimizer] = type(cls.__name__, (cls, _OwnOptimizer), namespace)
        made._check_ranges(defaults, defaults)
        return made

    return make_optimizer
