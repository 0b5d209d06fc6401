"""Lists a recipe's profiles, or the built-in ones if it has none, and gets their models onto the disk."""

from collections.abc import Callable, Sequence

from buildtool import events
from buildtool.errors import UsageError
from buildtool.models import model_store
from buildtool.models.convert import ConversionTools
from buildtool.recipe import schema
from buildtool.recipe.schema import Model, Recipe
from buildtool.server.profile import ServerProfile

# A small micro-batch lets a short prompt span several.
_SERVER_ARGS = ("-c", "2048", "-ub", "128", "-fa", "on", "-ngl", "99")
_DRAFT_ARGS = (
    "--spec-type",
    "draft-simple",
    "--spec-draft-n-max",
    "4",
    "--spec-draft-p-min",
    "0",
    "-ngld",
    "99",
)
_BUILT_IN_PROFILES = {
    "fixture": schema.Profile(target="dense", args=_SERVER_ARGS),
    "fixture-draft": schema.Profile(target="dense", draft="draft", args=_SERVER_ARGS + _DRAFT_ARGS),
}
# Small models of the kinds that people serve. Older trees can't load them.
_HYBRID_PROFILES = {
    "fixture-hybrid": schema.Profile(
        target="hybrid",
        draft="hybrid_dflash2",
        args=(
            *("-c", "2048", "-ub", "64", "-fa", "on", "-ngl", "99", "-ngld", "99"),
            *("-ctk", "q8_0", "-ctv", "q8_0", "--spec-type", "draft-dflash", "--spec-draft-n-max", "4"),
        ),
    ),
    "fixture-deep": schema.Profile(
        target="hybrid_moe",
        args=("-c", "32768", "-np", "1", "-fa", "on", "-ngl", "99", "-ctk", "q8_0", "-ctv", "q8_0"),
    ),
}
HYBRID_MODELS = {name: Model(fixture=name) for name in ("hybrid", "hybrid_moe", "hybrid_dflash2")}
WHY_HYBRIDS = "The recipe names no model, and most that are served are hybrids."
# A CPU would take too long to fill the context of these.
_GPU_ONLY_PROFILES = ("fixture-deep",)


def declared_profiles(recipe: Recipe) -> dict[str, schema.Profile]:
    """Return the recipe's profiles by name, or the built-in ones if it has none."""
    return recipe.profiles or _BUILT_IN_PROFILES


def declared_models(recipe: Recipe) -> dict[str, Model]:
    """Return the models that `declared_profiles` refer to, by name."""
    if recipe.profiles:
        return recipe.models
    return {name: Model(fixture=name) for name in ("dense", "draft")}


def declared_hybrids(recipe: Recipe, *, cuda: bool) -> dict[str, schema.Profile]:
    """Return the hybrid profiles that a full `verify` adds to a recipe that has only the built-in profiles.

    The profiles are compared by value, since an archive's published settings spell the built-in ones out.
    """
    if recipe.verify.quick or declared_profiles(recipe) != _BUILT_IN_PROFILES:
        return {}
    return {
        name: profile for name, profile in _HYBRID_PROFILES.items() if cuda or name not in _GPU_ONLY_PROFILES
    }


def prepare_hybrids(recipe: Recipe, *, cuda: bool) -> list[ServerProfile]:
    """Return the profiles of `declared_hybrids`, and generate their models."""
    names = list(declared_hybrids(recipe, cuda=cuda))
    return prepare_profiles(recipe, names) if names else []


def prepare_profiles(
    recipe: Recipe, names: Sequence[str], get_tools: Callable[[], ConversionTools] | None = None
) -> list[ServerProfile]:
    """Return the named profiles, or all, and download, convert or generate their models.

    `get_tools` is called only if a model has to be converted.
    """
    available = declared_profiles(recipe)
    models = declared_models(recipe)
    wanted_names = dict.fromkeys(names or available)
    # The hybrids can be named, but are not among "all".
    if available == _BUILT_IN_PROFILES:
        available = available | _HYBRID_PROFILES
        models = models | HYBRID_MODELS

    prepared = []
    for name in wanted_names:
        if name not in available:
            raise UsageError(
                f"The recipe has no profile '{name}'.",
                f"It has: {', '.join(available)}.",
                id="profile-not-found",
            )
        declared = available[name]
        draft = model_store.obtain_model(models[declared.draft], get_tools) if declared.draft else None
        target = model_store.obtain_model(models[declared.target], get_tools)
        projector = None
        if declared.projector:
            projector = model_store.obtain_model(models[declared.projector], get_tools)
        prepared.append(
            ServerProfile(
                name,
                target,
                draft,
                declared.args,
                declared.env,
                declared.expect,
                keys_checked_by=declared.keys_checked_by,
                projector=projector,
            )
        )
    return prepared


def default_profile_name(recipe: Recipe) -> str:
    """Return the profile to use when none is named: the one called `default`, or else the first."""
    names = list(declared_profiles(recipe))
    chosen = "default" if "default" in names else names[0]
    if len(names) > 1:
        events.note(f"Using profile {chosen}; --profile picks from {', '.join(names)}.")
    return chosen
