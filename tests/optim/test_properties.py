"""Tensors as they come: any shape, strides and dtype, with gradients missing or sparse."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from peers import PEERS
from reference import RULES, Twins, assert_same, cases, is_half, pairs, sparse_gradient

quick = settings(
    max_examples=12, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)

REALS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
LAYOUTS = ["contiguous", "reversed", "offset", "every other"]
GRADIENTS = [*LAYOUTS, "as the parameter", "expanded", "negated", "missing"]


def dtypes(name):
    real_only = name in ("Adafactor", "Muon", *PEERS)
    return st.sampled_from(REALS if real_only else [*REALS, torch.complex64, torch.complex128])


def shapes(name):
    sizes = st.sampled_from([1, 2, 3, 5, 17])
    least, most = {"Muon": (2, 2), "NorMuon": (2, 2), "SparseAdam": (1, 3)}.get(name, (0, 3))
    return st.lists(sizes, min_size=least, max_size=most)


def laid_out(shape, dtype, layout):
    """Elements are kept away from zero, where float16 could not hold their squares."""

    def values(size):
        tensor = torch.randn(size, dtype=dtype)
        reals = torch.view_as_real(tensor) if dtype.is_complex else tensor
        reals += reals.sign() / 4
        return tensor

    if layout == "reversed":
        return values(shape[::-1]).permute(list(reversed(range(len(shape)))))
    if layout == "offset":
        return values([2, *shape])[1]
    if layout == "every other":
        return values([*shape, 2])[..., 0]
    if layout == "expanded":
        return values([]).expand(shape)
    if layout == "negated":
        return values(shape).conj() if dtype.is_complex else values(shape)._neg_view()
    return values(shape)


def settle_halves(twins):
    """A half's step is the float32 step rounded once. The reference goes on from the rounded values."""
    for param, copy in zip(twins.params, twins.copies, strict=True):
        if is_half(param):
            state = twins.theirs.state.get(copy, {})
            own = twins.ours.state.get(param, {})
            tensors = [key for key in own if key in state and key not in ("step", "mu_product", "eta", "mu")]
            for found, wanted in [(param, copy), *((own[k], state[k].view(own[k].shape)) for k in tensors)]:
                # Only a namesake of torch's keeps squares in float16.
                is_wide = param.dtype == torch.float16 and not hasattr(torch.optim, twins.name)
                assert found.dtype == param.dtype or is_wide or twins.name in ("RowWiseAdagrad", "NorMuon")
                # Half a unit in the last place, and float32's own error.
                info = torch.finfo(found.dtype)
                torch.testing.assert_close(found.float(), wanted, rtol=info.eps / 2 + 1e-5, atol=2e-6)
                wanted.copy_(found)


def check_all_but_halves(twins):
    kept = [pair for pair in zip(twins.params, twins.copies, strict=True) if not is_half(pair[0])]
    twins.params, twins.copies = [pair[0] for pair in kept], [pair[1] for pair in kept]
    twins.check()


@pytest.mark.parametrize(("name", "kernel"), pairs([name for name in RULES if name != "SparseAdam"]))
@quick
@given(data=st.data())
def test_dense(name, kernel, data):
    torch.manual_seed(0)
    kinds = data.draw(
        st.lists(st.tuples(shapes(name), dtypes(name), st.sampled_from(LAYOUTS)), min_size=1, max_size=3)
    )
    kinds += kinds[:1] * data.draw(st.sampled_from([0, 4]))  # Enough alike to be packed.
    twins = Twins(name, [laid_out(*kind) for kind in kinds], kernel, **cases(name)[-1])
    for _ in range(3):
        grads = []
        for shape, dtype, own in kinds:
            layout = data.draw(st.sampled_from(GRADIENTS))
            layout = own if layout == "as the parameter" else layout
            grads.append(None if layout == "missing" else laid_out(shape, dtype, layout))
        before = [None if grad is None else grad.clone() for grad in grads]
        twins.step(grads)
        assert_same(grads, before)
        settle_halves(twins)
    check_all_but_halves(twins)


SPARSE = {
    "SGD": {"lr": 0.1, "maximize": True},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.5, "maximize": True},
    "SparseAdam": cases("SparseAdam")[-1],
    "RowWiseAdagrad": cases("RowWiseAdagrad")[-1],
}


@pytest.mark.parametrize(("name", "kernel"), pairs(SPARSE))
@settings(quick, max_examples=30)
@given(data=st.data())
def test_sparse(name, kernel, data):
    torch.manual_seed(0)
    kinds = st.tuples(shapes("SparseAdam"), st.sampled_from(REALS), st.sampled_from(LAYOUTS))
    params = [laid_out(*kind) for kind in data.draw(st.lists(kinds, min_size=1, max_size=3))]
    twins = Twins(name, params, kernel, **SPARSE[name])
    forms = ["repeats", "coalesced", "elements", "empty", "missing"] + ["dense"] * (name != "SparseAdam")
    for _ in range(3):
        grads = []
        for param in params:
            form = data.draw(st.sampled_from(forms))
            grad = sparse_gradient(param, 0 if form == "empty" else 9)
            convert = {
                "coalesced": grad.coalesce,
                "elements": grad.to_dense().to_sparse,
                "dense": grad.to_dense,
                "missing": lambda: None,
            }
            grads.append(convert[form]() if form in convert else grad)
        twins.step(grads)
        settle_halves(twins)
    check_all_but_halves(twins)
