"""Archives, manifests and the folder that they are published to."""
