"""The parameter shapes that the benchmarks step."""

import random

Shapes = list[tuple[int, ...]]


def _mlp() -> Shapes:
    return [(128, 64), (128,), (64, 128), (64,), (10, 64), (10,)]


def _odd() -> Shapes:
    """Small vectors and matrices whose sizes no register width divides."""
    draw = random.Random(0).randrange
    return [(draw(1, 700, 2),) if index % 2 else (draw(1, 32, 2), draw(1, 32, 2)) for index in range(600)]


def _dcgan() -> Shapes:
    """The generator and the discriminator of PyTorch's DCGAN example."""
    shapes: Shapes = []
    for inputs, outputs in [(100, 512), (512, 256), (256, 128), (128, 64)]:
        shapes += [(inputs, outputs, 4, 4), (outputs,), (outputs,)]
    shapes += [(64, 3, 4, 4), (64, 3, 4, 4)]
    for inputs, outputs in [(64, 128), (128, 256), (256, 512)]:
        shapes += [(outputs, inputs, 4, 4), (outputs,), (outputs,)]
    return [*shapes, (1, 512, 4, 4)]


def _gpt2() -> Shapes:
    width = 768
    norm: Shapes = [(width,), (width,)]
    attention: Shapes = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    feed_forward: Shapes = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(50257, width), (1024, width), *(norm + attention + norm + feed_forward) * 12, *norm]


def shapes(name: str) -> Shapes:
    workloads: dict[str, Shapes] = {
        "mlp": _mlp(),
        "tiny": [(256,)] * 1000,
        "tiny10k": [(256,)] * 10_000,
        "odd": _odd(),
        "dcgan": _dcgan(),
        "gpt2": _gpt2(),
        "sparse": [(1_000_000, 64)],
    }
    return workloads[name]
