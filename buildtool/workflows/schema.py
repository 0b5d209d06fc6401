"""`schema`: describes the format of a recipe for editors."""

import json

from buildtool.recipe import editor_schema


def render_recipe_schema() -> str:
    """Return the JSON Schema of a recipe as text."""
    return json.dumps(editor_schema.generate_json_schema(), indent=2)
