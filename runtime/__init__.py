"""PyTorch's optimizers in TorchScript."""
