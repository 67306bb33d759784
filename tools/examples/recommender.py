"""Two trainers factorise a matrix of ratings, with the items' table on a server; then one process does.

A trainer keeps its own users. It fetches only the rows of a batch's items, and pushes their gradients back.

python tools/examples/recommender.py
"""

import json
import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import scriptoptim as so
from scriptoptim.distributed import connect

ITEMS, USERS, WIDTH, BATCH, STEPS, TRAINERS, RATE = 2000, 100, 8, 512, 300, 2, 0.3


def table(rows, seed):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(seed)) / WIDTH**0.5


def embedding(rows, seed):
    return nn.Embedding.from_pretrained(table(rows, seed) / 10, freeze=False, sparse=True)


def batches(trainer):
    """Users, items and ratings, which come from hidden tastes and traits."""
    tastes, traits = table(USERS, 100 + trainer), table(ITEMS, 99)
    generator = torch.Generator().manual_seed(trainer)
    for _ in range(STEPS):
        users, items = (torch.randint(count, (BATCH,), generator=generator) for count in (USERS, ITEMS))
        yield users, items, (tastes[users] * traits[items]).sum(1)


class Users:
    def __init__(self, trainer):
        self.vectors = embedding(USERS, 1 + trainer)
        self.optimizer = so.RowWiseAdagrad(self.vectors.parameters(), lr=RATE)

    def learn(self, users, item_vectors, ratings):
        """Steps the users, and leaves a gradient for the items."""
        self.optimizer.zero_grad()
        loss = nn.functional.mse_loss((self.vectors(users) * item_vectors).sum(1), ratings)
        loss.backward()
        self.optimizer.step()
        return loss.item()


def train(trainer, address, turns):
    own = Users(trainer)
    with connect(address) as cluster:
        for users, items, ratings in batches(trainer):
            rows, places = items.unique(return_inverse=True)
            # Turns make the run repeatable. Without them it trains as well, on rows that may be a step old.
            if not turns[trainer].acquire(timeout=300):
                sys.exit("another trainer has stopped")
            vectors = cluster[0].forward(rows).requires_grad_()
            own.learn(users, vectors[places], ratings)
            grad = torch.sparse_coo_tensor(rows[None], vectors.grad, (ITEMS, WIDTH), check_invariants=True)
            cluster.push([grad])
            turns[(trainer + 1) % TRAINERS].release()


def on_a_server(job):
    built = subprocess.check_output([sys.executable, "-m", "scriptoptim", "build", job], text=True)
    command = [built.splitlines()[-1], "serve", job, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            address = json.loads(server.stdout.readline())["listening"]
            context = multiprocessing.get_context("spawn")
            turns = [context.Semaphore(int(trainer == 0)) for trainer in range(TRAINERS)]
            trainers = [context.Process(target=train, args=(i, address, turns)) for i in range(TRAINERS)]
            for trainer in trainers:
                trainer.start()
            for trainer in trainers:
                trainer.join()
            if any(trainer.exitcode for trainer in trainers):
                sys.exit("a trainer failed")
            with connect(address) as cluster:
                return cluster.pull()[0], cluster[0].describe()
        finally:
            server.terminate()


def in_one_process(item_table, optimizer):
    all_users, losses = [Users(trainer) for trainer in range(TRAINERS)], []
    for turn in zip(*map(batches, range(TRAINERS)), strict=True):
        for own, (users, items, ratings) in zip(all_users, turn, strict=True):
            optimizer.zero_grad()
            losses.append(own.learn(users, item_table(items), ratings))
            optimizer.step()
    return losses


def main():
    item_table = embedding(ITEMS, 0)
    optimizer = so.RowWiseAdagrad(item_table.parameters(), lr=RATE)
    with tempfile.TemporaryDirectory() as folder:
        so.save(optimizer, job := Path(folder, "items.pt"), model=item_table)
        served, facts = on_a_server(job)
    losses = in_one_process(item_table, optimizer)
    print(f"steps on the server {facts['steps']}")
    print(f"tables stepped natively {facts['last_step']['native']}")
    print(f"error before {losses[0]:.4f}")
    print(f"error after {losses[-1]:.4f}")
    print(f"largest difference from one process {(served - item_table.weight).abs().max().item():.1e}")


if __name__ == "__main__":
    main()
