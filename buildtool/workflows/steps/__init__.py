"""The steps of commands that are too long for a command's own module, or that two commands share."""
