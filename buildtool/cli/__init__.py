"""The command line: each module parses, calls the pipeline and renders."""
