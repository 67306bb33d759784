"""The built-in optimizers: each is a signature and a `Spec`."""
