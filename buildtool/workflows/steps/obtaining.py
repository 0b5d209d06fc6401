"""The step of `deploy` that does whatever is missing before it: build, verify, publish and install."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from buildtool import events
from buildtool.release import destinations
from buildtool.release.archives.published_checks import PublishedChecks
from buildtool.release.archives.release_manifests import name_release
from buildtool.release.installing.prefix import InstalledRelease, InstallPrefix
from buildtool.release.publishing import fetching
from buildtool.system import gpu
from buildtool.targets import profiles, resolve
from buildtool.targets.project import Project
from buildtool.targets.stored_verdicts import stored_verdict
from buildtool.targets.verify_request import VerifyRequest
from buildtool.verify.reporting.summary import VerifySummary
from buildtool.verify.storage.evidence import ProfileFacts
from buildtool.workflows.publish import publish
from buildtool.workflows.steps.installing import install_archive


@dataclass(frozen=True)
class PublishingSteps:
    """How `deploy` checks and publishes a recipe whose release the prefix lacks."""

    to: str  # the destination, as --to names it
    quick: bool
    timeout: float
    show_summary: Callable[[VerifySummary], None]


def obtain_release(project: Project, prefix: InstallPrefix, steps: PublishingSteps) -> InstalledRelease:
    """Return a recipe's release for this machine, after publishing and installing it unless the prefix has it."""
    request = VerifyRequest.for_project(narrow_to_this_machine(project), steps.timeout)
    if steps.quick:
        request = request.with_verify_settings(quick=True, prompts=())
    if installed := _find_installed_release(request, prefix):
        events.note(f"{installed.name} is verified and installed already.")
        return installed

    destination = destinations.open_destination(steps.to)
    destination.require_writable()
    (artifact,) = publish(
        request, destination, steps.show_summary, allow_unverified=False, with_runtime=False
    )
    events.note(f"Published {artifact.release} to {steps.to}.")
    release, _ = install_archive(fetching.fetch_build(steps.to, name=artifact.release), prefix)
    return release


def narrow_to_this_machine(project: Project) -> Project:
    """Return a project with one arch: the first of its own that a card here can run, or else its CPU build."""
    if len(project.arches) == 1:
        return project
    fitting = [arch for arch in project.arches if any(arch.runs_on(card.sm) for card in gpu.list_cards())]
    fitting += [arch for arch in project.arches if not arch.sms]
    return replace(project, arch=(str((fitting or project.arches)[0]),))


def _find_installed_release(request: VerifyRequest, prefix: InstallPrefix) -> InstalledRelease | None:
    """Return the prefix's release with the request's build and profiles, if it has passed as much as is asked."""
    installed = [prefix.release(name) for name in prefix.list_releases()]
    if not installed:
        return None
    recipe = request.recipe
    wanted = PublishedChecks.from_recipe_sections(
        profiles.declared_profiles(recipe), profiles.declared_models(recipe), recipe.verify
    )
    contents = {
        profile.name: ProfileFacts.from_profile(profile).contents for profile in request.prepare_profiles()
    }
    build = resolve.resolve(request.origin)
    recipe_name = request.project.file.name if request.project else None
    profiles_digest = wanted.digest_profiles(contents)
    for release in installed:
        has_same_profiles = release.name == name_release(release.build_name, profiles_digest)
        manifest = release.read_manifest() if has_same_profiles else None
        if manifest is None or (manifest.recipe, manifest.files) != (recipe_name, build.files):
            continue
        is_checked_as_asked = recipe.verify.quick or manifest.settings.verify == wanted.verify
        if is_checked_as_asked and release.is_intact() and stored_verdict(release).passed:
            return release
    return None
