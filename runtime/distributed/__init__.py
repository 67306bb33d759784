"""Optimizers and collectives across processes."""

from scriptoptim.distributed._broadcast import broadcast_coalesced
from scriptoptim.distributed._cluster import connect
from scriptoptim.distributed._optimizer import DistributedOptimizer
from scriptoptim.distributed._sync import sync

__all__ = ["DistributedOptimizer", "broadcast_coalesced", "connect", "sync"]
