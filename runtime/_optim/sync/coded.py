"""The names of 8-bit state in `opt.state`.

torch.optim and torch.distributed.checkpoint cast whatever they find under a name that they know, and would
take codes for values. So the codes of `exp_avg` show as `exp_avg_codes`, beside `exp_avg_scale`.
"""

from collections.abc import Collection

from torch import Tensor

from scriptoptim.scripted.state.codes import is_code, scale_key

_CODES = "_codes"


def keys_for(name: str) -> tuple[str, ...]:
    return name, name + _CODES, scale_key(name)


def coded_names(tensors: dict[str, Tensor]) -> list[str]:
    """Of the engine's tensors."""
    return [name for name, value in tensors.items() if scale_key(name) in tensors and is_code(value.dtype)]


def as_shown(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    coded = coded_names(tensors)
    return (
        {key + _CODES if key in coded else key: value for key, value in tensors.items()} if coded else tensors
    )


def as_stored(tensors: dict[str, Tensor], keys: Collection[str]) -> dict[str, Tensor]:
    """Where user code has put values beside the codes, the values win."""
    result = tensors.copy()
    for key, codes in tensors.items():
        if key.endswith(_CODES) and (name := key.removesuffix(_CODES)) in keys:
            if name not in tensors:
                if not is_code(codes.dtype):
                    raise ValueError(f"state '{key}' has dtype {codes.dtype}, but must be int8 or uint8")
                result[name] = result.pop(key)
            elif scale_key(name) in tensors:
                del result[key], result[scale_key(name)]
    return result
