"""Benchmarking llama-server.

An arm is a build under a profile. `arms` plans which arms are measured, `rounds` takes them in turn, `runner`
measures one of them on a new server, and `aggregate` turns the samples into the report that `overview`, `tables`,
`charts` and `report_files` show.

The part of a deep prompt that depths share is a request of its own, so that a hybrid model has a checkpoint to go
back to. Its time counts toward the first token and the end-to-end rate. Under n-gram speculation each depth gets
its own server, since one would remember its last answer. A request is computed whole if its question is most of the
prompt, if there are fewer slots than streams, or, with a warning, if the server can't go back.
"""
