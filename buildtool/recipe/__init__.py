"""Recipe files: their format, loading and editing them, their lock files, and the server flags of a profile."""
