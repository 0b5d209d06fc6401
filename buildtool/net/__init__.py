"""Talking to other machines: HTTP requests, retries, downloads and the Python package index."""
