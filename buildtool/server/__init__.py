"""Runs llama-server, and deals with its flags, its process, its HTTP API and the logits tap."""
