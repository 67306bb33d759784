"""Small models with the awkward features of real ones. Each case gives a model, a loss and a batch."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

CPU = torch.device("cpu")
WEIGHT = 0.01


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(7, 3)
        self.mix = nn.Bilinear(3, 4, 2)

    def forward(self, ids, features):
        return self.mix(self.tokens(ids), features)


class OptionalInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)

    def forward(self, x: Tensor, mask: Tensor | None = None, scale: float = 2.0, how: str = "it's") -> Tensor:
        return self.linear(x if mask is None else x * mask) * scale * len(how)


class AwkwardNames(nn.Module):
    """Its arguments and its layer have names that a job uses too."""

    def __init__(self):
        super().__init__()
        self.step = nn.Linear(4, 2)

    def forward(self, batch, count):
        return self.step(batch * count)


class Extras(NamedTuple):
    shift: Tensor


class KeywordInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)

    def forward(
        self,
        x: Tensor,
        extras: Extras | None = None,
        dims: tuple[int, int] = (0, 1),
        floor: float = -math.inf,
        device: torch.device = CPU,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        y = self.linear(x if extras is None else x + extras.shift)
        return y.permute(dims).clamp(min=floor).to(device, dtype)


class Branching(nn.Module):
    """One layer is never used, and the two others take turns."""

    def __init__(self):
        super().__init__()
        self.idle, self.even, self.odd = nn.Linear(4, 2), nn.Linear(4, 2), nn.Linear(4, 2)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        return self.even(x) if int(self.calls) % 2 == 0 else self.odd(x)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(7, 3)
        self.head = nn.Linear(3, 7)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        return self.head(self.tokens(ids).tanh())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 2, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0][:, -1]


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)

    def forward(self, x, y):
        return (self.linear(x) - y).square().mean()


class TwoOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.spread = nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, x):
        return self.mean(x), self.spread(x).exp()


class GaussianLoss(nn.Module):
    def forward(self, output: tuple[Tensor, Tensor], target: Tensor) -> Tensor:
        return ((output[0] - target).square() / output[1] + output[1].log()).mean()


class LearnedLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, output, target):
        return (output - target).square().mean() * self.log_scale.exp() - self.log_scale


class Unscriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)
        self.activation = lambda x: x.tanh()

    def forward(self, x):
        try:
            return self.activation(self.linear(x))
        finally:
            pass


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return grad.clamp(-1, 1)


def cubic_loss(output, target):
    return (output - target).abs().pow(3).mean()


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 2))


def frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def shared_layer():
    layer = nn.Linear(6, 6)
    return mlp(layer, nn.Tanh(), layer)


def x():
    return torch.randn(8, 4)


def y():
    return torch.randn(8, 2)


def ids(*shape):
    return torch.randint(7, (8, *shape))


CASES = {
    "two-inputs": lambda: (TwoInputs(), nn.MSELoss(), [ids(), x(), y()]),
    "optional-omitted": lambda: (OptionalInputs(), nn.MSELoss(), [x(), y()]),
    "optional-given": lambda: (OptionalInputs(), nn.MSELoss(), [x(), x(), y()]),
    "awkward-names": lambda: (AwkwardNames(), nn.MSELoss(), [x(), x(), y()]),
    "keywords": lambda: (KeywordInputs(), nn.MSELoss(), [x(), y()]),
    "frozen": lambda: (frozen(), nn.MSELoss(), [x(), y()]),
    "unused": lambda: (Branching(), nn.MSELoss(), [x(), y()]),
    "tied": lambda: (Tied(), nn.CrossEntropyLoss(torch.rand(7), label_smoothing=0.1), [ids(), ids()]),
    "shared-layer": lambda: (shared_layer(), nn.MSELoss(), [x(), y()]),
    "batch-norm": lambda: (mlp(nn.BatchNorm1d(6)), nn.MSELoss(), [x(), y()]),
    "dropout": lambda: (mlp(nn.Dropout(0.3)), nn.MSELoss(), [x(), y()]),
    "sparse": lambda: (nn.Sequential(nn.EmbeddingBag(9, 4, sparse=True), mlp()), nn.MSELoss(), [ids(3), y()]),
    "lstm": lambda: (Recurrent(), nn.MSELoss(), [torch.randn(8, 3, 4), y()]),
    "transformer": lambda: (nn.TransformerEncoderLayer(4, 2, 8, 0.0), nn.MSELoss(), [x(), x()]),
    "no-loss": lambda: (OwnLoss(), None, [x(), y()]),
    "two-outputs": lambda: (TwoOutputs(), GaussianLoss(), [x(), y()]),
    "learned-loss": lambda: (mlp(), LearnedLoss(), [x(), y()]),
    "function-loss": lambda: (mlp(), cubic_loss, [x(), y()]),
    "lambda-loss": lambda: (
        TwoOutputs(),
        lambda out, y: (out[0] - y).square().mean() + WEIGHT * out[1].sum(),
        [x(), y()],
    ),
    "partial-loss": lambda: (mlp(), functools.partial(nn.functional.huber_loss, delta=0.3), [x(), y()]),
    "functional-loss": lambda: (mlp(), nn.functional.smooth_l1_loss, [x(), y()]),
}
