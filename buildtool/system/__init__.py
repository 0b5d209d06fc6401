"""This machine: running programs, reading their logs for known errors, and asking about the GPUs."""
