"""Measuring which of the changed code ran.

Host lines are counted in a side build, which has gcov's counters. CUDA kernels are listed by a tracer.
"""
