"""Archives, manifests, the places that they are published to, installs and deployment files."""
