"""The releases that are pinned here, and how to hold today's values against theirs."""

import json
from pathlib import Path

RELEASES = ("51f2d25", "99c145e")


def recorded(release, name):
    """Return the path of a file that a release wrote."""
    return Path(__file__).with_name("released") / release / name


def recorded_json(release, name):
    return json.loads(recorded(release, name).read_text())


def lost_values(new, old, path=""):
    """Return the path of each value of `old` that `new` doesn't have in the same place."""
    if isinstance(old, dict) and isinstance(new, dict):
        lost = [f"{path}.{key}" for key in old if key not in new]
        for key in old.keys() & new.keys():
            lost += lost_values(new[key], old[key], f"{path}.{key}")
        return lost
    if isinstance(old, list) and isinstance(new, list) and len(new) == len(old):
        lost = []
        for index, (new_item, old_item) in enumerate(zip(new, old, strict=True)):
            lost += lost_values(new_item, old_item, f"{path}[{index}]")
        return lost
    return [] if new == old else [path]
