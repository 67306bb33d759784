"""The user's example batch, and a model's output as TorchScript can hold it."""

import dataclasses
import inspect
import keyword
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

Batch = Sequence[Tensor] | Mapping[str, Any] | Tensor
Output = Tensor | tuple[Tensor, ...] | dict[str, Tensor]

_Kind = inspect.Parameter
# As in cpp/data/columns.cpp.
_TARGETS = ("label", "labels", "target", "targets", "y")


class Example(NamedTuple):
    # In the order of the job's arguments.
    inputs: dict[str, Tensor]
    target: Tensor | None
    by_keyword: bool
    # Keyword arguments that are no tensors, such as `use_cache=False`. A trace has them built in.
    constants: dict[str, Any]

    def call(self, model: nn.Module) -> Any:
        return model(**self.inputs, **self.constants) if self.by_keyword else model(*self.inputs.values())

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Example":
        inputs = {name: change(tensor) for name, tensor in self.inputs.items()}
        return self._replace(inputs=inputs, target=None if self.target is None else change(self.target))

    def copy(self) -> "Example":
        """A model may write its inputs, and the tracer takes one tensor under two names for one input."""
        return self.mapped(lambda tensor: tensor.detach().clone())

    def without(self, names: Sequence[str]) -> "Example":
        return self._replace(inputs={k: v for k, v in self.inputs.items() if k not in names})

    def with_another_row(self, axis: int) -> "Example":
        """The last one is repeated, so that lengths in order stay in order."""
        first = next(iter(self.inputs.values()))
        rows = first.size(axis) if first.dim() > axis else -1

        def longer(tensor: Tensor) -> Tensor:
            fitting = [dim for dim in (axis, 0) if dim < tensor.dim() and tensor.size(dim) == rows]
            if not fitting or tensor.layout != torch.strided:
                return tensor
            return torch.cat([tensor, tensor.narrow(fitting[0], rows - 1, 1)], fitting[0])

        return self.mapped(longer)


def _key_of_target(keys: list[str], named: list[str]) -> str:
    for fitting in ([key for key in keys if key not in named], [key for key in keys if key in _TARGETS]):
        if len(fitting) == 1:
            return fitting[0]
    raise ValueError(
        f"the loss needs one of the example's {', '.join(map(str, keys))} as its target: "
        "call that one 'target'"
    )


def read_example(batch: Batch, model: nn.Module, has_loss: bool) -> Example:
    parameters = inspect.signature(model.forward).parameters
    named = [k for k, p in parameters.items() if p.kind not in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)]
    if not isinstance(batch, Mapping | list | tuple | Tensor):
        raise TypeError(f"example is a {type(batch).__name__}, but must be a list or a dict of tensors")
    given: dict[Any, Tensor] = (
        dict(batch)
        if isinstance(batch, Mapping)
        else dict(enumerate([batch] if torch.is_tensor(batch) else batch))
    )
    plain = [k for k, v in given.items() if isinstance(k, str) and isinstance(v, int | float | str | None)]
    constants = {key: given.pop(key) for key in plain}
    for key, value in given.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"example[{key!r}] is a {type(value).__name__}, but must be a tensor")
    if len(given) < 1 + has_loss:
        raise ValueError(f"example has {len(given)} tensors, but needs an input{' and a target' * has_loss}")
    target = None
    if has_loss:
        target = given.pop(
            _key_of_target(list(given), named) if isinstance(batch, Mapping) else len(given) - 1
        )
    if not isinstance(batch, Mapping):
        names = [name for name in named if parameters[name].kind is not _Kind.KEYWORD_ONLY]
        names += [f"input{place}" for place in range(len(names), len(given))]
        return Example(dict(zip(names, given.values(), strict=False)), target, False, {})
    for key in given:
        if not (isinstance(key, str) and key.isascii() and key.isidentifier()) or keyword.iskeyword(key):
            raise ValueError(f"example has the key {key!r}, which cannot name an argument")
    order = sorted(given, key=lambda key: named.index(key) if key in named else len(named))
    return Example({key: given[key] for key in order}, target, True, constants)


def _leaves(output: Any) -> tuple[dict[str, Any], Callable[[list[Any]], Any]]:
    """By their paths, and the way to make such an output of others."""
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping | type):
        leaves, make = _leaves(
            {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
        )
        return leaves, lambda others: dataclasses.replace(output, **make(others))
    pairs, spec = pytree.tree_flatten_with_path(dict(output) if isinstance(output, Mapping) else output)
    leaves = {".".join(str(key).strip("[].'") for key in path): leaf for path, leaf in pairs}
    if isinstance(output, Mapping):
        return leaves, lambda others: type(output)(**pytree.tree_unflatten(others, spec))
    return leaves, lambda others: pytree.tree_unflatten(others, spec)


def named_tensors(output: Any) -> dict[str, Tensor]:
    """What is no tensor, such as a cache, is left out."""
    return {name: leaf for name, leaf in _leaves(output)[0].items() if isinstance(leaf, Tensor)}


def scriptable(output: Any) -> Output:
    """A tensor or a plain tuple of them stays what it is. Any other output becomes a dict."""
    if isinstance(output, Tensor):
        return output
    if type(output) in (tuple, list) and output and all(map(torch.is_tensor, output)):
        return tuple(output)
    if not (tensors := named_tensors(output)):
        raise ValueError(f"the model returns a {type(output).__name__}, with no tensor in it")
    return tensors


def as_eager(output: Output, like: Any) -> Any:
    """The inverse of `scriptable`. `like` is another output of the model."""
    (leaves, make), tensors = _leaves(like), named_tensors(output)
    return make([tensors.get(name, leaf) for name, leaf in leaves.items()])


def own_loss(output: Any) -> Tensor | None:
    """Of a model that is saved with no loss."""
    return output if isinstance(output, Tensor) else named_tensors(output).get("loss")
