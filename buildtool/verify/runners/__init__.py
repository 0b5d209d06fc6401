"""Runners compare a candidate with the reference on a group of cases, using servers or llama.cpp's own tests."""
