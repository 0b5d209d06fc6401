"""Compiles a git tree of llama.cpp into a folder of programs in the store."""
