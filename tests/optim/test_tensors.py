"""Inputs that optimizers are known to get wrong, each on both kernels, live and after save and load."""

import pytest
import torch
from reference import (
    KERNELS,
    Twins,
    assert_close,
    assert_ran,
    assert_same,
    described,
    reloaded,
    sparse_gradient,
)

import scriptoptim as so
from scriptoptim._errors import plain_errors

FUSED = {"SGD": {"lr": 0.1, "momentum": 0.9}, "Adam": {"lr": 0.1}, "Adagrad": {"lr": 0.1}}


@pytest.fixture(params=KERNELS)
def kernel(request):
    return request.param


@pytest.fixture(params=["live", "loaded"])
def module_of(request, kernel):
    """An optimizer's module, which steps the optimizer's own parameters either way."""

    def module_of(opt):
        if request.param == "live":
            return opt.module
        module = reloaded(opt, kernel)
        module.bind(opt.module.params())
        return module

    return module_of


def run(twins, module, gradients):
    for _ in range(4):
        grads = gradients()
        twins.step_theirs(grads)
        module.step(grads)
        assert_ran(module, twins.kernel, grads)
    for param, copy in zip(twins.params, twins.copies, strict=True):
        assert_close(param, copy)


def test_a_missing_gradient_leaves_its_parameter_and_count(kernel, module_of):
    a, b, one = torch.ones(()), torch.ones(()), torch.ones(())
    module = module_of(so.Adagrad([a, b], lr=0.1, kernel=kernel))
    module.step([None, one])
    assert_ran(module, kernel, [None, one])
    assert [a.item(), b.item()] == pytest.approx([1.0, 0.9])
    assert module.get_state()["scalars"][:, 0].tolist() == [0, 1]


def test_momentum_starts_with_each_parameters_first_gradient(kernel, module_of):
    a, b, one = torch.ones(()), torch.ones(()), torch.ones(())
    module = module_of(so.SGD([a, b], lr=0.1, momentum=0.9, kernel=kernel))
    module.step([one, None])
    module.step([one, one])
    assert_ran(module, kernel, [one, one])
    assert [a.item(), b.item()] == pytest.approx([0.71, 0.9])


def test_sgd_steps_every_element_of_a_half(kernel, module_of):
    params = [torch.ones(n, dtype=dtype) for n in (7, 64, 67) for dtype in (torch.bfloat16, torch.float16)]
    module = module_of(so.SGD(params, lr=0.5, kernel=kernel))
    for wanted in (0.5, 0.0, -0.5):
        module.step([torch.ones_like(param) for param in params])
        assert all((param == wanted).all() for param in params)
        assert_ran(module, kernel, params)


@pytest.mark.parametrize("name", FUSED)
def test_views_odd_shapes_and_mixed_dtypes(name, kernel, module_of):
    table, image = torch.randn(9, 6), (2, 3, 4, 5)
    outside = table[:, [0, 1, 3, 4, 5]].clone()
    kinds = [
        (table[:, 2], lambda: torch.randn(9)),
        (torch.randn(5, 7), lambda: torch.randn(7, 5).t()),
        (torch.randn(5, 7), lambda: torch.randn(7).expand(5, 7)),
        (torch.randn(750, 750), lambda: torch.randn(750, 750).t()),
        (torch.randn(750, 1500)[:, ::2], lambda: torch.randn(()).expand(750, 750)),
        (torch.randn(image).to(memory_format=torch.channels_last), lambda: torch.randn(image)),
        (torch.randn(image), lambda: torch.randn(image).to(memory_format=torch.channels_last)),
        (
            torch.randn(image).to(memory_format=torch.channels_last),
            lambda: torch.randn(image).to(memory_format=torch.channels_last),
        ),
        (torch.randn(0), lambda: torch.randn(0)),
        (torch.randn(3, 0), lambda: torch.randn(3, 0)),
        (torch.randn(()), lambda: torch.randn(())),
        (torch.randn(4).double(), lambda: torch.randn(4).double()),
        (torch.randn(11, dtype=torch.complex64), lambda: torch.randn(11, dtype=torch.complex64)),
    ]
    twins = Twins(name, [param for param, _ in kinds], kernel, **FUSED[name])
    module = module_of(twins.ours)
    assert module.step([None] * len(kinds))
    run(twins, module, lambda: [gradient() for _, gradient in kinds])
    assert_same(table[:, [0, 1, 3, 4, 5]], outside)


def test_parameters_that_overlap_are_stepped_one_after_the_other(kernel):
    flat = torch.ones(100_000)
    opt = so.SGD([flat[:], flat[:], *(flat[:8] for _ in range(4))], lr=1.0, kernel=kernel)
    for _ in range(3):
        opt.step(grads=[torch.ones_like(param) for param in opt.param_groups[0]["params"]])
    assert described(opt.module)["last_step"] == {"native": 0, "portable": 6}
    assert flat[:8].tolist() == [-17.0] * 8
    assert (flat[8:] == -5.0).all()


def test_step_counts_go_on_past_float32(kernel, module_of):
    param = torch.ones(3)
    opt = so.Adam([param], kernel=kernel)
    opt.state[param] = {"step": torch.tensor(2.0**24), "exp_avg": torch.ones(3), "exp_avg_sq": torch.ones(3)}
    module = module_of(opt)
    for _ in range(3):
        module.step([torch.ones(3)])
    assert_ran(module, kernel, [param])
    assert module.get_state()["scalars"].item() == 2**24 + 3
    assert_close(param, torch.full([3], 0.997))


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_sparse_repeats_are_summed_and_other_rows_rest(name, kernel, module_of):
    twins = Twins(name, [torch.randn(6, 3), torch.randn(6, 3), torch.randn(3000, 40)], kernel, lr=0.1)
    repeats, empty, wide = twins.params
    before = repeats.clone(), empty.clone()

    def gradients():
        rows = torch.sparse_coo_tensor([[4, 1, 4, 4]], torch.randn(4, 3), (6, 3), check_invariants=True)
        return [rows, sparse_gradient(empty, 0), sparse_gradient(wide, 2000)]

    run(twins, module_of(twins.ours), gradients)
    assert_same((repeats[[0, 2, 3, 5]], empty), (before[0][[0, 2, 3, 5]], before[1]))


@pytest.mark.parametrize("options", [{"dampening": 0.2}, {"nesterov": True}])
def test_sparse_momentum_keeps_moving_earlier_rows(kernel, options):
    twins = Twins("SGD", [torch.randn(20, 3)], kernel, lr=0.1, momentum=0.9, **options)
    for _ in range(5):
        twins.step([sparse_gradient(twins.params[0], 4)])
    twins.check()


def refuses(module, grads, kind, message):
    before = [param.clone() for param in module.params()], module.get_state()
    with pytest.raises(kind, match=message) as caught, plain_errors():
        module.step(grads)
    assert "\n" not in str(caught.value)
    assert_same((module.params(), module.get_state()), before)


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_sparse_with_weight_decay_is_refused(name, kernel, module_of):
    params = [torch.ones(3), torch.ones(4, 2)]
    module = module_of(getattr(so, name)(params, weight_decay=0.1, kernel=kernel))
    refuses(module, [torch.ones(3), sparse_gradient(params[1], 2)], RuntimeError, "weight_decay")


def test_a_wrong_last_gradient_changes_nothing(kernel, module_of):
    named = [(f"w{i}", torch.ones(2, 3)) for i in range(6)]
    module = module_of(so.Adam(named, kernel=kernel))
    good = [torch.ones(2, 3) for _ in named]
    wrong = [
        (torch.ones(3, 2), ValueError, "has shape"),
        (torch.ones(6), ValueError, "has shape"),
        (torch.ones(1, 3), ValueError, "has shape"),
        (torch.ones(2, 3).double(), ValueError, "has dtype float64"),
        (torch.ones(2, 3).int(), ValueError, "has dtype int32"),
        (torch.ones(2, 3, device="meta"), ValueError, "is on meta"),
        (torch.ones(2, 3).to_sparse(), RuntimeError, "is sparse"),
        (torch.ones(2, 3).to_mkldnn(), RuntimeError, "is neither dense nor"),
    ]
    for steps in range(3):  # Before there is state, and once the kernels have plans to trust.
        for grad, kind, message in wrong:
            refuses(module, [*good[:-1], grad], kind, rf"^gradient 5 \(w5\) {message}")
        refuses(module, good[:-1], ValueError, r"parameter 5 \(w5\) has none")
        refuses(module, [*good, None], ValueError, "got 7 gradients")
        assert described(module)["steps"] == steps
        module.step(good)
        assert_ran(module, kernel, good)


@pytest.mark.parametrize("row", [4, -1])
def test_a_sparse_index_out_of_range_is_refused(kernel, row):
    module = so.Adagrad([torch.ones(4, 2)], kernel=kernel).module
    grad = torch.sparse_coo_tensor([[0, row]], torch.ones(2, 2), (4, 2), check_invariants=False)
    refuses(module, [grad], ValueError, f"has index {row} in dimension 0")


@pytest.mark.parametrize(
    ("param", "message"),
    [(torch.ones(3).long(), "has dtype int64"), (torch.ones(1).expand(3), "is expanded")],
)
def test_a_parameter_that_cannot_be_stepped_is_refused(kernel, param, message):
    module = so.SGD([torch.ones(3), param], kernel=kernel).module
    refuses(module, [torch.ones(3), torch.ones(3, dtype=param.dtype)], RuntimeError, message)


def test_new_storage_is_stepped_and_never_the_stale_one(kernel, module_of):
    twins = Twins("Adam", [torch.randn(size) for size in (5, 5, 5, 5, 5, 5000)], kernel)
    module = module_of(twins.ours)
    run(twins, module, twins.gradients)
    stale = [param.data for param in twins.params]
    before = [tensor.clone() for tensor in stale]
    for index in (1, 5):
        twins.params[index].data = twins.params[index].clone()
    run(twins, module, twins.gradients)
    assert_same((stale[1], stale[5]), (before[1], before[5]))

    twins.params[2].data = torch.ones(4)
    refuses(module, twins.gradients(), RuntimeError, "state 'exp_avg' of parameter 2 has shape")


def test_converting_the_model(kernel):
    model = torch.nn.ParameterList(torch.ones(3) for _ in range(5))
    stateless, adam = so.SGD(model.parameters(), lr=0.25, kernel=kernel), so.Adam(model, kernel=kernel)
    for opt in (stateless, adam):
        opt.step(grads=[torch.zeros(3)] * 5)
    model.double()
    grads = [torch.ones(3).double()] * 5
    stateless.step(grads=grads)
    assert_same(list(model), [torch.full([3], 0.75).double()] * 5)
    with pytest.raises(RuntimeError, match=r"has dtype float32.*load_state_dict\(state_dict\(\)\)"):
        adam.step(grads=grads)
    adam.load_state_dict(adam.state_dict())
    adam.step(grads=grads)
    assert adam.state[model[0]]["step"] == 2
    assert_close(adam.state[model[0]]["exp_avg"], grads[0] / 10)


def test_a_step_between_forward_and_backward_is_autograds_usual_error(kernel, module_of):
    params = [torch.ones(size, requires_grad=True) for size in (3, 3, 3, 3, 5000, 560_000, (4, 2))]
    params.append(torch.ones(3, dtype=torch.bfloat16, requires_grad=True))
    module = module_of(so.Adagrad(params, kernel=kernel))
    grads = [torch.ones_like(param) for param in params]
    grads[6] = grads[6].to_sparse(1)
    for _ in range(3):
        losses = [param.square().sum() for param in params]
        module.step(grads)
        assert_ran(module, kernel, grads)
        for loss in losses:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


def test_gradients_with_a_graph_leave_none_in_the_state(kernel):
    params = [torch.ones(3, requires_grad=True) for _ in range(5)]
    opt = so.Adam(params, kernel=kernel, max_grad_norm=1.0)
    for _ in range(3):
        opt.step(grads=[param * 2 for param in params])
    assert not any(value.requires_grad for entry in opt.state.values() for value in entry.values())
    assert all(param.is_leaf for param in params)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize(
    ("name", "dtype", "recipe"),
    [
        ("Adam", torch.float32, {"max_grad_norm": 1.0, "skip_nonfinite": True}),
        ("Adam", torch.bfloat16, {"max_grad_norm": 1.0, "master_weights": True}),
        ("RMSprop", torch.float32, {"weight_decay": 0.1}),
    ],
)
def test_a_step_makes_no_temporary_the_size_of_the_model(kernel, name, dtype, recipe):
    params = [torch.ones(size, dtype=dtype) for size in (3_000_000, *[100_000] * 10)]
    grads = [torch.ones_like(param) for param in params]
    opt = getattr(so, name)(params, kernel=kernel, **recipe)
    opt.step(grads=grads)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        opt.step(grads=grads)
        torch.empty(1)
    assert_ran(opt, kernel, grads)
    changes = sorted(
        (event.start_ns(), event.nbytes())
        for event in profile.kineto_results.events()
        if event.name() == "[memory]"
    )
    peak = torch.tensor([change for _, change in changes]).cumsum(0).max()
    assert 0 < peak < sum(param.nbytes for param in params) / 2
