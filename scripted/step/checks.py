"""Everything that can be wrong with a step's input, found before the first write."""

import torch
from torch import Tensor

from scriptoptim.scripted.batch import Traits
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.tensors import difference, dtype_name, is_expanded, is_single_or_half, is_steppable


def check_replacement(store: Store, index: int, param: Tensor) -> None:
    found = difference(param, store.params[index], "the parameter")
    if found != "":
        raise ValueError(f"tensor {store.label(index)} {found}")


def param_fault(traits: Traits, param: Tensor) -> str:
    """Why the rule cannot step it, as the end of a sentence; or nothing."""
    fault = ""
    if param.layout != torch.strided:
        fault = "is not a dense tensor"
    elif not is_steppable(param) or (param.is_complex() and not traits.takes_complex):
        fault = f"has dtype {dtype_name(param)}"
    elif traits.matrices_only and param.dim() < 2:
        fault = f"has shape {list(param.size())} and so is no matrix"
    elif param.is_conj():
        fault = "is a conjugate view"
    return fault


def check_param(store: Store, index: int) -> None:
    traits = store.traits
    fault = param_fault(traits, store.params[index])
    if fault != "":
        raise RuntimeError(f"{traits.name} cannot step parameter {store.label(index)}, which {fault}")


def _check_sparse(store: Store, index: int, grad: Tensor) -> None:
    name, label = store.traits.name, store.label(index)
    if not store.traits.takes_sparse:
        raise RuntimeError(f"gradient {label} is sparse, but {name} takes dense gradients only")
    # A rule that works by rows decays those that are looked up, as FBGEMM does.
    if store.traits.reach != "row" and store.options[store.groups[index]].get("weight_decay", 0.0) != 0.0:
        raise RuntimeError(f"gradient {label} is sparse, which {name} cannot combine with weight_decay")
    # torch builds sparse tensors without looking at their indices. On a GPU, looking waits for it.
    if not grad.is_meta and grad._indices().numel() > 0:
        for dim, places in enumerate(grad._indices().unbind(0)):
            least, most = torch.aminmax(places)
            if int(least) < 0 or int(most) >= grad.size(dim):
                place = int(least) if int(least) < 0 else int(most)
                raise ValueError(
                    f"gradient {label} has index {place} in dimension {dim}, which has size {grad.size(dim)}"
                )


def check_gradient(store: Store, index: int, grad: Tensor) -> None:
    param = store.params[index]
    found = difference(grad, param, "the parameter")
    if found != "" and is_single_or_half(grad) and is_single_or_half(param):  # Both are stepped in float32.
        like = torch.empty([], dtype=grad.dtype, device=param.device).expand(param.size())
        found = difference(grad, like, "the parameter")
    if found != "":
        raise ValueError(f"gradient {store.label(index)} {found}")
    if grad.layout == torch.strided:
        if not store.traits.takes_dense:
            raise RuntimeError(
                f"gradient {store.label(index)} is dense, but {store.traits.name} takes sparse gradients only"
            )
    elif grad.layout == torch.sparse_coo:
        _check_sparse(store, index, grad)
    else:
        raise RuntimeError(f"gradient {store.label(index)} is neither dense nor in the sparse COO layout")
    if param.layout == torch.strided and is_expanded(param):
        raise RuntimeError(f"parameter {store.label(index)} is expanded: its elements share memory")
