"""Generates, compiles, caches and attaches the native kernels."""
