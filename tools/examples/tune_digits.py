"""Tunes the optimizer and its rate on the digits, with pruning. Every trial trains on all ranks, under DDP.

    torchrun --nproc-per-node 2 tools/examples/tune_digits.py

Needs Optuna and scikit-learn.
"""

import argparse

import optuna
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

import scriptoptim as so
from scriptoptim.tuning import optimize

EPOCHS = 6
BATCH_SIZE = 64
HELD_OUT = 360


def digits():
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.tensor(pixels / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]


def train(trial, inputs, labels):
    torch.manual_seed(trial.number)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    parallel = nn.parallel.DistributedDataParallel(model)
    rule = getattr(so, trial.suggest_categorical("optimizer", ["SGD", "Adagrad", "AdamW"]))
    optimizer = rule(model.parameters(), lr=trial.suggest_float("lr", 1e-4, 1.0, log=True))

    for epoch in range(EPOCHS):
        for batch in (HELD_OUT + torch.randperm(len(labels) - HELD_OUT)).split(BATCH_SIZE):
            own = batch[dist.get_rank() :: dist.get_world_size()]
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel(inputs[own]), labels[own]).backward()
            optimizer.step()
        with torch.no_grad():
            accuracy = (model(inputs[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean().item()
        # Every rank makes these calls and gets the same answer, so all stop at the same epoch.
        trial.report(accuracy, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=12)
    trials = parser.parse_args().trials

    dist.init_process_group("gloo")
    study = None
    if dist.get_rank() == 0:
        sampler, pruner = optuna.samplers.TPESampler(seed=0), optuna.pruners.MedianPruner(n_startup_trials=3)
        study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    inputs, labels = digits()
    optimize(study, lambda trial: train(trial, inputs, labels), trials)
    if study is not None:
        pruned = len(study.get_trials(states=[optuna.trial.TrialState.PRUNED]))
        print(f"accuracy {study.best_value:.3f} with {study.best_params}; pruned {pruned} of {trials} trials")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
