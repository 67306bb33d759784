"""Schedules for two groups. Each case takes a namespace: `so.schedules`, or `TorchSchedulers`."""

import functools
import math
import types

from torch.optim import lr_scheduler

CONFIG = types.SimpleNamespace(warmup=20, table={"floor": 0.05}, sign=-0.5)


class TorchSchedulers:
    """torch's schedulers with `optimizer` filled in."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def __getattr__(self, name):
        if name == "ChainedScheduler":
            return lr_scheduler.ChainedScheduler
        return functools.partial(getattr(lr_scheduler, name), self.optimizer)


def warm_cosine(step, *, warmup, total=200):
    if step < warmup:
        return step / max(1, warmup)
    if step > total - 10:
        return 0
    total -= warmup
    return max(CONFIG.table["floor"], 0.5 * (1.0 + math.cos(math.pi * (step - warmup) / total)))


def decay(rate):
    return lambda epoch: rate**epoch


def typed(epoch: int) -> float:
    return 1.0 / (1.0 + epoch)


CASES = {
    "lambda": lambda s: s.LambdaLR(lambda e: 1 if e > CONFIG.warmup else (e + 1) / CONFIG.warmup),
    "lambda-closures": lambda s: s.LambdaLR([decay(0.99), decay(0.9)]),
    "lambda-one-line": lambda s: s.LambdaLR([lambda e: 1 + e // 30, lambda e: CONFIG.sign ** (2 * (e % 3))]),
    "lambda-partial": lambda s: s.LambdaLR([functools.partial(warm_cosine, warmup=15), typed]),
    "multiplicative": lambda s: s.MultiplicativeLR(lambda e, slow=0.999: slow if e % 2 else 0.98),
    "step": lambda s: s.StepLR(30, 0.5),
    "multistep": lambda s: s.MultiStepLR([0, 120, 30, 30], gamma=0.7),
    "constant": lambda s: s.ConstantLR(0.25, 130),
    "constant-defaults": lambda s: s.ConstantLR(),
    "linear": lambda s: s.LinearLR(0.1, 0.8, 150),
    "linear-to-zero": lambda s: s.LinearLR(1.0, 0.0, 180),
    "exponential": lambda s: s.ExponentialLR(0.98),
    "polynomial": lambda s: s.PolynomialLR(170, 2.5),
    "cosine": lambda s: s.CosineAnnealingLR(45, 1e-4),
    "restarts": lambda s: s.CosineAnnealingWarmRestarts(35),
    "restarts-growing": lambda s: s.CosineAnnealingWarmRestarts(7, 3, 1e-4),
    "cyclic": lambda s: s.CyclicLR(0.001, [0.1, 0.2], 15, base_momentum=[0.7, 0.6]),
    "cyclic-halving": lambda s: s.CyclicLR([0.001, 0.002], 0.1, 10, 25, "triangular2"),
    "cyclic-range": lambda s: s.CyclicLR(0.01, 0.1, 12, 0, "exp_range", 0.99, cycle_momentum=False),
    "cyclic-by-cycle": lambda s: s.CyclicLR(0.01, 0.1, 9, scale_fn=lambda cycle: 1 / cycle),
    "cyclic-by-step": lambda s: s.CyclicLR(0.01, 0.1, 9, scale_fn=typed, scale_mode="iterations"),
    "onecycle": lambda s: s.OneCycleLR([0.1, 0.3], 200, max_momentum=[0.95, 0.9]),
    "onecycle-linear": lambda s: s.OneCycleLR(0.1, None, 7, 30, 0.25, "linear", three_phase=True),
    "onecycle-plain": lambda s: s.OneCycleLR(
        0.1, 250, cycle_momentum=False, div_factor=5, final_div_factor=9
    ),
    "chained": lambda s: s.ChainedScheduler([s.LinearLR(0.1, 1, 20), s.ExponentialLR(0.99), s.StepLR(70)]),
    "chained-sequence": lambda s: s.ChainedScheduler(
        [s.SequentialLR([s.ConstantLR(0.5, 60), s.CosineAnnealingLR(90)], [60]), s.ExponentialLR(0.99)]
    ),
    "warmup-cosine": lambda s: s.SequentialLR([s.LinearLR(0.01, 1, 20), s.CosineAnnealingLR(180)], [20]),
    "sequence-empty-stage": lambda s: s.SequentialLR(
        [s.LinearLR(0.2, 1, 50), s.StepLR(2), s.ExponentialLR(0.99)], [110, 110]
    ),
    "sequence-of-all": lambda s: s.SequentialLR(
        [
            s.LambdaLR(typed),
            s.StepLR(4, 0.9),
            s.MultiplicativeLR(lambda e: 0.9),
            s.MultiStepLR([0, 5]),
            s.ConstantLR(0.5, 6),
            s.LinearLR(0.5, 0.9, 9),
            s.ExponentialLR(0.9),
            s.PolynomialLR(20, 2),
            s.CosineAnnealingLR(6),
            s.CosineAnnealingWarmRestarts(3, 2),
            s.CyclicLR(0.01, 0.1, 4),
            s.OneCycleLR(0.2, 40),
        ],
        range(15, 180, 15),
    ),
}
