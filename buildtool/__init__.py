"""Build patched llama.cpp from a recipe, with the evidence that the binary can be trusted."""

__version__ = "0.2.0"
