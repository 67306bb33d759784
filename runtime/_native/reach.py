"""How far an element's update reads. That alone decides how the tensors may be batched, packed or cut."""

import contextlib

from scriptoptim._native.errors import NoKernel
from scriptoptim._native.flow import crosses_tensors
from scriptoptim._native.forms import forms_of
from scriptoptim._native.graphs import update_graph
from scriptoptim.scripted.jit import ScriptModule


def reach_of(engine: ScriptModule) -> str:
    """`Traits.reach`. The rule's programs tell it, or where it has none, the flow of data in its graph."""
    with contextlib.suppress(NoKernel):
        if reach := forms_of(engine).reach:
            return reach
    return "batch" if crosses_tensors(update_graph(engine)) else "tensor"
