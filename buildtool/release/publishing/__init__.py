"""Adding builds to a destination, and finding and fetching the builds that are published there."""
