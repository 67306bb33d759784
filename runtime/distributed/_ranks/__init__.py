"""Collectives on c10d process groups."""
