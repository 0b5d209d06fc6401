"""Turns a recipe's pin, its merges and its series of patches into a git tree."""
