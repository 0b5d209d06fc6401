"""Explanations of a difference that has been found. Nothing in this package affects a verdict."""
