"""Optimizers and collectives across processes."""

from scriptoptim.distributed._broadcast import broadcast_coalesced
from scriptoptim.distributed._cluster import connect

__all__ = ["broadcast_coalesced", "connect"]
