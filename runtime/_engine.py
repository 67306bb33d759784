"""Builds the scripted engine for a rule."""

import copy
import functools
from typing import Any

import torch

from scriptoptim._native.errors import InvalidRule
from scriptoptim._native.graphs import update_graph
from scriptoptim._native.lost_writes import check_writes
from scriptoptim._native.reach import reach_of
from scriptoptim.scripted import jit
from scriptoptim.scripted.batch import Traits
from scriptoptim.scripted.engine import Engine
from scriptoptim.scripted.lock import Lock
from scriptoptim.scripted.protocols import Fused, Rule
from scriptoptim.scripted.rule_graph import RuleGraph
from scriptoptim.scripted.state.schema import Schemas
from scriptoptim.scripted.state.store import Recipe, Store
from scriptoptim.scripted.step.kernels import Kernels

_script_once = functools.cache(jit.script)


def _instance(cls: type | None) -> Any:
    if cls is None:
        return None
    _script_once(cls)
    return cls()


@functools.cache
def traits_of(rule: type, name: str) -> Traits:
    """What the rule declares as class attributes, and the reach of its graph."""
    module, matrices_only = jit.script(RuleGraph(_instance(rule))), getattr(rule, "_matrices_only", False)
    try:
        check_writes(rule, update_graph(module))
        # Such a rule stacks tensors only to save calls, which its graph does not show.
        reach = "tensor" if matrices_only else reach_of(module)
    except InvalidRule as error:
        raise ValueError(f"the rule {name} is not valid: {error}") from None
    scalars = {"step": 0.0, **getattr(rule, "scalars", {})}
    return Traits(
        name=name,
        reach=reach,
        takes_dense=getattr(rule, "_dense", True),
        takes_sparse=getattr(rule, "sparse", False),
        takes_complex=getattr(rule, "_complex", reach == "element"),
        matrices_only=matrices_only,
        scalar_names=list(scalars),
        scalar_starts=[float(start) for start in scalars.values()],
        counts_every_step=getattr(rule, "_counts_every_step", False),
        sums_over_all=getattr(rule, "_sums_over_all", False),
        weights=list(getattr(rule, "weights", ())),
        never_negative=list(getattr(rule, "never_negative", ())),
        cancelling=list(getattr(rule, "_cancelling", ())),
    )


@functools.cache
def _template(
    rule: type[Rule], name: str, fused: type[Fused] | None, search: type | None
) -> jit.ScriptModule:
    for part in (Store, Schemas, Kernels, Lock):
        _script_once(part)
    traits = traits_of(rule, name)
    with torch.device("cpu"):  # The engine's own tensors, whatever the default device is.
        store = Store(traits, Recipe(None, False, False))
        parts = _instance(rule), _instance(fused), _instance(search)
        engine: jit.ScriptModule = jit.script(Engine(store, *parts, None))
    return engine


def make_engine(
    name: str, recipe: Recipe, rule: type[Rule], fused: type[Fused] | None, search: type | None, schedule: Any
) -> jit.ScriptModule:
    """An engine with no parameters or groups yet.

    It is a copy, since scripting a module reads all its source again even when it has been compiled.
    """
    engine = copy.deepcopy(_template(rule, name, fused, search))
    engine._set_recipe(recipe)
    if schedule is not None:
        engine._c.setattr("schedule", schedule)
    return engine
