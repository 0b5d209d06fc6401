"""Each command has a module here, whose entry function calls the command's steps in order and prints nothing.

The longer steps are in `steps`. This file imports nothing, so that a quick command loads only what it needs.
"""
