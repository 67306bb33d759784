"""Builds the scripted engine for a rule."""

import copy
import functools
from typing import Any, NamedTuple

import torch

from scriptoptim._facts import Source, sources_of
from scriptoptim._native.flow import picks_tensors
from scriptoptim._native.graphs import update_graph
from scriptoptim._native.probes import required_state
from scriptoptim._native.reach import reach_of
from scriptoptim._optim import settings
from scriptoptim._optim.own.compiling import compile_rule, is_users
from scriptoptim._optim.own.examine import examined
from scriptoptim._optim.spec import Spec
from scriptoptim._optim.sync.entries import Translator
from scriptoptim.scripted import jit
from scriptoptim.scripted.batch import Traits
from scriptoptim.scripted.control import Control
from scriptoptim.scripted.editor import Editor, Stepper
from scriptoptim.scripted.engine import Engine, Shared
from scriptoptim.scripted.lock import Lock
from scriptoptim.scripted.part import AveragedPartModule, Part, PartModule, RuleGraph
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.step.gpu_step import Gpu
from scriptoptim.scripted.step.moving_average import AveragedFused, AveragedRule

_script_once = functools.cache(jit.script)


def _instance(cls: type | None, *arguments: Any) -> Any:
    if cls is None:
        return None
    (compile_rule if is_users(cls) else _script_once)(cls)
    return cls(*arguments)


@functools.cache
def traits_of(rule: type, name: str) -> Traits:
    """What the rule declares as class attributes, and the reach of its graph."""
    module, matrices_only = jit.script(RuleGraph(_instance(rule))), getattr(rule, "_matrices_only", False)
    # Such a rule lists or stacks tensors only to save calls, which its graph does not show.
    reach = "tensor" if matrices_only or hasattr(rule, "_by_tensor") else reach_of(module)
    scalars = {"step": 0.0, **getattr(rule, "scalars", {})}
    traits = Traits(
        name=name,
        reach=reach,
        takes_dense=getattr(rule, "_dense", True),
        takes_sparse=getattr(rule, "sparse", False),
        takes_complex=getattr(rule, "_complex", reach == "element"),
        matrices_only=matrices_only,
        scalar_names=list(scalars),
        scalar_starts=[float(start) for start in scalars.values()],
        counts_every_step=getattr(rule, "_counts_every_step", False),
        sums_over_all=hasattr(rule, "_sums_over_all"),
        weights=list(getattr(rule, "weights", ())),
        never_negative=list(getattr(rule, "never_negative", ())),
        cancelling=list(getattr(rule, "_cancelling", ())),
        picks_tensors=picks_tensors(update_graph(module)),
        keeps_average=False,
        only_measures=getattr(rule, "_only_measures", False),
        required=required_state(module),
        copies_first_state=False,
        needs_all_rows=False,
        starts_from_whole=False,
        thresholds=list(getattr(rule, "_thresholds", ())),
        entries=[],
    )
    return examined(rule, module, traits) if is_users(rule) else traits


class Template(NamedTuple):
    """An editor with no parameters or groups, which is only ever copied, and what holds for all its
    copies."""

    editor: jit.ScriptModule
    part: Source
    traits: Traits
    translator: Translator


@functools.cache
def template_of(spec: Spec) -> Template:
    for cls in (Control, Gpu, Lock, Part):
        _script_once(cls)
    traits, numbers = traits_of(spec.rule, spec.name), settings.encode({})
    common = {name: numbers.pop(name) for name in settings.ASSIGNABLE}
    rule, fused = _instance(spec.rule), _instance(spec.fused)
    adapting, averaging = (
        rule if hasattr(rule, name) else None for name in ("_advance_groups", "_moved_weights")
    )
    stepping, kind = rule, PartModule
    if spec.keeps_average:
        entries = [*traits.entries, "ema_param", "training_param"]
        traits = traits._replace(keeps_average=True, weights=[*traits.weights, "ema_param"], entries=entries)
        stepping, kind = _instance(AveragedRule, rule), AveragedPartModule
        fused = fused and _instance(AveragedFused, fused)
    with torch.device("cpu"), torch.inference_mode(False):  # For the engine's own tensors.
        store = Store(traits, spec.all_ranges, numbers, list(settings.STORAGE))
        part = Part(store, stepping, fused, _instance(spec.search), adapting, averaging, None)
        editor = jit.script(Editor(Engine(Shared(Control(common, list(settings.FLAGS))), [kind(rule, part)])))
    return Template(editor, sources_of(editor)[0], traits, Translator(spec.entries, traits, spec.rule()))


def new_editor(spec: Spec) -> Any:
    """A copy, since scripting a module reads all its source again.

    It is torch's bare module, with no `nn.Module` around it.
    """
    return copy.deepcopy(template_of(spec).editor._c)


def stepper_over(editors: list[Any]) -> Any:
    """With an engine that has the editors' very parts, and what the first one's shares."""
    parts = [jit.wrap(getattr(editor.engine.parts, "0")) for editor in editors]
    return jit.script(Stepper(Engine(jit.wrap(editors[0].engine.shared), parts)))._c
