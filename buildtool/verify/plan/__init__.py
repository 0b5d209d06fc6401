"""The plan: every case that a check will run, listed before any of them does. Nothing here reads a clock."""
