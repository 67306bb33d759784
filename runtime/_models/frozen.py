"""What the graph tells of a model that is saved with no example."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from scriptoptim._models.modes import held_in_evaluation
from scriptoptim._models.recording import CHECKPOINTING
from scriptoptim.scripted import jit

_ADVICE = "Save the eager model, with example=batch"


def check_can_run(model: jit.ScriptModule) -> None:
    """A parametrization, such as `weight_norm`, compiles to a bare `raise`."""
    graph: Any = model.inlined_graph
    torch._C._jit_pass_constant_propagation(graph)
    for node in graph.nodes():
        if node.kind() == "prim::RaiseException":
            cause = node.inputsAt(0).toIValue() or "it raises"
            raise ValueError(
                f"the model compiles to TorchScript, but can never run there: {cause}. {_ADVICE}"
            )


def _traced_nodes(module: nn.Module) -> Iterator[Any]:
    """The operators that a trace put into its methods. Their source is a Python stack, unlike a script's."""
    if not isinstance(module, jit.ScriptModule) or module._c._has_method("_in_evaluation"):
        return
    for name in module._c._method_names():
        graph = module._c._get_method(name).graph  # Its nodes live only as long as it does.
        for node in graph.nodes():
            if node.kind().startswith("aten::") and re.match(r"\S.*\(\d+\): ", str(node.sourceRange())):
                yield node


def _frozen_mode(node: Any) -> bool | None:
    """The mode that an operator was traced in, if it depends on one."""
    if node.schema() == "(no schema)":
        return None
    arguments = torch._C.parse_schema(node.schema()).arguments
    given = {argument.name: value for argument, value in zip(arguments, node.inputs(), strict=False)}
    rates = [given[name].toIValue() for name in ("p", "dropout", "dropout_p") if name in given]
    if rates == [0] or ("running_mean" in given and given["running_mean"].type().kind() == "NoneType"):
        return None
    modes = [given[name].toIValue() for name in ("train", "training", "use_input_stats") if name in given]
    return modes[0] if modes else True if "dropout_p" in given and rates[0] else None


def _weights_read(module: nn.Module, node: Any) -> list[Tensor]:
    sources = [value.node() for value in node.inputs() if value.node().kind() == "prim::GetAttr"]
    own = [source.s("name") for source in sources if source.input().node().kind() == "prim::Param"]
    return [weight for name, weight in module.named_parameters(recurse=False) if name in own]


def _had_gradient(node: Any) -> bool | None:
    """Whether its result had one when it was traced. A trace from a file no longer knows."""
    kind = next(node.outputs()).type()
    if re.search(r"detach|_like|::new_|type_as|_as$|::to$", node.kind()) or kind.kind() != "TensorType":
        return None
    return kind.requires_grad() if kind.dtype() is not None and kind.dtype().is_floating_point else None


def check_trace(model: nn.Module, stepped: list[Tensor]) -> None:
    """Refuses a trace of the user's own that would train otherwise than its model."""
    held = {module for part in held_in_evaluation(model) for module in part.modules()}
    trained = {param for param in stepped if param.requires_grad}
    places: dict[bool | None, str] = {}
    for path, module in model.named_modules():
        for node in _traced_nodes(module):
            place = f"the {node.kind()} in {path or 'its forward'}"
            if module not in held and _frozen_mode(node) is False:
                raise ValueError(
                    f"the model was traced in evaluation mode, so {place} would stay so. {_ADVICE}"
                )
            if re.search(r"torch.utils.checkpoint\.py\(", str(node.sourceRange())):
                raise ValueError(f"{CHECKPOINTING} ({place})")
            if trained.intersection(_weights_read(module, node)):
                places.setdefault(_had_gradient(node), place)
    # All of it may have been traced without gradients, which does no harm.
    if True in places and False in places:
        raise ValueError(
            f"{places[False]} ran under no_grad, which a trace forgets, so it would train. {_ADVICE}"
        )


def stuck_in_training(model: nn.Module) -> tuple[bool, str]:
    """Whether it has a trace that `eval()` does not change, and a random operator there that has no mode."""
    nodes = [
        (_frozen_mode(node), node.kind() if node.isNondeterministic() else "")
        for module in model.modules()
        for node in _traced_nodes(module)
    ]
    draws = [
        kind for _, kind in nodes if kind and not re.search("dropout|attention|lstm|gru|rnn|rrelu", kind)
    ]
    return bool(draws) or any(mode for mode, _ in nodes), next(iter(draws), "")
