"""How `state_dtype` stores the state of a user's rule, which its graph decides."""

import pytest
import torch
from notebook import define, live_then_loaded
from reference import KERNELS, RULES, assert_ran, build, cases, reloaded

import scriptoptim as so
from scriptoptim._optim.engines import traits_of

LOOP = 'for a, b, m, v in zip(p, g, batch.state["m"], batch.state["v"]):'
ZEROS = '{"m": torch.zeros_like(param), "v": torch.zeros_like(param)}'
MOMENT = "m.lerp_(b, 0.1)"
SQUARES = "v.mul_(options['beta']).addcmul_(b, b, value=1.0 - options['beta'])"


def looping(*lines, init=ZEROS, **options):
    return define(LOOP, *(f"    {line}" for line in lines), init=init, beta=0.999, **options)


@pytest.mark.parametrize("kernel", KERNELS)
def test_plain_adam_in_8_bits_steps_as_the_built_in_one(kernel):
    rule = looping(
        MOMENT,
        SQUARES,
        "root = (v / (1.0 - options['beta'] ** batch.step)).sqrt()",
        "a -= options['lr'] / (1.0 - 0.9**batch.step) * m / (root + 1e-8)",
    )
    # Small gradients beside large ones, which come seldom: signed codes round their squares to zero.
    sizes = torch.tensor([1.0, 1e-3]).repeat(4096)
    grads = [sizes * torch.randn(8192) * (step % 10 == 0) for step in range(40)]
    moved = []
    for kind in (rule, so.Adam):
        opt = kind([torch.zeros(8192)], lr=0.01, state_dtype="8bit", kernel=kernel)
        for step, grad in enumerate(grads):
            opt = reloaded(opt, kernel) if step == 20 else opt
            opt.step(grads=[grad])
            assert_ran(opt, kernel, [grad])
        moved.append(opt.params()[0])
    # The random bits follow from the entries' names, so the two differ by the noise of three bits.
    assert (moved[0] - moved[1]).norm() < 0.15 * moved[1].norm()


SIGNED, UNSIGNED, WIDE = torch.int8, torch.uint8, torch.float32


@pytest.mark.parametrize(
    ("lines", "formats"),
    [
        ([MOMENT, "v += (b * b - v) * 0.01", "a -= m / v.sqrt()"], (SIGNED, UNSIGNED)),
        ([MOMENT, "v.copy_(0.9 * v + 0.1 * b * b)", "a -= m * (v + 1e-8).rsqrt()"], (SIGNED, UNSIGNED)),
        ([MOMENT, "v.lerp_((b - m) ** 2, 0.1)", "a -= m * (v + 1e-8) ** -0.25"], (SIGNED, UNSIGNED)),
        ([MOMENT, "torch.maximum(v * 0.9, b.abs(), out=v)", "a.addcdiv_(m, v)"], (SIGNED, UNSIGNED)),
        ([MOMENT, SQUARES, "a -= v.sqrt().add_(1e-8).reciprocal_().mul_(m)"], (SIGNED, UNSIGNED)),
        ([MOMENT, SQUARES, "a -= m / v.sqrt() if batch.step > 99.0 else m"], (SIGNED, UNSIGNED)),
        ([MOMENT, "v += b * b", "a -= m / (m.norm() + v.mean())"], (SIGNED, SIGNED)),
        # What is divided by and may be negative, and the terms of a difference.
        ([MOMENT, "v += b * m", "a -= m / (v + 9.0)"], (SIGNED, WIDE)),
        ([MOMENT, "v += b", "a -= m / v.sqrt() if batch.step > 99.0 else v"], (SIGNED, WIDE)),
        ([MOMENT, "v -= b * b", "a -= m / v"], (SIGNED, WIDE)),
        ([MOMENT, "v.addcmul_(b, b, value=-0.1)", "a -= m / v"], (SIGNED, WIDE)),
        ([MOMENT, "v += b", "a -= v / (m.abs() + 1e-8)"], (WIDE, SIGNED)),
        ([MOMENT, SQUARES, "a -= b / (v - 1e-3 * m * m).sqrt()"], (WIDE, WIDE)),
        # An average of the weights, and a momentum with weight decay in it.
        (["m += b + 0.1 * a", "a -= m", "v.lerp_(a, 0.1)"], (SIGNED, WIDE)),
    ],
)
def test_the_format_of_each_entry(lines, formats):
    opt = looping(*lines)([param := torch.zeros(4096)], state_dtype="8bit", kernel="portable")
    opt.step(grads=[torch.ones(4096)])
    state = opt.state[param]
    assert tuple(state.get(key, state.get(f"{key}_codes")).dtype for key in "mv") == formats
    assert param.isfinite().all()


def test_the_terms_of_a_difference_are_not_rounded_at_random_either():
    rule = looping(MOMENT, "v.lerp_(b * b, 0.1)", "a -= 1e-3 * b / ((v - m * m).sqrt() + 1e-3)")
    opt = rule([param := torch.zeros(512, dtype=torch.bfloat16)], kernel="portable")
    for _ in range(60):
        opt.step(grads=[torch.ones_like(param)])
    assert param.isfinite().all()


def test_a_copy_of_the_weights_stays_exact():
    rule = define(
        'for a, b, m in zip(p, g, batch.state["m"]):', "    a -= b + a - m", init='{"m": param + 0.0}'
    )
    start = torch.randn(4096)
    opt = rule([start.clone()], state_dtype="8bit", kernel="portable")
    assert torch.equal(live_then_loaded(opt, [torch.ones(4096)]).get_state()["state.0.m"], start)


def test_an_unsigned_entry_that_gets_negative_is_refused():
    rule = looping("v += b", "a -= v", attributes={"never_negative": ("v",)})
    with pytest.raises(ValueError, match="'v' gets negative, which its 8-bit codes cannot hold"):
        rule([torch.zeros(3)], state_dtype="8bit", kernel="portable")


@pytest.mark.parametrize("name", RULES)
def test_a_built_in_rule_passes_the_checks_of_a_users_and_its_marks_are_found(name):
    """Built-in rules are spared those checks when they are built, so here is where they take them."""
    opt = build(name, [torch.ones(3, 3)], kernel="portable", **cases(name)[-1])
    spec, marks = opt._mirror.spec, ("weights", "never_negative", "_cancelling", "__dict__", "__weakref__")
    members = {key: value for key, value in vars(spec.rule).items() if key not in marks}
    options = spec.codec.encode(opt.param_groups[0], opt.defaults)
    rule = so.rule(**options)(type(name, (), members | {"__module__": __name__}))
    declared, found = traits_of(spec.rule, spec.name), traits_of(rule._spec.rule, name)
    # RowWiseAdagrad's sums are wide since they are few, and Rprop's step sizes only multiply.
    # SOAP declares its entries for more dimensions than any trial has.
    assert set(declared.weights) & set(found.entries) - {"sum"} <= set(found.weights)
    # The analysis cannot follow SOAP's squares through their reordering, and so must keep them wide.
    unsigned = found.weights if name == "SOAP" else {*found.never_negative, *found.cancelling}
    assert set(declared.never_negative) - {"step_size"} <= set(unsigned)
    assert set(declared.cancelling) == set(found.cancelling)
