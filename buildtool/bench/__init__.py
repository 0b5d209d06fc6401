"""Measuring servers: arms, runs, GPU sampling, statistics and reports."""
