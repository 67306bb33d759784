"""Reads the built-in classes' signatures and specs into the modules of `scripted/by_name.py`."""

import dataclasses
import inspect

from scriptoptim import schedules
from scriptoptim._optim import BUILT_IN, settings
from scriptoptim._optim.base import Optimizer
from scriptoptim._optim.engines import Template, template_of
from scriptoptim._optim.options import HINTS
from scriptoptim._optim.spec import Spec
from scriptoptim.scripted import jit
from scriptoptim.scripted.by_name import Constructor, OptionsMaker, ScheduleMaker, Signature

_REQUIRED = inspect.Parameter.empty


def options_maker(cls: type[Optimizer]) -> jit.ScriptModule:
    spec, codec = cls._spec, cls._spec.codec
    own = {
        k: v.default
        for k, v in inspect.signature(cls).parameters.items()
        if k not in ("params", "common", *HINTS, *spec.aliases)
    }
    named = codec.by_name(own, own)
    constructor = Constructor(
        name=spec.name,
        names=[*named, *settings.DECLARED],
        defaults={
            name: codec.encode_one(name, value)
            for name, value in named.items()
            if value not in (None, _REQUIRED)
        },
        required=[name for name, value in named.items() if value is _REQUIRED],
        nones=dict(codec.nones),
        ranges=spec.all_ranges,
        added=codec.encode(spec.fixed | spec.kept, [*spec.fixed, *spec.kept]),
        unlisted=list(spec.unlisted),
        settings=list(settings.NUMBERS),
        storage=list(settings.STORAGE),
        rounds_at_random=codec.rounds_at_random,
        variants=list(spec.of_variants),
        schedule_keys=list(schedules.Schedule._group_keys),
    )
    scripted: jit.ScriptModule = jit.script(
        OptionsMaker(constructor, jit.script(spec.derive), spec.eager_state)
    )
    return scripted


def built_in_specs() -> dict[str, Spec]:
    """For each rule and each variant, under the name that its maker gives."""
    specs = {}
    for name, cls in BUILT_IN.items():
        specs[name] = spec = cls._spec
        specs.update((f"{name}.{option}", own) for option, own in spec.of_variants.items())
    averaging = {name: spec for name, spec in specs.items() if not hasattr(spec.rule, "_moved_weights")}
    specs.update((f"{name}.ema_decay", spec.with_average) for name, spec in averaging.items())
    return specs


def built_in_templates() -> dict[str, Template]:
    return {name: template_of(spec) for name, spec in built_in_specs().items()}


def _signature(kind: type[schedules.Schedule]) -> Signature:
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    return Signature(
        names=[name for name in defaults if name not in ("schedulers", "scale_fn")],
        required=[name for name, value in defaults.items() if value is dataclasses.MISSING],
        numbers={name: float(value) for name, value in defaults.items() if isinstance(value, int | float)},
        words={name: value for name, value in defaults.items() if isinstance(value, str)},
        per_group=list(kind._per_group),
    )


def schedule_maker() -> jit.ScriptModule:
    kinds = {name: getattr(schedules, name) for name in schedules.__all__ if name != "Schedule"}
    scripted: jit.ScriptModule = jit.script(ScheduleMaker({k: _signature(v) for k, v in kinds.items()}))
    return scripted
