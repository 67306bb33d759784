"""The `torch.optim` faces of the rules."""
