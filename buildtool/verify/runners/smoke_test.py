"""The smoke test, which loads the target and the draft under a profile's own flags and generates a few tokens."""

import re

from buildtool import events
from buildtool.errors import SmokeError
from buildtool.server import flags
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild
from buildtool.server.tap import TapCapture
from buildtool.state import store
from buildtool.verify.cases.basic_requests import BasicWorkload
from buildtool.verify.cases.server_case import ServerCase
from buildtool.verify.result_types import SmokeResult
from buildtool.verify.runners.captured_rows import why_rows_are_degenerate
from buildtool.verify.runners.server_run import ServerRun, run_case


def run_smoke_test(
    build: ServerBuild, profile: ServerProfile, timeout: float, *, check_logits: bool = True
) -> SmokeResult:
    """Run the smoke test of a build on a profile, and return its result, whether it passed or failed.

    A comparison with the reference turns `check_logits` off, since it judges the logits itself and can
    name the patch that spoils them.
    """
    try:
        with events.step(f"Smoke {profile.name}"), store.scratch_folder("smoke") as folder:
            case = ServerCase(profile, BasicWorkload(brief=True), flags.ACCESS_AND_LOGGING_OVERRIDES)
            server_run = run_case(build, case, TapCapture(folder / "smoke"), timeout)
            if check_logits:
                _check_logits(server_run)
            _check_expectations(server_run, profile)
    except SmokeError as error:
        return SmokeResult.from_error(build.arch, profile.name, error)

    # A generated model has untrained weights, so its drafts are seldom accepted.
    has_generated_model = any(model.is_generated for model in profile.models)
    if profile.must_draft and not server_run.accepted and not has_generated_model:
        events.warn(
            f"Profile '{profile.name}' accepted none of its {server_run.drafted} drafted tokens, so the draft "
            "only slows it down. Check that the draft was made for this target."
        )
    return passed_smoke_result(build, profile, server_run)


def passed_smoke_result(build: ServerBuild, profile: ServerProfile, server_run: ServerRun) -> SmokeResult:
    """Return the smoke result of a server that loaded and generated."""
    return SmokeResult(
        arch=build.arch,
        profile=profile.name,
        status="passed",
        tokens=server_run.generated,
        drafted=server_run.drafted,
        accepted=server_run.accepted,
        gpu_model_mib=server_run.gpu_weights_mib,
        graph_replays=server_run.graph_replays,
    )


def _check_logits(server_run: ServerRun) -> None:
    """Raise `SmokeError` if the logits are NaN or constant, and warn if they could not all be read."""
    if server_run.why_unreadable:
        events.warn(f"Only this server's answers are checked: {server_run.why_unreadable}.")
    problem = why_rows_are_degenerate(server_run)
    if problem:
        raise SmokeError(
            f"The output means nothing: {problem}.",
            "Check the model and the patches.",
            id="degenerate-logits",
            log=server_run.log,
        )


def _check_expectations(server_run: ServerRun, profile: ServerProfile) -> None:
    """Raise `SmokeError` unless the run meets the profile's `expect` section."""
    hint = f"Check that these are the models and the source that profile '{profile.name}' expects."
    log_text = server_run.read_log()
    for config_file in re.findall(r"using config file: (.*)", log_text):
        events.warn(f"llama-server also took settings from {config_file}.")

    for key, expected in profile.expect.loader.items():
        values = _loader_values(log_text, key)
        if not any(value == expected or value.startswith(f"{expected} ") for value in values):
            reported = f"{key}={' and '.join(values)}" if values else f"no {key}"
            message = f"The loader reported {reported}, where the profile expects {expected}."
            raise SmokeError(message, hint, id="unexpected-loader-value", log=server_run.log)

    for expected_text in profile.expect.log:
        if expected_text not in log_text:
            message = f"The server's log lacks '{expected_text}', which the profile expects."
            raise SmokeError(message, hint, id="expected-log-text-missing", log=server_run.log)

    acceptance = server_run.accepted / max(server_run.drafted, 1)
    min_acceptance = profile.expect.min_acceptance
    if min_acceptance is not None and acceptance < min_acceptance:
        message = f"Draft acceptance was {acceptance:.2f}, below the profile's floor of {min_acceptance:g}."
        raise SmokeError(message, hint, id="draft-acceptance-too-low", log=server_run.log)


def _loader_values(log_text: str, key: str) -> list[str]:
    """Return the distinct values that a log reports in the form `key = value`."""
    values = re.findall(rf"(?<![\w.]){re.escape(key)} *= *([^,\n]*)", log_text)
    return list(dict.fromkeys(value.strip() for value in values))
