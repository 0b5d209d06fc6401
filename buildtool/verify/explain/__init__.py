"""Explanations of a difference that has been found. Nothing in this package affects a verdict.

Under `bitwise`, the drift is measured only for the first basic case that differs, over five times `verify.tokens`
tokens. While it runs, each token takes 4 bytes of disk for each word of the vocabulary and each arm. Backend
sampling is off for it, and it works with bare binaries too.
"""
