"""Running llama-server: its flags, its process, its HTTP API and the logits tap."""
