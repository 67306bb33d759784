"""Trains a model whose two halves live on two workers, with one optimizer over both.

python tools/examples/model_parallel.py
"""

import torch
import torch.distributed.autograd as dist_autograd
from loopback import launch
from torch import nn
from torch.distributed import rpc

import scriptoptim as so
from scriptoptim.distributed import DistributedOptimizer

STEPS = 150


class Stage:
    """A part of the model, on the worker that made it."""

    def __init__(self, layers):
        self.layers = layers

    def forward(self, inputs):
        return self.layers(inputs.to_here())

    def parameters(self):
        return [rpc.RRef(param) for param in self.layers.parameters()]


def train():
    torch.manual_seed(0)
    front = rpc.remote("front", Stage, (nn.Sequential(nn.Linear(2, 64), nn.Tanh()),))
    back = rpc.remote("back", Stage, (nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)),))
    optimizer = DistributedOptimizer(
        so.AdamW,
        front.rpc_sync().parameters() + back.rpc_sync().parameters(),
        lr=0.02,
        max_grad_norm=1.0,  # Over both workers together.
        schedule=so.schedules.CosineAnnealingLR(STEPS),
    )

    def predict(points):
        return back.rpc_sync().forward(front.remote().forward(rpc.RRef(points)))

    def sample(count):
        """Points, and whether their coordinates have the same sign."""
        points = torch.randn(count, 2)
        return points, (points.prod(dim=1) > 0).long()

    for step in range(STEPS):
        points, labels = sample(128)
        with dist_autograd.context() as context:
            loss = nn.functional.cross_entropy(predict(points), labels)
            dist_autograd.backward(context, [loss])
            optimizer.step(context)
        if step % 30 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}  lr {optimizer.param_groups[0]['lr']:.4f}")
    points, labels = sample(2000)
    print(f"accuracy {(predict(points).argmax(dim=1) == labels).float().mean().item():.3f}")


if __name__ == "__main__":
    launch(train, ["trainer", "front", "back"])
