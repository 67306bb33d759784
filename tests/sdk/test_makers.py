"""The modules that make optimizers by name, against the Python classes that they come from."""

import dataclasses
import inspect
import json
import math
import random

import pytest
import torch
from schedule_cases import CASES

import scriptoptim as so
from scriptoptim._errors import plain_errors
from scriptoptim._optim import BUILT_IN
from scriptoptim._optim.options import HINTS
from scriptoptim._sdk import makers

EDGES = [-1, 0, 0.5, 1, 2, 100]


def options_of(cls, arguments):
    opt = cls([torch.zeros(2, 2)], kernel="portable", **arguments)
    return opt._mirror.spec.encode(opt.param_groups[0], opt.defaults), opt._mirror.settings()


@pytest.mark.parametrize("name", BUILT_IN)
def test_options_have_pythons_defaults_and_ranges(name):
    cls, rng, outcomes = BUILT_IN[name], random.Random(0), set()
    maker, parameters = makers.options_maker(cls), inspect.signature(cls).parameters
    words = (
        "params",
        "common",
        "adjust_lr_fn",
        "line_search_fn",
        "update_scale",
        "data_format",
        "ns_coeffs",
        *HINTS,
        *cls._spec.aliases,
    )
    keys = [*(key for key in parameters if key not in words), "max_grad_norm", "master_weights", "ema_decay"]
    for trial in range(40):
        given, arguments = {"lr": 0.1}, {"lr": 0.1}
        for key in rng.sample(keys, 3 if trial else 0):
            parts = ("ns_a", "ns_b", "ns_c") if key == "ns_coefficients" else cls._spec.codec.parts.get(key)
            values = [float(rng.choice(EDGES)) for _ in parts or [key]]
            given.update(zip(parts or [key], values, strict=True))
            arguments[key] = tuple(values) if parts else values[0]
        try:
            expected, settings = options_of(cls, arguments)
        except ValueError:
            outcomes.add("refused")
            with pytest.raises(ValueError, match=r"must be|needs|cannot"), plain_errors():
                maker(given, [{}], False)
        else:
            outcomes.add("made")
            _, (options,), made = maker(given, [{}], False)
            assert options == pytest.approx(expected, rel=0, abs=0, nan_ok=True)
            assert made == {key: settings[key] for key in settings.keys() & given.keys()}
    assert outcomes == {"made", "refused"}


def test_groups_variants_and_words():
    name, groups, _ = makers.options_maker(so.Prodigy)({"d0": 0.5}, [{"lr": 0.0}, {"slice_p": 3.0}], False)
    assert name == "Prodigy.slice_p" and name in makers.built_in_templates()
    assert [(group["lr"], group["d"], group["slice_p"]) for group in groups] == [(0, 0.5, 1), (1, 0.5, 3)]
    (options,) = makers.options_maker(so.LBFGS)({"strong_wolfe": 1.0, "max_iter": 9.0}, [{}], False)[1]
    assert (options["strong_wolfe"], options["max_eval"]) == (1, 11)


@pytest.mark.parametrize(
    ("cls", "given", "group", "message"),
    [
        (so.Lion, {}, {}, "Lion needs the option 'lr', which has no default"),
        (so.Lion, {"decouple_lr": 1.0}, {}, "Lion needs the option 'lr'"),
        (so.SGD, {"betas": 0.9}, {}, "SGD has no option 'betas'; it has lr, momentum, "),
        (so.SGD, {}, {"initial_lr": 0.9}, "SGD has no option 'initial_lr'"),
        (so.SGD, {}, {"lr": math.nan}, "option 'lr' cannot be NaN"),
        (so.SGD, {}, {"max_grad_norm": 1.0}, "holds for all groups"),
        (so.SGD, {}, {"state_dtype": 7.0}, "state_dtype is 7, but must be 8, 16 or 32 bits"),
        (so.Rprop, {"eta_plus": 0.5}, {}, "eta_plus is 0.5, but must be above 1"),
        (so.LBFGS, {}, {"state_dtype": 8.0}, "LBFGS cannot use state_dtype"),
    ],
)
def test_a_bad_option_is_named(cls, given, group, message):
    with pytest.raises(ValueError, match=message), plain_errors():
        makers.options_maker(cls)(given, [group], False)


@pytest.fixture(scope="module")
def schedule_maker():
    return makers.schedule_maker()


def flattened(schedule):
    """As C++ would give it: only what differs from the defaults."""
    given = {
        field.name: value
        for field in dataclasses.fields(schedule)
        if (value := getattr(schedule, field.name)) != field.default
    }
    inner = given.pop("schedulers", ())
    numbers, lists, words = (
        {k: v for k, v in given.items() if isinstance(v, t)} for t in (int | float, tuple, str)
    )
    numbers = {name: float(value) for name, value in numbers.items()}
    own = (
        type(schedule).__name__,
        numbers,
        {k: list(map(float, v)) for k, v in lists.items()},
        words,
        len(inner),
    )
    return [own, *(entry for each in inner for entry in flattened(each))]


def contents(made):
    return json.dumps(made, default=lambda value: [type(value).__name__, vars(value)], sort_keys=True)


WITH_FUNCTIONS = ("lambda", "multiplicative", "cyclic-by", "sequence-of-all")
SCHEDULES = {name: make for name, make in CASES.items() if not name.startswith(WITH_FUNCTIONS)}
SCHEDULES["plateau"] = lambda s: s.ReduceLROnPlateau("max", min_lr=[0.1, 0.2], every=2)


@pytest.mark.parametrize("case", SCHEDULES)
def test_a_schedule_by_name_is_pythons(schedule_maker, case):
    schedule, groups = SCHEDULES[case](so.schedules), [{"lr": 0.1, "momentum": 0.9}] * 2
    assert contents(schedule_maker(flattened(schedule), groups)) == contents(schedule._build(groups))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (("Cosine", {}, {}, {}, 0), "there is no schedule 'Cosine'; there are ChainedScheduler, "),
        (("LambdaLR", {}, {}, {}, 0), "takes a function, which only Python can compile"),
        (("StepLR", {}, {}, {}, 0), "StepLR needs the argument 'step_size'"),
        (("StepLR", {"size": 1.0}, {}, {}, 0), "StepLR has no argument 'size'; it has every, step_size"),
        (("StepLR", {}, {"step_size": [1.0]}, {}, 0), "step_size must be a number, but got a list"),
        (("StepLR", {"step_size": 1.0, "gamma": math.nan}, {}, {}, 0), "gamma must be a number, but got nan"),
        (("StepLR", {"step_size": 1.0}, {}, {}, 1), "StepLR takes no schedulers"),
        (("ChainedScheduler", {}, {}, {}, 0), "schedulers must be at least one schedule"),
        (("ReduceLROnPlateau", {"mode": 1.0}, {}, {}, 0), "mode must be a word, but got a number"),
        (("ReduceLROnPlateau", {}, {}, {"mode": "best"}, 0), "must be 'min' or 'max', but got 'best'"),
        (("ReduceLROnPlateau", {}, {"min_lr": [0.0, 0.5]}, {}, 0), r"a list of 1, but got \[0, 0.5\]"),
    ],
)
def test_a_bad_schedule_is_named(schedule_maker, entry, message):
    with pytest.raises(ValueError, match=message), plain_errors():
        schedule_maker([entry], [{"lr": 0.1}])
