"""Reads a user's rule from its graphs, once: refuses it, or completes what it declares."""

import torch

from scriptoptim._native.graphs import all_nodes, constant_of, inlined, update_graph
from scriptoptim._native.probes import first_states, tested_options
from scriptoptim._optim.own.aliases import ANYWHERE, Aliases, Thing, holding, name_of
from scriptoptim._optim.own.effects import check_effects, check_keys
from scriptoptim._optim.own.errors import Fault, refusing
from scriptoptim._optim.own.lost_writes import check_foreach_writes, check_results_are_kept
from scriptoptim._optim.own.storage import History, infer_marks
from scriptoptim.scripted import jit
from scriptoptim.scripted.batch import Traits

# What they do is not in the graph.
_CALLS = ("PythonOp", "CallMethod", "fork")


def _self() -> Thing:
    """It stands for all that can be reached from it, too."""
    itself = Thing(True, "self")
    itself.items[ANYWHERE].add(itself)
    return itself


def _batch(keys: list[str]) -> Thing:
    def tensors(role: str, key: str = "") -> Thing:
        return holding(role, {ANYWHERE: Thing(True, role, key)}, key)

    state = holding("state", {key: tensors("state", key) for key in keys})
    lists: dict[object, Thing] = {role: tensors(role) for role in ("params", "grads")}
    return holding("batch", {**lists, "state": state, "scalars": Thing(False, "scalars")})


def _strings(graph: torch.Graph) -> list[str]:
    constants = (constant_of(node.output()) for node in all_nodes(graph) if name_of(node) == "Constant")
    return [constant for constant in constants if isinstance(constant, str)]


def _needs_all_rows(module: jit.ScriptModule) -> bool:
    # Large tensors too, since a rule may factor only their state.
    for lengths, device in (((17, 19, 23), "cpu"), ((100003, 10007, 1009), "meta")):
        for rank, state in first_states(module, lengths, device):
            if rank > 0 and any(value.shape[:1] != lengths[:1] for value in state.values()):
                return True
    return False


def _reads_whole_tensors(init: History) -> bool:
    """A piece's whole shape, as in `torch.zeros(param.shape)`, is as good as the tensor's."""
    return any(
        init.reduces(each) or each.name in ("numel", "dim") or (each.name == "size" and len(each.args) > 1)
        for each in init.operations
    )


def _check_names(traits: Traits, keys: list[str], has_others: bool) -> None:
    if taken := {*traits.scalar_names, "master_param", "ema_param", "training_param"}.intersection(keys):
        raise Fault(f"init makes '{min(taken)}', but that name is taken")
    if (unknown := {*traits.weights, *traits.never_negative}.difference(keys)) and not has_others:
        raise Fault(
            f"it marks '{min(unknown)}', but its init makes no such state; it makes {', '.join(keys)}"
        )


def examined(rule: type, module: jit.ScriptModule, traits: Traits) -> Traits:
    """Raises ValueError if the rule is wrong on any branch."""
    init, update = inlined(module, "_init"), update_graph(module)
    in_init = Aliases(init, [_self(), Thing(True, "params"), Thing(False, "options")])
    first: dict[object, set[Thing]] = {}
    for state in in_init.of(next(init.outputs())):
        for key, tensors in state.items.items():
            first[key] = first.get(key, set()) | tensors
    # Where `init` computes names, the graph does not tell them all.
    computed = first.pop(ANYWHERE, set())
    made = [*map(str, first), *(key for _, state in first_states(module) for key in state)]
    keys = list(dict.fromkeys(made))
    in_update = Aliases(
        update, [_self(), _batch(keys + _strings(update) * bool(computed)), Thing(False, "options")]
    )
    known = {"options": list(module.defaults), "scalars": traits.scalar_names[1:]}

    with refusing(traits.name):
        _check_names(traits, keys, bool(computed))
        check_foreach_writes(rule, update)
        check_effects("init", init, in_init)
        changed = check_effects("update", update, in_update)
        check_keys(init, in_init, known)
        check_keys(update, in_update, known if computed else known | {"state": keys})
        if not any(name_of(node) in _CALLS for node in all_nodes(update)):
            check_results_are_kept(rule, {(thing.role, thing.key) for thing in changed})

    starts = {key: first.get(key, set()) | computed for key in keys}
    history = History(init, in_init)
    marks = infer_marks(history, starts, History(update, in_update))
    weights = marks.weights - (set(traits.never_negative) - marks.cancelling)
    thresholds = [
        name
        for name, values in tested_options(init).items()
        if name in module.defaults and any(abs(value) > 1.0 for value in values)
    ]
    return traits._replace(
        weights=sorted({*traits.weights, *weights}),
        never_negative=sorted({*traits.never_negative, *marks.never_negative}),
        cancelling=sorted({*traits.cancelling, *marks.cancelling}),
        copies_first_state=True,
        needs_all_rows=traits.takes_sparse and traits.reach != "element" and _needs_all_rows(module),
        starts_from_whole=_reads_whole_tensors(history),
        thresholds=thresholds,
        entries=keys,
    )
