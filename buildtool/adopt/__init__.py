"""Starting a recipe from what people have: scripts, units, container files, presets, checkouts and URLs."""
