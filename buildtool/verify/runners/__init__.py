"""Runners compare a group of cases on a candidate with the reference: on a server, or in the tree's tests."""
