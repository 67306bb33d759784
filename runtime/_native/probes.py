"""Tries a rule's `init`, to learn which entries of state it can make and what shapes they have."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from scriptoptim._native import shapes
from scriptoptim._native.graphs import all_nodes, constant_of, inlined
from scriptoptim._native.operators import COMPARISONS
from scriptoptim.scripted import jit


def _both_ways(option: torch.Value) -> Iterator[float]:
    """For each test of the option, values on either side of it."""
    for use in option.uses():
        test = use.user.kind().removeprefix("aten::")
        if test in ("Int", "Float"):
            yield from _both_ways(use.user.output())
        elif test in ("Bool", "isnan", "isfinite"):
            yield from (0.0 if test == "Bool" else math.nan, 1.0)
        elif test in COMPARISONS:
            bound = constant_of(use.user.inputsAt(1 - use.offset))
            if not isinstance(bound, int | float):
                yield from (1.0, 2.0)
                continue
            if test in (("le", "gt") if use.offset else ("lt", "ge")):
                yield bound / 2 if bound > 0 else bound - 1.0
            yield from (float(bound), bound + 1.0)


def tested_options(init: torch.Graph) -> dict[str, list[float]]:
    """The options that `init` branches on, each with values that take its branches."""
    found: dict[str, list[float]] = {}
    for node in all_nodes(init):
        is_lookup = node.kind() in ("aten::__getitem__", "aten::get")
        if is_lookup and isinstance(name := constant_of(node.inputsAt(1)), str):
            found.setdefault(name, []).extend(_both_ways(node.output()))
    return {name: values for name, values in found.items() if values}


def _trials(engine: jit.ScriptModule) -> list[dict[str, float]]:
    """The rule's default options first. One is changed only to a value that `init` itself tests for: an
    arbitrary 0, as a stride or a modulus, could end the process."""
    init = inlined(engine, "_init")
    constants = (constant_of(node.output()) for node in all_nodes(init) if node.kind() == "prim::Constant")
    # Built-in rules and files before format 3 have no defaults.
    usual = {name: 1.0 for name in constants if isinstance(name, str)} | getattr(engine, "defaults", {})
    tested = tested_options(init)
    trials = [usual, *(usual | {name: values[end] for name, values in tested.items()} for end in (0, -1))]
    trials += [trial | {name: value} for trial in trials for name in tested for value in tested[name]]
    return list({str(trial): trial for trial in trials}.values())


def first_states(
    engine: jit.ScriptModule, lengths: Sequence[int] = shapes.PROBE, device: str = "cpu"
) -> list[tuple[int, dict[str, Tensor]]]:
    """What `init` makes for each number of dimensions that it takes, and for options of every kind."""
    found = []
    with torch.random.fork_rng(devices=[]), jit.optimized_execution(False):
        for rank, options in itertools.product(range(len(lengths) + 1), _trials(engine)):
            param = torch.ones(lengths[:rank], dtype=torch.float32, device=device)
            try:
                found.append((rank, engine._init(param, options)))
            except (RuntimeError, LookupError, jit.Error):  # The rule is for other shapes or options.
                continue
    return found


def required_state(engine: jit.ScriptModule) -> list[str]:
    """The entries that `init` makes for every parameter and all options that it takes."""
    states = [state for _, state in first_states(engine)]
    return [key for key in states[0] if all(key in state for state in states)] if states else []
