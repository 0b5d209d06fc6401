"""The last step of `try`: measuring the new build beside the user's own binary, or else beside the reference."""

import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from buildtool import events
from buildtool.adopt.present_server import PresentServer
from buildtool.bench import overview
from buildtool.bench.before_and_after import BeforeAndAfter
from buildtool.errors import SmokeError
from buildtool.privacy import vault
from buildtool.recipe import retired_flags
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import environment, launch
from buildtool.server.server_build import ServerBuild
from buildtool.state import store
from buildtool.system import process
from buildtool.targets.verify_request import VerifyRequest
from buildtool.workflows.bench import measure_before_and_after

SpeedFinding = Literal["faster", "mixed", "not separated", "slower", "unknown"]
"""What was shown of decode and prefill together. `mixed` means that one is faster and the other slower."""


@dataclass(frozen=True)
class TriedSpeed:
    """The speeds of the new build and of what it was measured beside."""

    figures: BeforeAndAfter
    # The user's own binary, if `figures.before` is that. Otherwise it is the reference, for the reason below.
    own_binary: Path | None
    own_version: str | None = None
    why_not_own_binary: str | None = None

    @property
    def finding(self) -> SpeedFinding:
        """What the 95% intervals show."""
        verdicts = {change.verdict for change in (self.figures.decode, self.figures.prefill) if change}
        if not verdicts:
            return "unknown"
        if "slower" in verdicts:
            return "mixed" if "faster" in verdicts else "slower"
        return "faster" if "faster" in verdicts else "not separated"

    @property
    def has_same_text(self) -> bool | None:
        """Whether both servers gave the same greedy answers, or None if only one was measured."""
        comparisons = overview.list_overall_comparisons(self.figures.report.groups[0], self.figures.depth)
        return comparisons[0].same_output if comparisons else None


def measure_speed(
    request: VerifyRequest, present: PresentServer | None, rounds: int, *, fresh: bool
) -> TriedSpeed:
    """Measure the request's only profile on the new build, and on the present server's binary if that runs here."""
    if present is None:
        why_not = "The input starts no server."
    elif present.binary is None:
        why_not = str(present.why_no_binary)
    else:
        with store.scratch_folder("present") as folder:
            program = _make_startable(present, present.binary, folder)
            why_not = _why_does_not_start(program, present.binary) or ""
            if not why_not:
                flags = _spell_as_user_did(request.prepare_profiles()[0].flags, present.flags)
                figures = measure_before_and_after(
                    request, program, present_flags=flags, rounds_each=rounds, fresh=fresh
                )
                if figures.before:
                    return TriedSpeed(figures, present.binary, _read_version(program, folder))
                why_not = f"Your binary failed: {figures.why_no_before} --fresh tries it again."

    events.detail(f"The reference is measured in place of your binary. {why_not}")
    figures = measure_before_and_after(request, None, rounds_each=rounds, fresh=fresh)
    return TriedSpeed(figures, None, why_not_own_binary=why_not)


def _make_startable(present: PresentServer, binary: Path, folder: Path) -> Path:
    """Return the user's binary, or a script in `folder` that starts it with its subcommand and its libraries."""
    library_path = vault.unmask(present.other_variables.get("LD_LIBRARY_PATH", ""))
    library_folders = [str(present.folder / entry) for entry in library_path.split(":") if entry]
    if not (present.subcommand or library_folders):
        return binary
    # With the fingerprint in it, the script changes with the binary, and no earlier measurement is reused.
    lines = ["#!/bin/sh", f"# {ServerBuild(binary.resolve(), cuda=False).fingerprint}"]
    if library_folders:
        own_path = shlex.quote(":".join(library_folders))
        lines.append(f'export LD_LIBRARY_PATH={own_path}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"')
    lines.append(f'exec {shlex.join([str(binary), *present.subcommand])} "$@"\n')
    script = folder / "llama-server"
    script.write_text("\n".join(lines), errors="surrogateescape")
    script.chmod(0o700)
    return script


def _why_does_not_start(program: Path, binary: Path) -> str | None:
    try:
        launch.read_known_flags(program.resolve())
    except SmokeError as error:
        return error.message.replace(str(program), str(binary))
    return None


def _spell_as_user_did(recipe_flags: ServerFlags, present_flags: ServerFlags) -> ServerFlags:
    """Return a profile's flags with the retired flags that `init` replaced, which an older binary still needs."""
    respelled, _ = retired_flags.respell_for_default_pin(present_flags)
    new_settings = [setting for setting in respelled.settings if setting not in present_flags.settings]
    # The source is not the default pin, or the user has since changed these flags in the recipe.
    if not all(setting in recipe_flags.settings for setting in new_settings):
        return recipe_flags
    kept_settings = [setting for setting in recipe_flags.settings if setting not in new_settings]
    retired_settings = [
        setting
        for setting in present_flags.settings
        if setting not in respelled.settings and setting not in kept_settings
    ]
    return replace(recipe_flags, settings=(*kept_settings, *retired_settings))


def _read_version(program: Path, empty_folder: Path) -> str | None:
    """Return the version that a binary gives for itself, such as `6500 (a7a98e0f)`."""
    env = environment.clean_environment(program, empty_folder)
    result = process.run_captured([program, "--version"], env=env, cwd=empty_folder)
    version_line = re.search(r"^version: ([ -~]{1,80})$", result.output, re.MULTILINE)
    return version_line[1] if version_line else None
