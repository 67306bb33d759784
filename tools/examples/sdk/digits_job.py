"""Writes what digits.c reads: a job, and scikit-learn's digits with 64 pixels and a class on each line."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import scriptoptim as so

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
opt = so.AdamW(model.parameters(), lr=3e-3, kernel="portable")  # It is stepped elsewhere.
so.save(opt, "digits.pt", model=model, loss=nn.CrossEntropyLoss())
np.savetxt("digits.txt", np.random.default_rng(0).permutation(np.c_[load_digits(return_X_y=True)]), "%d")
