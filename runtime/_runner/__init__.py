"""Builds the C++ runner and the embedding library, and gathers them for deployment."""
