"""Optimizers and collectives across processes."""

from scriptoptim.distributed._client.cluster import connect
from scriptoptim.distributed._ranks.broadcast import broadcast_coalesced
from scriptoptim.distributed._ranks.sync import sync
from scriptoptim.distributed._rpc.optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer", "broadcast_coalesced", "connect", "sync"]
