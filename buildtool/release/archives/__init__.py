"""Packing a build as an archive, and the manifests that say what it is and what it needs."""
