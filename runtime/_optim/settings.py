"""The arguments that every optimizer takes.

To add one, declare it in `Common`, and describe it in `HELP`. The constructors, the attributes, pickles,
`combine`, `describe()` and the SDK all read the declarations. Script finds it in `Control.settings`, in
`Store.settings` or among a group's options.
"""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict

import torch

from scriptoptim._native import kernels
from scriptoptim._optim.values import Group, Options, number, same
from scriptoptim.schedules import Schedule
from scriptoptim.scripted.ranges import Range, bounded, check_range, one_of


@dataclass(frozen=True, eq=False)  # Hashable, as the tools that read annotations expect.
class Declared:
    # "engine": it holds for all parts of a combination, and may be assigned between steps. "part": it holds
    # for one optimizer's groups, and is fixed when that is built. "group": it says which numbers a group
    # keeps, or how. A group has it only if asked to.
    scope: Literal["engine", "part", "group"]
    # The engine's number for each value that is none. The first is the default.
    words: Mapping[Any, float]
    # None if it takes no other number.
    numbers: Range | None = None
    # What the engine's numbers must be, for a message.
    wanted: str = "0 or 1"

    @property
    def default(self) -> Any:
        return next(iter(self.words))

    @property
    def allowed(self) -> Range:
        """Of the engine's numbers."""
        return self.numbers or one_of(list(self.words.values()), f"NAME is VALUE, but must be {self.wanted}")

    def encode(self, name: str, value: Any) -> float:
        with contextlib.suppress(KeyError, TypeError):
            return self.words[value]
        if self.numbers is None:
            raise ValueError(f"{name} is {value!r}, but must be {_either(list(map(repr, self.words)))}")
        check_range(self.numbers, name, result := number(name, value))
        return result

    def decode(self, value: float) -> Any:
        return next((word for word, own in self.words.items() if same(own, value)), value)


def _either(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}"


_FLAG = {False: 0.0, True: 1.0, None: 0.0}
_BITS = {None: 0.0, torch.float32: 32.0, torch.bfloat16: 16.0, "8bit": 8.0, "float32": 32.0, "bfloat16": 16.0}
# Trainer and DeepSpeed write 0 for no clipping. Here it would zero every gradient.
_LIMIT = bounded(above=0)._replace(message="NAME is VALUE, but must be above 0, or None for no clipping")


class Common(TypedDict, total=False):
    kernel: str
    schedule: Schedule | None
    max_grad_norm: Annotated[float | None, Declared("engine", {None: math.nan}, _LIMIT)]
    skip_nonfinite: Annotated[bool, Declared("engine", _FLAG)]
    in_backward: Annotated[bool, Declared("engine", _FLAG)]
    master_weights: Annotated[bool, Declared("part", _FLAG)]
    state_dtype: Annotated[
        torch.dtype | Literal["8bit", "bfloat16", "float32"] | None,
        Declared("group", _BITS, wanted="8, 16 or 32 bits, or 0"),
    ]
    stochastic_rounding: Annotated[bool | None, Declared("group", _FLAG)]
    ema_decay: Annotated[float | None, Declared("group", {None: 0.0}, bounded(least=0, most=1))]


HELP = """\
Every optimizer also takes these, by keyword:

- kernel="auto": "native" is a generated kernel, and "portable" stock operators.
- schedule=None: one of scriptoptim.schedules, which advances within each step.
- max_grad_norm=None: clips the norm of all gradients together.
- skip_nonfinite=False: a step with an inf or NaN gradient changes nothing.
- in_backward=False: steps each parameter within backward, and frees its gradient.
- master_weights=False: keeps a float32 copy of bf16 and fp16 parameters.
- state_dtype=None: keeps the state in "float32", "bfloat16" or "8bit".
- stochastic_rounding=None: whether bf16 and fp16 are rounded at random.
- ema_decay=None: keeps a moving average of the weights, for eval_params().
"""

DECLARED: dict[str, Declared] = {
    name: hint.__metadata__[0]
    for name, hint in Common.__annotations__.items()
    if hasattr(hint, "__metadata__")
}
STORAGE = tuple(name for name, declared in DECLARED.items() if declared.scope == "group")
# Those that only say how numbers are kept, which an optimizer that loads a checkpoint decides for itself.
FORMATS = ("state_dtype", "stochastic_rounding")
ASSIGNABLE = tuple(name for name, declared in DECLARED.items() if declared.scope == "engine")
FLAGS = tuple(name for name, declared in DECLARED.items() if declared.words is _FLAG)
# An optimizer's settings are those that no group has for itself. Script has all but the schedule as numbers.
NUMBERS = tuple(name for name in DECLARED if name not in STORAGE)
NAMES = frozenset({"schedule", *NUMBERS})

Settings = dict[str, Any]


def encode(settings: Mapping[str, Any]) -> Options:
    """With the defaults of those that it lacks."""
    return {name: DECLARED[name].encode(name, settings.get(name, DECLARED[name].default)) for name in NUMBERS}


def decode(numbers: Options) -> Settings:
    return {name: DECLARED[name].decode(value) for name, value in numbers.items()}


def checked(common: Mapping[str, Any]) -> Settings:
    """All the settings, and the kernel."""
    kernel, schedule = common.get("kernel", "auto"), common.get("schedule")
    kernels.requested(kernel)
    if schedule is not None and not isinstance(schedule, Schedule):
        raise TypeError(f"schedule is a {type(schedule).__name__}, but must be one of scriptoptim.schedules")
    return {"kernel": kernel, "schedule": schedule, **decode(encode(common))}


def could_be(name: str, value: Any) -> bool:
    """Any other value, such as the name of a schedule, is a note that user code keeps under that name."""
    if name == "schedule":
        return isinstance(value, Schedule)
    return isinstance(value, int | float) or (value is None and name not in FLAGS)


def check_group(group: Group, settings: Settings) -> None:
    for name in NAMES.intersection(group):
        if could_be(name, group[name]) and group[name] != settings[name]:
            raise ValueError(
                f"a group has {name}={group[name]!r}, but {name} holds for all groups together: "
                "pass it to the optimizer, or give that group an optimizer of its own"
            )


class Setting:
    """An optimizer's attribute for one of its settings."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, opt: Any, cls: type | None = None) -> Any:
        if opt is None:
            return self
        notes = vars(opt)
        return notes[self.name] if self.name in notes else opt._driver.mirrors[0].settings()[self.name]

    def __set__(self, opt: Any, value: Any) -> None:
        if hasattr(opt, "_driver") and (self.name in ASSIGNABLE or could_be(self.name, value)):
            opt._driver.assign(self.name, value)
            vars(opt).pop(self.name, None)
        else:
            vars(opt)[self.name] = value
