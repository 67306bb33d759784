"""What Muon does beyond torch's: stacks, convolution kernels, and float32 products where bf16 is slow."""

import os
import subprocess
import sys

import pytest
import torch
from peers import from_package
from reference import DEVICES, assert_same, reloaded

import scriptoptim as so
from scriptoptim.scripted.rules.newton_schulz import product_dtype

OPTIONS = {"lr": 1.0, "weight_decay": 0.0, "momentum": 0.5}


def moves(kind, grads_of_steps, **options):
    params = [torch.zeros_like(grad) for grad in grads_of_steps[0]]
    opt = kind(params, **OPTIONS, **options)
    for grads in grads_of_steps:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        opt.step()
    return params


def assert_within_rounding(found, wanted):
    """torch's own result lies as far from exact arithmetic: 15 products, each rounded to 8 bits."""
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours - theirs).norm() < 15 * 2**-8 * theirs.norm()


def gradients(shapes, device="cpu"):
    return [[torch.randn(shape, device=device) for shape in shapes] for _ in range(3)]


def products(action):
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        action()
    return [e.input_shapes[0] for e in profile.function_events if e.name in ("aten::mm", "aten::bmm")]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("adjust", [None, "match_rms_adamw"])
def test_matrices_of_one_shape_move_as_each_does_in_torch(device, adjust):
    steps = gradients([(16, 48), (48, 16)] * 3 + [(24, 8)], device)
    steps = [[grad * 10.0**index for index, grad in enumerate(grads)] for grads in steps]
    found = moves(so.Muon, steps, adjust_lr_fn=adjust)
    assert_within_rounding(found, moves(torch.optim.Muon, steps, adjust_lr_fn=adjust))


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_matrices_of_one_shape_are_multiplied_together_within_a_bound():
    params = [torch.zeros(shape) for shape in [(4, 8), (6, 2)] * 3 + [(2, 100_000)] * 3]
    opt, grads = so.Muon(params, ns_steps=1), [torch.randn_like(param) for param in params]
    found = products(lambda: opt.step(grads=grads))
    found = [shape for shape in found if shape != [32, 32]]  # These try the CPU.
    assert found == [[3, 4, 8], [3, 2, 6], [2, 2, 100_000], [2, 100_000]]


def test_a_matrix_that_is_not_finite_spoils_no_other():
    steps = gradients([(8, 16)] * 3)
    clean = moves(so.Muon, steps)
    steps[0][1][0, 0] = torch.nan
    found = moves(so.Muon, steps)
    assert found[1].isnan().all()
    assert_same(found[::2], clean[::2])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (48, 4, 2, 2)])
def test_a_convolution_kernel_is_a_matrix_of_its_first_dimension_by_the_rest(shape, layout):
    steps = [[grad.contiguous(memory_format=layout) for grad in grads] for grads in gradients([shape] * 2)]
    wanted = moves(torch.optim.Muon, [[grad.flatten(1) for grad in grads] for grads in steps])
    assert_within_rounding([param.flatten(1) for param in moves(so.Muon, steps)], wanted)


@pytest.mark.parametrize("shape", [(3, 8, 24), (2, 2, 24, 8), (1, 8, 24), (8, 24)])
def test_a_stacked_tensor_is_the_matrices_of_its_last_two_dimensions(shape):
    def matrices(tensors):
        return [matrix for tensor in tensors for matrix in tensor.view(-1, *shape[-2:])]

    steps = gradients([shape] * 2)
    wanted = moves(torch.optim.Muon, [matrices(grads) for grads in steps])
    assert_within_rounding(matrices(moves(so.Muon, steps, stacked=True)), wanted)


def test_each_group_says_whether_it_is_stacked_also_in_an_artifact():
    grad = torch.randn(3, 8, 24)
    opt = so.Muon([torch.zeros_like(grad)], **OPTIONS)
    opt.add_param_group({"params": [torch.zeros_like(grad)], "stacked": True})
    module = reloaded(opt, "portable")
    module.step([grad, grad])
    assert_same(module.params(), [moves(so.Muon, [[grad]], stacked=way)[0] for way in (False, True)])


def test_a_vector_is_refused_with_the_way_round():
    with pytest.raises(ValueError, match=r"number 1 of its group has shape \[4\].*combine"):
        so.Muon([torch.zeros(4, 4), torch.zeros(4)])


def check_float32_products():
    steps = gradients([(16, 48), (48, 16), (16, 48), (32, 32)])
    found = moves(so.Muon, steps)
    assert_within_rounding(found, moves(torch.optim.Muon, steps))
    (once,) = moves(so.Muon, [steps[0][:1]])
    assert not torch.equal(once, once.bfloat16().float())


@pytest.mark.skipif(torch.cpu._is_avx512_bf16_supported(), reason="this CPU has bf16 products")
def test_a_cpu_that_only_emulates_bf16_products_multiplies_in_float32():
    check_float32_products()


def test_without_avx512_it_multiplies_in_float32():
    """torch reads the CPU's capability once, so this takes a process."""
    paths = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    program = "import torch, test_muon; torch.manual_seed(0); test_muon.check_float32_products()"
    environment = {**os.environ, "ATEN_CPU_CAPABILITY": "default", "PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def timms(grad, coefficients, steps):
    iterate, presets = (
        from_package("timm.optim.muon", n) for n in ("zeropower_via_newtonschulz", "_COEFFICIENTS")
    )
    triples = presets[coefficients] if isinstance(coefficients, str) else coefficients
    return iterate(grad, steps, triples, dtype=product_dtype(grad)).float()


@pytest.mark.parametrize("steps", [2, 5, 10])
@pytest.mark.parametrize(
    "coefficients", ["polar_express", [(2.5, -2.0, 0.6), (2.0, -1.5, 0.5), (1.5, -0.5, 0.0)]]
)
def test_a_triple_for_each_iteration_is_timm_s(coefficients, steps):
    grad = torch.randn(8, 24)
    opt = so.Muon([torch.zeros(8, 24)], 1.0, 0.0, 0.0, ns_coefficients=coefficients, ns_steps=steps)
    module = reloaded(opt, "portable")
    module.step([grad])
    torch.testing.assert_close(-module.params()[0], timms(grad, coefficients, steps), rtol=1e-4, atol=1e-4)


def test_the_triples_may_be_edited_from_either_side():
    grad, param = torch.randn(8, 24), torch.zeros(8, 24)
    opt = so.Muon([param], 1.0, 0.0, 0.0, ns_coefficients="polar_express")
    opt.step(grads=[grad * 0])
    opt.param_groups[0]["ns_coefficients"] = (3.4445, -4.775, 2.0315)
    opt.step(grads=[grad])
    torch.testing.assert_close(-param, so.orthogonal(grad))
    opt.module.set_option(0, "ns_b", -4.0)
    assert opt.param_groups[0]["ns_coefficients"] == (3.4445, -4.0, 2.0315)
    for wrong in ("polar", [], [(1.0, 2.0)], (1.0, 2.0)):
        with pytest.raises(ValueError, match=r"must be 3 numbers, a list of such, or one of.*polar_express"):
            so.Muon([param], ns_coefficients=wrong)


@so.rule(lr=0.1)
class Orthogonal:
    def init(self, param: torch.Tensor, options: dict[str, float]) -> dict[str, torch.Tensor]:
        return {}

    def update(self, batch: so.Batch, options: dict[str, float]) -> None:
        for i, param in enumerate(batch.params):
            param.sub_(so.orthogonal(batch.grads[i], steps=3), alpha=options["lr"])


def test_a_user_s_rule_makes_a_matrix_or_a_stack_orthogonal():
    grads = [torch.randn(24, 8), torch.randn(2, 8, 24)]
    module = reloaded(Orthogonal([torch.zeros_like(grad) for grad in grads], kernel="portable"), "portable")
    for _ in range(3):
        module.step(grads)
    wanted = [-0.3 * timms(grad, "original", 3) for grad in grads]
    torch.testing.assert_close(module.params(), wanted, rtol=1e-4, atol=1e-4)


def test_orthogonal_takes_halves_whose_norm_overflows_and_no_complex_matrix():
    matrix = (torch.randn(256, 256) * 300).half()
    assert torch.equal(so.orthogonal(matrix), so.orthogonal(matrix.float()).half())
    with pytest.raises(ValueError, match="real matrix"):
        so.orthogonal(torch.ones(2, 2, dtype=torch.complex64))


def test_normuon_refuses_caution_for_a_decay_that_is_not_decoupled():
    with pytest.raises(ValueError, match="weight_decouple is False"):
        so.NorMuon([torch.ones(2, 2)], weight_decouple=False, cautious_weight_decay=True)
