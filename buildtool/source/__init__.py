"""From a pin and a series of patches to a git tree."""
