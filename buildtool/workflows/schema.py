"""`schema`: describes the format of a recipe for editors."""

import json

from buildtool.recipe import jsonschema


def render_recipe_schema() -> str:
    """Return the JSON Schema of a recipe as text."""
    return json.dumps(jsonschema.generate(), indent=2)
