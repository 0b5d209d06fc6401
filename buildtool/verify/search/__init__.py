"""The questions that a search over patches or commits asks about each build that it tries."""
