"""The command line. Each command's module parses its options, calls its workflow, and prints the result."""
