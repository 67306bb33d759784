"""The kernel made of stock operators."""
