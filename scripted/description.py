"""`describe()`: an engine as JSON."""

import math

from scriptoptim.scripted.control import Control
from scriptoptim.scripted.part import Part


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "null"
    text = str(value)
    return text + "0" if text.endswith(".") else text


def _string(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _object(fields: dict[str, str]) -> str:
    return "{" + ", ".join([_string(key) + ": " + value for key, value in fields.items()]) + "}"


def _schedule(parts: list[Part]) -> str:
    """Unless all parts have the same, it names each one's."""
    names: list[str] = []
    for part in parts:
        schedule = part.schedule
        names.append("None" if schedule is None else schedule.name())
    if names.count(names[0]) < len(names):
        return _string("+".join(names))
    return "null" if names[0] == "None" else _string(names[0])


def describe(control: Control, parts: list[Part], format: int, torch_version: str) -> str:
    settings = control.settings.copy()
    groups: list[str] = []
    names: list[str] = []
    for part in parts:
        for name, value in part.store.settings.items():
            settings[name] = max(value, settings.get(name, value))
        for group, options in enumerate(part.store.options):
            numbers = _object({name: _number(value) for name, value in options.items()})
            groups.append(_object({"params": str(part.store.groups.count(group)), "options": numbers}))
        names.extend([_string(name) for name in part.store.names])
    natively = sum([part.kernels.last_step[0] for part in parts])
    portably = sum([part.kernels.last_step[1] for part in parts])
    fields = {
        "format": str(format),
        "torch": _string(torch_version),
        "rule": _string("+".join([part.store.traits.name for part in parts])),
        "kernel": _string(
            "native" if any([part.kernels.native is not None for part in parts]) else "portable"
        ),
        "last_step": _object({"native": str(natively), "portable": str(portably)}),
        "steps": str(control.steps),
        "skipped": str(control.skipped),
        "schedule": _schedule(parts),
    }
    for name, value in settings.items():
        fields[name] = str(value != 0.0).lower() if name in control.flags else _number(value)
    fields["groups"] = "[" + ", ".join(groups) + "]"
    fields["names"] = "[" + ", ".join(names) + "]"
    return _object(fields)
