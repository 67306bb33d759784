"""`DistributedOptimizer`, over torch's RPC between Python workers."""
