"""GGUF models: obtaining them, reading their headers, predicting whether they load, and generating fixtures."""
