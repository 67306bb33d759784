"""Builds the scripted engine for a rule."""

import functools
from typing import Any

from scriptoptim._native.fingerprint import update_graph
from scriptoptim._native.lowering import NotElementwise, WritesGradients, lower
from scriptoptim.scripted import jit
from scriptoptim.scripted.batch import Traits
from scriptoptim.scripted.engine import Engine
from scriptoptim.scripted.kernels import Kernels
from scriptoptim.scripted.protocols import Fused, Rule
from scriptoptim.scripted.rule_graph import RuleGraph
from scriptoptim.scripted.store import Recipe, Store

_script_once = functools.cache(jit.script)


def _instance(cls: type | None) -> Any:
    if cls is None:
        return None
    _script_once(cls)
    return cls()


@functools.cache
def traits_of(rule: type, name: str) -> Traits:
    """What the rule declares as class attributes, and whether its graph is elementwise."""
    try:
        lower(update_graph(jit.script(RuleGraph(_instance(rule)))))
        elementwise = True
    except NotElementwise:
        elementwise = False
    except WritesGradients as error:
        raise ValueError(f"the rule {name} is not valid: {error}") from None
    scalars = {"step": 0.0, **getattr(rule, "scalars", {})}
    return Traits(
        name=name,
        elementwise=elementwise,
        takes_dense=getattr(rule, "_dense", True),
        takes_sparse=getattr(rule, "sparse", False),
        takes_complex=getattr(rule, "_complex", elementwise),
        matrices_only=getattr(rule, "_matrices_only", False),
        scalar_names=list(scalars),
        scalar_starts=[float(start) for start in scalars.values()],
    )


def make_engine(
    traits: Traits,
    recipe: Recipe,
    rule: type[Rule],
    fused: type[Fused] | None,
    search: type | None,
    schedule: Any,
) -> jit.ScriptModule:
    """An engine with no parameters or groups yet."""
    _script_once(Store)
    _script_once(Kernels)
    engine = Engine(Store(traits, recipe), _instance(rule), _instance(fused), _instance(search), schedule)
    scripted: jit.ScriptModule = jit.script(engine)
    return scripted
