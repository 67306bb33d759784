"""The engines that do a part's work on other tensors than its own."""

import functools
from typing import Any

from torch import Tensor

from scriptoptim._native import kernels
from scriptoptim._optim.engines import new_editor, template_of
from scriptoptim._optim.spec import Spec
from scriptoptim._optim.sync.mirror import Mirror
from scriptoptim._source import define_module
from scriptoptim.scripted import jit
from scriptoptim.scripted.parallel.phases import Deputy

Grads = list[Tensor | None]


@functools.cache
def spec_of_round(name: str, source: str) -> Spec:
    return Spec(name, define_module(source).Round)


def new_deputy(mirror: Mirror, spec: Spec, params: list[Tensor], is_native: bool) -> Any:
    """If it `is_native`, "auto" chooses the native kernel on a GPU too."""
    engine = new_editor(spec).engine
    if is_native:
        kernels.attach(template_of(spec).part, getattr(engine.parts, "0"), params, mirror.kernel, True, False)
    return jit.script(Deputy(jit.wrap(engine), jit.wrap(mirror.editor.engine)))._c


def only(grads: Grads, indices: Any) -> Grads:
    return [grad if index in indices else None for index, grad in enumerate(grads)]
