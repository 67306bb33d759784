"""The names that a job's weights have in the eager model's state dict, which the runner's `export` writes."""

import weakref

from torch import Tensor, nn

from scriptoptim.scripted import jit

# A script or a trace shares its original's buffers, but knows neither the original nor which of them it
# leaves out of its state dict. So the modules that register buffers are noted, by their ids.
_with_buffers: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()
nn.modules.module.register_module_buffer_registration_hook(
    lambda module, *_: _with_buffers.update({id(module): module})
)


def _not_persistent() -> set[tuple[str, int]]:
    """The name and id of each such buffer."""
    return {
        (name, id(module._buffers.get(name)))
        for module in list(_with_buffers.values())
        for name in module._non_persistent_buffers_set
    }


def weight_names(given: nn.Module, scripted: jit.ScriptModule) -> dict[str, str]:
    """For each key of the eager state dict, the path of its tensor in `scripted`, the script of `given`."""
    held: dict[str, Tensor] = scripted.state_dict(keep_vars=True)
    if isinstance(given, jit.ScriptModule):
        left_out = _not_persistent()
        return {path: path for path in held if (path.rpartition(".")[2], id(held[path])) not in left_out}
    # A hook may rename an entry, as torch's checkpoint wrapper does.
    paths = {id(tensor): path for path, tensor in held.items()}
    names = {
        name: name if name in held else paths.get(id(value))
        for name, value in given.state_dict(keep_vars=True).items()
    }
    return {name: path for name, path in names.items() if path is not None}
