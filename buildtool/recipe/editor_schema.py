"""The recipe's JSON Schema, for editors. It is made from the model, widened to what the loader accepts."""

from typing import Any

from buildtool.recipe.schema import Recipe

FILE_NAME = "recipe.schema.json"
# The loader reads `extends` itself, so the model has no field for it.
EXTENDS_DESCRIPTION = "A recipe to start from, by its path or its shipped name."

# An editor's YAML parser guesses the type of a scalar, where the loader takes its text.
_SCALAR = ["string", "number", "boolean"]
_ACCEPTED_TYPES = {
    "string": _SCALAR,
    "array": ["array", *_SCALAR],
    "boolean": _SCALAR,
    "integer": ["integer", "string"],
}
# The sections that can also be written in a shorter way.
_SHORT_FORMS: dict[str, Any] = {
    "Mirror": {"type": "string"},
    "Reference": {"const": "unpatched"},
    "Variant": {"type": "object", "additionalProperties": {"type": _SCALAR}},
}


def generate_json_schema() -> dict[str, Any]:
    """Return the JSON Schema of a recipe."""
    schema = _widen(Recipe.model_json_schema())
    schema["properties"]["extends"] = {"type": "string", "description": EXTENDS_DESCRIPTION}
    for name, short_form in _SHORT_FORMS.items():
        schema["$defs"][name] = {"anyOf": [schema["$defs"][name], short_form]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "buildtool recipe"}


def _widen(node: dict[str, Any]) -> dict[str, Any]:
    """Return the schema widened, so that any key may be missing or null and one item stands for a list."""
    wide = {key: value for key, value in node.items() if key not in ("required", "title", "format")}
    for key in {"$defs", "properties"} & wide.keys():
        wide[key] = {name: _widen(child) for name, child in wide[key].items()}
    for key in {"items", "additionalProperties"} & wide.keys():
        if isinstance(wide[key], dict):
            wide[key] = _widen(wide[key])
    if "anyOf" in wide:
        wide["anyOf"] = [_widen(choice) for choice in wide["anyOf"]]
    declared_type = wide.get("type", "null")
    # Some versions of Pydantic give the least length of a list under the keyword for a string.
    if declared_type == "array" and "minLength" in wide:
        wide["minItems"] = wide.pop("minLength")
    if declared_type != "null" and "enum" not in wide:
        accepted_types = _ACCEPTED_TYPES.get(declared_type, [declared_type])
        wide["type"] = [*accepted_types, "null"]
    return wide
