"""Keeping secrets and private paths out of what is printed, stored and published."""
