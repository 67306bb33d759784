"""State dicts that others have written: those of the packages that the rules follow, and other rules'."""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from scriptoptim._native.graphs import update_graph
from scriptoptim._optim.state_dicts import StateDict
from scriptoptim._optim.sync.mirror import Mirror
from scriptoptim._optim.values import Group, Options
from scriptoptim.scripted.rules.prodigy import Prodigy

Entry = dict[str, Any]

# timm's names for our options.
_RENAMED = {"max_lr_snapshot": "max_lr", "caution": "cautious", "weight_decouple": "decoupled_weight_decay"}
# Other packages' switches, and the value that a rule with no such option amounts to.
_ASSUMED = {
    **dict.fromkeys(("bias_correction", "correct_bias", "weight_decouple"), True),
    **dict.fromkeys(("amsgrad", "caution", "corrected_weight_decay", "decouple_lr", "fixed_decay"), False),
    **dict.fromkeys(("cautious", "stable_adamw"), False),
    "clipping_threshold": None,
}
# An option that shows another rule, whose state has the same names.
_OTHERS_OPTIONS = {"StableAdamW": "amsgrad", "ScheduleFreeAdamW": "silent_sgd_phase"}
# What optimi keeps beside the state. Its compensation is less than a weight's last bit.
_OPTIMIS_OWN = ("kahan_comp", "eps_sq", "mean_square", "group")


def _group(mirror: Mirror, index: int, saved: Group) -> Group:
    spec, live, group = mirror.spec, mirror.groups.live[index], dict(saved)
    known = {*mirror.groups.defaults, *spec.unlisted}
    if "kahan_sum" in group and "kahan_sum" not in live and spec.name not in ("Lion", "StableAdamW"):
        raise ValueError(f"the state dict is optimi's, whose state does not mean what {spec.name}'s does")
    for key, names in spec.codec.parts.items():
        if key in known and key not in group and all(name in group for name in names):
            group[key] = tuple(map(group.pop, names))
    option = "momentum" if "betas" in known and "betas" not in group else _OTHERS_OPTIONS.get(spec.name)
    if spec.built_in and option in group and option not in live:
        raise ValueError(f"group {index} of the state dict has the option {option}: it is not {spec.name}'s")
    limit = group.get("max_grad_norm")
    if isinstance(limit, int | float) and limit != mirror.settings()["max_grad_norm"]:
        raise ValueError(
            f"group {index} of the state dict clips its gradients: "
            f"build the optimizer with max_grad_norm={limit}"
        )
    for theirs, ours in _RENAMED.items():
        value = group.pop(theirs, None) if theirs not in known and ours in known else None
        if value or (value is not None and ours in live):
            group[ours] = value
    for key in _ASSUMED.keys() & group.keys() - known - live.keys() if spec.built_in else ():
        if group[key] != _ASSUMED[key]:
            raise ValueError(
                f"group {index} of the state dict has {key}={group[key]!r}, which {spec.name} cannot do"
            )
    return group


def _unflatten_prodigys(entry: Entry, param: Tensor, is_sliced: bool) -> None:
    """prodigyopt flattens these two, and keeps a single 0 for first weights that are all 0."""
    if isinstance(sums := entry.get("s"), Tensor) and isinstance(first := entry.get("p0"), Tensor):
        if first.dim() == 0:
            entry["p0"] = first = first.expand(sums.shape)
        if not is_sliced and sums.shape == first.shape == (param.numel(),):
            entry.update(s=sums.reshape(param.shape), p0=first.reshape(param.shape))


def _flatten_soaps(entry: Entry) -> None:
    """pytorch-optimizer has lists, with an empty one for a dimension that it leaves alone."""
    if "Q" in entry:
        for name in ("GG", "Q"):
            entry.update((f"{name}_{dim}", each) for dim, each in enumerate(entry.pop(name)) if len(each))
        for name in ("precondition_frequency", "shampoo_beta"):
            entry.pop(name, None)
        entry["has_bases"] = 1.0


def as_ours(mirror: Mirror, state_dict: StateDict) -> StateDict:
    """It shares the tensors, and writes nothing."""
    state, groups, traits = dict(state_dict["state"]), [], mirror.template.traits
    for index, (saved, live) in enumerate(zip(state_dict["param_groups"], mirror.groups.live, strict=True)):
        groups.append(group := _group(mirror, index, saved))
        if "step" not in group and "kahan_sum" not in group and "d_numerator" not in group:
            continue
        entries = [dict(state.get(key, {})) for key in group["params"]]
        counts_by_group = "step" in group and not any("step" in entry for entry in entries)
        step = group.pop("step") if counts_by_group and not mirror.states.translator.hides_counts else None
        for key, entry, param in zip(group["params"], entries, live["params"], strict=True):
            for name in _OPTIMIS_OWN if "kahan_sum" in group else ():
                entry.pop(name, None)
            if step is not None and (entry or traits.counts_every_step):
                entry["step"] = step
            if traits.name == "Prodigy":
                _unflatten_prodigys(entry, param, mirror.spec.rule is not Prodigy)
            if traits.name == "SOAP":
                _flatten_soaps(entry)
            state[key] = entry
    return {**state_dict, "state": state, "param_groups": groups}


@functools.cache
def _keys_of_built_in_rules() -> list[set[str]]:
    from scriptoptim._optim import BUILT_IN

    found, all_on = [], defaultdict[str, float](lambda: 1.0)
    for spec in (cls._spec for cls in BUILT_IN.values()):
        states = [spec.rule().init(torch.ones(shape, device="cpu"), all_on) for shape in ((1,), (1, 1))]
        found.append({*getattr(spec.rule, "scalars", ()), *states[0], *states[1]})
    return found


def _reads_step(mirror: Mirror) -> bool:
    graph: Any = update_graph(mirror.template.part.module)
    return any(node.s("name") == "step" for node in graph.findAllNodes("prim::GetAttr"))


def check_entries(
    mirror: Mirror,
    entries: list[Entry],
    tensors: list[dict[str, Tensor]],
    notes: list[Entry],
    options: Options,
) -> None:
    """`tensors` are what the rule takes of each entry, and `notes` what is left.

    The engine finds a lacking tensor itself.
    """
    translator, name = mirror.states.translator, mirror.spec.name
    shows_counts = not (translator.hides_counts or translator.has_lists)
    counts, reads_step = translator.traits.scalar_names if shows_counts else [], None
    for index, (entry, own, other) in enumerate(zip(entries, tensors, notes, strict=True)):
        # Other keys alone may be user code's notes on a parameter that has not been stepped yet.
        if other and (own or "step" in entry or "momentum_buffer" in other):
            taken = {key.removesuffix("_scale") for key in own} - {
                "master_param",
                "ema_param",
                "training_param",
            }
            others = {key.removesuffix("_codes") for key in other}
            is_anothers = any(taken <= keys and keys & others for keys in _keys_of_built_in_rules())
            if is_anothers or (not own and translator.rule.init(torch.ones(1, 1, device="cpu"), options)):
                raise ValueError(
                    f"the state of parameter {index} has {', '.join(map(str, other))}: it is not {name}'s"
                )
        for count in counts if own else ():
            if count not in entry:
                reads_step = _reads_step(mirror) if reads_step is None else reads_step
                if count != "step" or reads_step:
                    raise ValueError(f"the state of parameter {index} has no '{count}', which {name} needs")
