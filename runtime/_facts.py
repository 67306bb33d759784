"""What Python needs to know about an artifact. It alone tells the formats apart."""

import json
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from scriptoptim.scripted.jit import ScriptModule


class Source(NamedTuple):
    """A rule's name, and the module that has its graphs and takes its kernel."""

    rule: str
    module: ScriptModule


def engine_of(module: Any) -> Any:
    """The engine of a job, or the module itself."""
    return getattr(module, "engine", module)


def param_names(engine: Any) -> list[str]:
    """Empty for a parameter that has none."""
    return list(json.loads(engine.describe())["names"])


def searches(engine: Any) -> bool:
    """Whether the rule evaluates the loss itself."""
    return bool(engine._searches() if engine.format > 1 else json.loads(engine.describe())["rule"] == "LBFGS")


def needs_cuda_kernel(engine: Any) -> bool:
    """Whether the portable kernel would take thousands of launches."""
    return engine.format >= 3 and bool(engine._draws_random_bits())


def _old_parts(engine: Any) -> list[Any]:
    """Before format 3, a combination's parts were whole engines."""
    return list(engine.parts.children()) if hasattr(engine, "parts") else [engine]


def sources_of(artifact: Any) -> list[Source]:
    """One for each part."""
    if (engine := engine_of(artifact)).format >= 3:
        return list(map(Source, engine._rule_names(), engine.parts.children()))
    return [Source(json.loads(part.describe())["rule"], part) for part in _old_parts(engine)]


def state_tensors(engine: Any) -> list[Tensor]:
    return tree_leaves(
        engine._states() if engine.format >= 3 else [part._get_tensors() for part in _old_parts(engine)]
    )


def lock_owners(engine: Any) -> list[Any]:
    """The modules that have a `lock`, in the order in which a step takes them. Format 1's is its kernel's."""
    if engine.format >= 3:
        return [engine.shared]
    return list(dict.fromkeys([engine, *_old_parts(engine)])) if engine.format == 2 else []
