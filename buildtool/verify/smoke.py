"""The smoke test: load target and draft under a profile's own flags, and generate."""

import re

from buildtool import events, store
from buildtool.errors import SmokeError
from buildtool.server import flags
from buildtool.server.profile import Profile
from buildtool.server.tap import Capture
from buildtool.server.target import Target
from buildtool.verify import rows
from buildtool.verify import run as running
from buildtool.verify.case import Case
from buildtool.verify.results import SmokeResult
from buildtool.verify.run import Run
from buildtool.verify.workload import Workload


def smoke(target: Target, profile: Profile, timeout: float, *, check_logits: bool = True) -> SmokeResult:
    """Run the smoke test. Parity turns `check_logits` off, since it judges them and can name a culprit."""
    try:
        with events.step(f"Smoke {profile.name}"), store.scratch("smoke") as folder:
            case = Case(profile, Workload(brief=True), flags.PLUMBING)
            run = running.run(target, case, Capture(folder / "smoke"), timeout)
            if check_logits and run.unreadable:
                events.warn(f"Only this server's answers are checked: {run.unreadable}.")
            if check_logits and (problem := rows.degenerate(run)):
                raise SmokeError(
                    f"The output means nothing: {problem}.", "Check the model and the patches.", log=run.log
                )
            _check_log(run, profile)
    except SmokeError as error:
        return SmokeResult.of_error(target.arch, profile.name, error)
    if profile.must_draft and not run.accepted:
        events.warn(
            f"Profile '{profile.name}' accepted none of its {run.drafted} drafted tokens, so the draft only "
            "slows it down. Check that the draft was made for this target."
        )
    return result_of_run(target, profile, run)


def result_of_run(target: Target, profile: Profile, run: Run) -> SmokeResult:
    """Return the result of a server that loaded and generated."""
    return SmokeResult(
        arch=target.arch,
        profile=profile.name,
        status="passed",
        tokens=run.generated,
        drafted=run.drafted,
        accepted=run.accepted,
        gpu_model_mib=run.gpu_mib,
        graph_replays=run.graph_replays,
    )


def _check_log(run: Run, profile: Profile) -> None:
    """Raise `SmokeError` unless the profile's `expect` holds."""

    def fail(message: str) -> SmokeError:
        hint = f"Check that these are the models and the source that profile '{profile.name}' expects."
        return SmokeError(message, hint, log=run.log)

    said, acceptance = run.read_log(), run.accepted / max(run.drafted, 1)
    for config in re.findall(r"using config file: (.*)", said):
        events.warn(f"llama-server also took settings from {config}.")
    for key, expected in profile.expect.loader.items():
        reported = re.findall(rf"(?<![\w.]){re.escape(key)} *= *([^,\n]*)", said)
        values = list(dict.fromkeys(value.strip() for value in reported))
        if not any(value == expected or value.startswith(f"{expected} ") for value in values):
            seen = f"{key}={' and '.join(values)}" if values else f"no {key}"
            raise fail(f"The loader reported {seen}, where the profile expects {expected}.")
    for text in profile.expect.log:
        if text not in said:
            raise fail(f"The server's log lacks '{text}', which the profile expects.")
    if (floor := profile.expect.min_acceptance) is not None and acceptance < floor:
        raise fail(f"Draft acceptance was {acceptance:.2f}, below the profile's floor of {floor:g}.")
