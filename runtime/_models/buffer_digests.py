"""What lets the runner's `export --trainable` tell the buffers that training has moved."""

import ctypes
import hashlib
import json
from typing import Any

import torch
from torch import Tensor, nn


def _digest(buffer: Tensor) -> str:
    """As cpp/deploy/weights.cpp works it out."""
    plain = buffer.detach().cpu().resolve_conj().resolve_neg().contiguous()
    contents = (ctypes.c_char * plain.nbytes).from_address(plain.data_ptr())
    return hashlib.sha1(contents, usedforsecurity=False).hexdigest()


def buffer_digests(engine: Any, model: nn.Module) -> dict[str, str]:
    """Empty if training has begun, since any buffer may then have moved."""
    if json.loads(engine.describe())["steps"] > 0:
        return {}
    return {
        path: _digest(buffer)
        for path, buffer in model.named_buffers(remove_duplicate=False)
        if buffer.layout == torch.strided and not buffer.is_meta
    }
