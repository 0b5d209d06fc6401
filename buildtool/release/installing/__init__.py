"""Installing published builds in a prefix, rolling back, and choosing updates."""
