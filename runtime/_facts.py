"""What a host needs to know about an engine of any format."""

import json
from typing import Any, NamedTuple

from scriptoptim.scripted.state.store import Recipe


class Facts(NamedTuple):
    rule: str
    # One for each parameter, empty if it has none.
    names: list[str]
    recipe: Recipe
    # Whether the rule evaluates the loss itself, as LBFGS does.
    searches: bool
    native: bool


def facts_of(engine: Any) -> Facts:
    if engine.format > 1:
        recipe = Recipe(*engine._recipe())
        return Facts(
            engine._rule_name(), engine._param_names(), recipe, engine._searches(), engine._is_native()
        )
    # Format 1 has no accessors.
    said = json.loads(engine.describe())
    recipe = Recipe(*(said[name] for name in Recipe._fields))
    return Facts(said["rule"], said["names"], recipe, said["rule"] == "LBFGS", said["kernel"] == "native")
