"""The plan lists every case of a check before any case runs. Nothing in this package reads a clock."""
