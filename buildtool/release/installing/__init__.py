"""Installing published releases in a prefix, keeping what each service runs, and choosing updates."""
