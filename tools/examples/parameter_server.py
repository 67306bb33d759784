"""Two trainers fit a sparse embedding that lives on a parameter server.

python tools/examples/parameter_server.py
"""

import torch
import torch.distributed.autograd as dist_autograd
from loopback import launch
from torch import nn
from torch.distributed import rpc

import scriptoptim as so
from scriptoptim.distributed import DistributedOptimizer

ROWS, WIDTH, STEPS = 1000, 8, 150


class Table:
    def __init__(self):
        self.embedding = nn.Embedding(ROWS, WIDTH, sparse=True)

    def look_up(self, ids):
        return self.embedding(ids)

    def parameters(self):
        return [rpc.RRef(self.embedding.weight)]


def error(table, ids):
    wanted = torch.sin(ids[:, None] * torch.arange(1, WIDTH + 1))
    return nn.functional.mse_loss(table.rpc_sync().look_up(ids), wanted)


def train(table, optimizer, seed):
    torch.manual_seed(seed)
    for _ in range(STEPS):
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [error(table, torch.randint(ROWS, (128,)))])
            optimizer.step(context)


def main():
    table = rpc.remote("server", Table)
    optimizer = DistributedOptimizer(so.Adagrad, table.rpc_sync().parameters(), lr=1.0)
    print(f"error before {error(table, torch.arange(ROWS)).item():.4f}")
    # The copy that the other trainer gets steps the same state on the server.
    other = rpc.rpc_async("trainer1", train, (table, optimizer, 1), timeout=0)
    train(table, optimizer, 0)
    other.wait()
    print(f"steps {optimizer.state_dict()['state'][0]['step']:.0f}")
    print(f"error after {error(table, torch.arange(ROWS)).item():.4f}")


if __name__ == "__main__":
    launch(main, ["trainer0", "trainer1", "server"])
