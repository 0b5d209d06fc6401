"""Chooses the profiles that `serve` and `deploy` run."""

from dataclasses import dataclass, replace

from buildtool.errors import UsageError
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server.profile import ServerProfile
from buildtool.targets import profiles, release_profiles, resolve
from buildtool.targets.project import Project
from buildtool.targets.release_profiles import MachinePlaces
from buildtool.targets.resolve import BuildOrigin


@dataclass(frozen=True)
class ProfileChoice:
    """What a command line says about the profile to serve."""

    name: str | None
    # The profile of --target, and the recipe that was named or lies in the current folder.
    command_line_profile: ServerProfile | None
    project: Project | None
    # The flags after `--`, and the variables of --env.
    overrides: ServerFlags


def prepare_served_profiles(
    origin: BuildOrigin, choice: ProfileChoice, places: MachinePlaces, *, with_others: bool
) -> list[ServerProfile]:
    """Return the profile to serve, with its models on disk: the command line's, a recipe's or the release's own.

    If `with_others` is set and no profile is named, all the other profiles follow the default one.
    """
    if choice.command_line_profile:
        return [choice.command_line_profile]
    release_manifest = resolve.published_record(origin)
    if choice.project:
        recipe = choice.project.recipe
    elif release_manifest:
        recipe = release_manifest.settings.replace(portable=True).to_recipe(with_profiles=True)
    else:
        raise UsageError(
            "Nothing says which models this build serves.",
            "Name a RECIPE, or give --target.",
            id="no-profile-to-serve",
        )

    names = [choice.name or profiles.default_profile_name(recipe)]
    if with_others and not choice.name:
        names += [name for name in recipe.profiles if name not in names]
    if choice.project:
        return [profile.overridden_by(choice.overrides) for profile in choice.project.prepare_profiles(names)]
    assert release_manifest
    places = replace(places, overrides=places.overrides.overridden_by(choice.overrides))
    return release_profiles.prepare_release_profiles(release_manifest, names, places)
