"""A recipe's profiles with their models on disk."""

from collections.abc import Callable, Sequence

from buildtool import events
from buildtool.errors import UsageError
from buildtool.models import files
from buildtool.models.convert import Tools
from buildtool.recipe import schema
from buildtool.recipe.schema import Model, Recipe
from buildtool.server.profile import Profile

# A small micro-batch lets a short prompt span several.
_ARGS = ("-c", "2048", "-ub", "128", "-fa", "on", "-ngl", "99")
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
_BUILT_IN = {
    "fixture": schema.Profile(target="dense", args=_ARGS),
    "fixture-draft": schema.Profile(target="dense", draft="draft", args=_ARGS + _DRAFT_ARGS),
}
# Small models of the kinds that people serve. Older trees can't load them.
_HYBRIDS = {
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
_ONLY_ON_A_GPU = ("fixture-deep",)  # a CPU would take too long for its depth


def declared(recipe: Recipe) -> tuple[dict[str, schema.Profile], dict[str, Model]]:
    """The recipe's profiles and models; for a recipe with no profile, the fixtures'."""
    if recipe.profiles:
        return recipe.profiles, recipe.models
    return _BUILT_IN, {name: Model(fixture=name) for name in ("dense", "draft")}


def declared_hybrids(recipe: Recipe, *, cuda: bool) -> dict[str, schema.Profile]:
    """The profiles that `verify` adds to the other built-in ones, which an archive's terms spell out."""
    if recipe.verify.quick or declared(recipe)[0] != _BUILT_IN:
        return {}
    return {name: profile for name, profile in _HYBRIDS.items() if cuda or name not in _ONLY_ON_A_GPU}


def hybrids(recipe: Recipe, *, cuda: bool) -> list[Profile]:
    """The added hybrid profiles, with their models made."""
    names = list(declared_hybrids(recipe, cuda=cuda))
    return prepare(recipe, names) if names else []


def prepare(recipe: Recipe, names: Sequence[str], tools: Callable[[], Tools] | None = None) -> list[Profile]:
    """The named profiles, or all, with their models fetched or made."""
    profiles, models = declared(recipe)
    wanted = dict.fromkeys(names or profiles)
    if profiles == _BUILT_IN:
        profiles = profiles | _HYBRIDS
        models = models | HYBRID_MODELS
    prepared = []
    for name in wanted:
        if name not in profiles:
            raise UsageError(f"The recipe has no profile '{name}'.", f"It has: {', '.join(profiles)}.")
        given = profiles[name]
        draft = files.obtain(models[given.draft], tools) if given.draft else None
        target = files.obtain(models[given.target], tools)
        prepared.append(
            Profile(
                name,
                target,
                draft,
                given.args,
                given.env,
                given.expect,
                keys_checked_by=given.keys_checked_by,
            )
        )
    return prepared


def default_name(recipe: Recipe) -> str:
    """The profile that is served when none is named: the one called `default`, else the first."""
    names = list(declared(recipe)[0])
    chosen = "default" if "default" in names else names[0]
    if len(names) > 1:
        events.note(f"Using profile {chosen}; --profile picks from {', '.join(names)}.")
    return chosen
