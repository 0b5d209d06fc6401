"""Benchmarking llama-server.

An arm is a build under a profile. `arms` plans which arms are measured, `rounds` takes them in turn, `runner`
measures one of them on a new server, and `aggregate` turns the samples into the report that `overview`, `tables`,
`charts` and `report_files` show.
"""
