"""Chooses the profiles that `serve` and `deploy` run."""

from dataclasses import replace

from buildtool.server.profile import ServerProfile
from buildtool.targets import profiles, resolve
from buildtool.targets.project import Project
from buildtool.targets.resolve import BuildOrigin
from buildtool.targets.verify_request import published_recipe


def prepare_served_profiles(
    origin: BuildOrigin, project: Project | None, profile_name: str | None, *, with_others: bool
) -> list[ServerProfile]:
    """Return the named or the default profile, with its models on disk.

    It is the project's, or else one that was published with the build; with neither, the list is empty.
    If `with_others` is set and no profile is named, all the other profiles follow it.
    """
    release_record = None if project else resolve.published_record(origin)
    if not (project or release_record):
        return []
    recipe = project.recipe if project else published_recipe(origin, with_profiles=True)

    names = [profile_name or profiles.default_profile_name(recipe)]
    if with_others and not profile_name:
        names += [name for name in recipe.profiles if name not in names]
    prepared = project.prepare_profiles(names) if project else profiles.prepare_profiles(recipe, names)

    # Publishing drops some options of a profile, such as its API key.
    dropped_options = release_record.settings.left_out if release_record else {}
    return [replace(profile, left_out=dropped_options.get(profile.name, ())) for profile in prepared]
