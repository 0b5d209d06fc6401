"""Edits, saves, rebases and imports a series of patches."""
