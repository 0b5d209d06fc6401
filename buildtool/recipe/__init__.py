"""Recipe files and their locks."""
