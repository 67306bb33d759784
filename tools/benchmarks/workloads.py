"""The parameter shapes that the benchmarks step."""

import random

import torch
from torch import nn

Shapes = list[tuple[int, ...]]


def _mlp() -> Shapes:
    return [(128, 64), (128,), (64, 128), (64,), (10, 64), (10,)]


def _odd() -> Shapes:
    """Small vectors and matrices whose sizes no register width divides."""
    draw = random.Random(0).randrange
    return [(draw(1, 700, 2),) if index % 2 else (draw(1, 32, 2), draw(1, 32, 2)) for index in range(600)]


def dcgan() -> tuple[nn.Module, nn.Module]:
    """The generator and the discriminator of PyTorch's DCGAN example."""
    generator: list[nn.Module] = []
    for inputs, outputs in [(100, 512), (512, 256), (256, 128), (128, 64)]:
        stride, padding = (2, 1) if generator else (1, 0)
        layer = nn.ConvTranspose2d(inputs, outputs, 4, stride, padding, bias=False)
        generator += [layer, nn.BatchNorm2d(outputs), nn.ReLU()]
    generator += [nn.ConvTranspose2d(64, 3, 4, 2, 1, bias=False), nn.Tanh()]
    critic: list[nn.Module] = [nn.Conv2d(3, 64, 4, 2, 1, bias=False), nn.LeakyReLU(0.2)]
    for inputs, outputs in [(64, 128), (128, 256), (256, 512)]:
        critic += [
            nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.LeakyReLU(0.2),
        ]
    return nn.Sequential(*generator), nn.Sequential(*critic, nn.Conv2d(512, 1, 4, bias=False), nn.Flatten(0))


def _gpt2() -> Shapes:
    width = 768
    norm: Shapes = [(width,), (width,)]
    attention: Shapes = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    feed_forward: Shapes = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(50257, width), (1024, width), *(norm + attention + norm + feed_forward) * 12, *norm]


def shapes(name: str) -> Shapes:
    if name == "dcgan":
        with torch.device("meta"):
            return [tuple(param.shape) for network in dcgan() for param in network.parameters()]
    workloads: dict[str, Shapes] = {
        "mlp": _mlp(),
        "tiny": [(256,)] * 1000,
        "tiny10k": [(256,)] * 10_000,
        "odd": _odd(),
        "lora": [(8, 768), (768, 8)] * 144,
        "gpt2": _gpt2(),
        "sparse": [(1_000_000, 64)],
    }
    return workloads[name]
