"""GGUF files: reading their headers and generating fixtures."""
