"""Optimizers and collectives across processes."""
