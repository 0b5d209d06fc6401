"""The road from a recipe to an artifact, and what takes several builds."""
