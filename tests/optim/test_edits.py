"""Programs edit `opt.state` and `opt.param_groups` between steps. The next step honours it."""

import copy
from collections import defaultdict

import pytest
import torch
from reference import KERNELS, Twins, assert_same

import scriptoptim as so

EDITS = {}


def edit(function):
    EDITS[function.__name__] = function
    return function


def tensor_keys(entry):
    return [key for key, value in entry.items() if getattr(value, "ndim", 0)]


@edit
def set_rate(opt, params):
    opt.param_groups[0]["lr"] = 0.5


@edit
def maximize_one_group(opt, params):
    opt.param_groups[1].update(maximize=True)


@edit
def replace_a_group(opt, params):
    opt.param_groups[0] = {**opt.param_groups[0], "lr": 0.5}


@edit
def reverse_the_groups(opt, params):
    opt.param_groups = opt.param_groups[::-1]


@edit
def drop_a_group(opt, params):
    del opt.param_groups[0]


@edit
def drop_a_group_and_put_it_back(opt, params):
    group = opt.param_groups.pop()
    opt.step()
    opt.param_groups.append(group)


@edit
def move_a_parameter(opt, params):
    opt.param_groups[1]["params"].append(opt.param_groups[0]["params"].pop(0))


@edit
def empty_a_group(opt, params):
    opt.param_groups[0]["params"] = []


@edit
def grow_a_parameter_and_its_state(opt, params):
    entry = opt.state.pop(params[1])
    for key in tensor_keys(entry):
        entry[key] = entry[key].to_dense().repeat(2, 1)
    params[1] = opt.param_groups[0]["params"][1] = params[1].repeat(2, 1)
    opt.state[params[1]] = entry


@edit
def shrink_through_data(opt, params):
    params[1].grad = None
    for tensor in (params[1], *(opt.state[params[1]][key] for key in tensor_keys(opt.state[params[1]]))):
        tensor.data = tensor.data[:2].clone()


@edit
def scale_in_place(opt, params):
    for key in tensor_keys(opt.state[params[1]]):
        opt.state[params[1]][key].mul_(2)


@edit
def replace_tensors(opt, params):
    for key in tensor_keys(opt.state[params[1]]):
        opt.state[params[1]][key] = torch.ones(2, 3).t()


@edit
def assign_data(opt, params):
    for key in tensor_keys(opt.state[params[1]]):
        opt.state[params[1]][key].data = torch.ones(3, 2)


@edit
def move_every_value_as_to_a_device(opt, params):
    for entry in opt.state.values():
        entry.update({key: value.clone() for key, value in entry.items() if torch.is_tensor(value)})


@edit
def add_to_the_count(opt, params):
    if "step" in opt.state[params[1]]:
        opt.state[params[1]]["step"] += 10


@edit
def write_the_count_in_place(opt, params):
    if torch.is_tensor(count := opt.state[params[1]].get("step")):
        count.fill_(1)


@edit
def move_the_counts_through_data(opt, params):
    for entry in opt.state.values():
        for value in filter(torch.is_tensor, entry.values()):
            value.data = value.data.clone()


@edit
def reset_everything_through_data(opt, params):
    for value in filter(torch.is_tensor, opt.state[params[1]].values()):
        value.data = torch.zeros_like(value)


@edit
def grow_through_data_and_resize(opt, params):
    params[1].grad = None
    params[1].data = params[1].repeat(2, 1)
    for key in tensor_keys(opt.state[params[1]]):
        opt.state[params[1]][key].resize_(6, 2).zero_()


@edit
def put_an_entry_aside_for_a_step(opt, params):
    entry = opt.state.pop(params[1])
    opt.step()
    opt.state[params[1]] = entry


@edit
def replace_an_entry_and_edit_it_later(opt, params):
    entry = opt.state[params[1]] = dict(opt.state[params[1]])
    opt.step()
    for key in tensor_keys(entry):
        entry[key] = torch.ones(3, 2)


@edit
def swap_entries(opt, params):
    opt.state[params[0]], opt.state[params[1]] = opt.state[params[1]], opt.state[params[0]]


@edit
def delete_an_entry(opt, params):
    del opt.state[params[1]]


@edit
def clear_an_entry(opt, params):
    opt.state[params[1]].clear()


@edit
def clear_the_state(opt, params):
    opt.state.clear()


@edit
def replace_the_state(opt, params):
    opt.state = defaultdict(dict)


@edit
def set_state_as_wrappers_do(opt, params):
    opt.__setstate__({"state": defaultdict(dict, {params[1]: copy.deepcopy(opt.state[params[1]])})})


@edit
def keep_notes(opt, params):
    opt.param_groups[0]["note"] = ["anything"]
    opt.state[params[1]].update(note="anything", slow=torch.ones(7))
    opt.state["global"] = {"count": 1}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"momentum": 0.9, "dampening": 0.5}), ("NAdam", {}), ("SparseAdam", {})]
)
@pytest.mark.parametrize("change", EDITS)
def test_edit(kernel, name, options, change):
    groups = [{"params": [torch.randn(3, 2) for _ in range(5)], "lr": rate} for rate in (0.1, 0.02)]
    twins = Twins(name, groups, kernel, **options)
    twins.run()
    twins.step([None, *twins.gradients()[1:]])
    with torch.sparse.check_sparse_tensor_invariants():
        EDITS[change](twins.ours, twins.params)
        EDITS[change](twins.theirs, twins.copies)
    twins.run()


@pytest.mark.parametrize("kernel", KERNELS)
def test_options_that_need_state_may_be_switched_on_and_off(kernel):
    twins = Twins("SGD", [torch.randn(3) for _ in range(5)], kernel, lr=0.1, dampening=0.5)
    for momentum in (0, 0.9, 0, 0.5):
        for opt in (twins.ours, twins.theirs):
            opt.param_groups[0]["momentum"] = momentum
        twins.run()
    twins.ours.state[twins.params[0]]["momentum_buffer"] = None
    twins.theirs.state[twins.copies[0]]["momentum_buffer"] = None
    twins.run()


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_list_of_betas_may_change_in_place(kernel):
    betas = [0.9, 0.99]
    twins = Twins("Adam", [{"params": [torch.randn(3)], "betas": betas}], kernel)
    twins.run()
    betas[0] = 0.1
    twins.run()


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_bare_group_put_into_the_list_gets_the_defaults(kernel):
    a, b = torch.zeros(()), torch.zeros(())
    opt = so.SGD([a], lr=0.5, kernel=kernel)
    opt.param_groups.append({"params": [b]})
    opt.step(grads=[torch.ones(())] * 2)
    assert (a.item(), b.item()) == (-0.5, -0.5)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("key", "value", "kind"),
    [
        ("exp_avg", torch.ones(4), RuntimeError),
        ("exp_avg", torch.ones(3).double(), RuntimeError),
        ("exp_avg", torch.ones(3).to_sparse(), RuntimeError),
        ("exp_avg", torch.ones(1).expand(3), RuntimeError),
        ("exp_avg", 0.0, TypeError),
        ("step", "many", ValueError),
        ("lr", None, ValueError),
        ("betas", (0.9,), ValueError),
    ],
)
def test_a_bad_edit_is_named_and_can_be_undone(kernel, key, value, kind):
    twins = Twins("Adam", [torch.randn(3) for _ in range(5)], kernel)
    twins.run()
    opt, before = twins.ours, copy.deepcopy(twins.params)
    place = opt.param_groups[0] if key in opt.defaults else opt.state[twins.params[-1]]
    old, place[key] = place[key], value
    for _ in range(2):
        with pytest.raises(kind, match=key):
            opt.step()
    assert_same(twins.params, before)
    place[key] = old
    twins.run()
