"""Optimizers and collectives across processes."""

from scriptoptim.distributed._broadcast import broadcast_coalesced

__all__ = ["broadcast_coalesced"]
