"""Turns a recipe, a stored build, an archive, an install or a bare binary into a llama-server that can run."""
