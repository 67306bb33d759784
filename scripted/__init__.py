"""All that compiles to TorchScript. Private: use the names in `scriptoptim`."""
