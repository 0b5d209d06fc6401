"""Finds what each patch changes in a build: its files, functions, lines and kernels."""
