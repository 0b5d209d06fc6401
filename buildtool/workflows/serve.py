"""`serve`: runs a profile on a build in the foreground."""

from collections.abc import Callable
from dataclasses import replace

from buildtool import events
from buildtool.errors import SmokeError
from buildtool.server import failure_cause, launch, service, settings_check
from buildtool.server.profile import ServerProfile
from buildtool.server.service import Service, ServiceAddress
from buildtool.system import process
from buildtool.targets import resolve
from buildtool.targets.resolve import BuildOrigin
from buildtool.verify.judge import Verdict
from buildtool.workflows.steps.serving_checks import check_before_serving


def serve(
    origin: BuildOrigin,
    profile: ServerProfile,
    address: ServiceAddress,
    on_log_line: Callable[[str], None],
    *,
    dry_run: bool,
) -> tuple[Service, Verdict]:
    """Compile the build if need be, and run its server until that ends. With `dry_run`, no server is run.

    Return the server's command and variables, and the verdict on the build.
    """
    build = resolve.resolve(origin)
    if build.why_cannot_run:
        raise build.why_cannot_run
    # Asking a binary for its flags raises if it doesn't start.
    launch.read_known_flags(build.binary)
    verdict = check_before_serving(origin, build, profile)
    # This also covers the API key files, which smoke tests and verifications don't use.
    for finding in settings_check.check_settings(profile.flags):
        if finding.level == "error":
            raise finding.as_error()
    if build.web_ui is False and not profile.flags.settings_of("--path", "--no-ui"):
        events.note(
            "This build has no chat page, only the API. For one, put `web_ui: true` under `build` in its recipe."
        )

    profile_with_key = replace(profile, env=service.read_shell_api_key() | profile.env)
    definition = service.define_service(build.binary, profile_with_key, address)
    if not dry_run:
        events.note(f"Starting profile {profile.name} at {definition.listener.url}. Ctrl-C stops it.")
        _run_until_exit(definition, profile, on_log_line)
    return definition, verdict


def _run_until_exit(definition: Service, profile: ServerProfile, on_log_line: Callable[[str], None]) -> None:
    """Run a server until it ends. If it fails, raise `SmokeError` with the cause that its log shows."""
    result = service.run_in_foreground(definition, on_log_line)
    if result.ok:
        return
    ending = process.describe_exit(result.code)
    explanation, details = failure_cause.explain_failure(result.output, ending, profile)
    raise SmokeError(
        f"llama-server {ending}: {explanation.cause}",
        explanation.fix or "See its output above.",
        id="served-server-failed",
        data=details,
    )
