"""Builds the scripted engine of a combination, and finds the engines in an artifact."""

from typing import Any

import torch

from scriptoptim.scripted import jit
from scriptoptim.scripted.combined import Combined


def parts_of(engine: Any) -> list[Any]:
    """The plain engines of a combination, or the engine itself."""
    return list(engine.parts.children()) if hasattr(engine, "parts") else [engine]


def attach_mutex(combined: Any) -> None:
    """Its lock sleeps too, once a part's does."""
    if combined._is_native():
        torch.ops.scriptoptim.attach_mutex(combined._c)


def make_combined(parts: list[Any]) -> jit.ScriptModule:
    with torch.device("cpu"), torch.inference_mode(False):  # For its lock's tensors.
        combined: jit.ScriptModule = jit.script(Combined(parts))
    attach_mutex(combined)
    return combined
