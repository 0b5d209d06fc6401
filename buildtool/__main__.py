"""The entry point of `python -m buildtool`."""

from buildtool.cli.main import main

main()
