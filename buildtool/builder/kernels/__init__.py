"""Compiles only the CUDA kernels that a recipe's models call."""
