"""Reads the cause of a server's failure from its log."""

import re
from pathlib import Path

from buildtool.errors import SmokeError
from buildtool.formats.document import Json
from buildtool.models import tree_support
from buildtool.models.findings import ModelFinding
from buildtool.recipe import retired_flags, serveroptions
from buildtool.recipe.serveroptions import OptionKind
from buildtool.server import tree_flags
from buildtool.server.client import ServerFailure, ServerRefusal, ServerTimeout
from buildtool.server.profile import ServerProfile
from buildtool.system import diagnosis, gpu, pausing
from buildtool.system.diagnosis import Diagnosis

# These entries of known_errors.toml are about a flag.
_FLAG_ERRORS = ("unknown-flag", "rejected-flag", "usage-after-error")
_DFLASH_KINDS = ("draft-dflash", "draft-dflash2")


def make_smoke_error(failure: ServerFailure, log: Path, profile: ServerProfile) -> SmokeError:
    """Return the error for a server that failed, with the cause that its log gives."""
    explanation, details = explain_failure(log.read_text(errors="replace"), str(failure), profile)
    message = f"llama-server {failure}: {explanation.cause}"
    hint = explanation.fix
    if not hint:
        hint = "Check the models and flags."
        if isinstance(failure, ServerTimeout):
            hint = "Raise --timeout if it is only slow."
        # The server didn't crash, so the last line of its log would add nothing.
        if isinstance(failure, ServerTimeout | ServerRefusal):
            message = f"llama-server {failure}."
    error_id = "server-timed-out" if isinstance(failure, ServerTimeout) else "server-failed"
    return SmokeError(message, hint, id=error_id, log=log, data=details)


def explain_failure(log: str, ending: str, profile: ServerProfile) -> tuple[Diagnosis, Json]:
    """Return the cause and the fix of a server's failure, and the details for the JSON output.

    `log` is the server's output, and `ending` says how its process ended. Only a wrong number of tensors
    has details.
    """
    mismatch = _explain_tensor_count(log, profile)
    if mismatch:
        return Diagnosis(mismatch.message, mismatch.hint), mismatch.data

    explanation = diagnosis.diagnose(f"{log}\n{ending}")
    if explanation.id == "gpu-memory":
        causes = [explanation.cause]
        holder_pids: list[int] = []
        for card in gpu.read_memory_of_visible_cards(profile.env):
            holder_pids += card.holder_pids
            if card.holders:
                causes.append(f"{card.name} is also used by {', '.join(card.holders)}")
        fix = f"{pausing.suggest_freeing_card(holder_pids)} {explanation.fix}".lstrip()
        return Diagnosis("; ".join(causes), fix), {}
    if explanation.id in _FLAG_ERRORS:
        return _explain_refused_flag(log, profile) or explanation, {}
    if explanation.id:
        return explanation, {}
    # For an unknown failure the cause comes from the log alone, since the caller already gives the ending.
    return diagnosis.diagnose(log), {}


def _explain_refused_flag(log: str, profile: ServerProfile) -> Diagnosis | None:
    """Return why a server refused a flag, if the flag is newer than the build, or has been retired since."""
    refusal = re.search(r'(?:invalid|unknown) argument: (\S+)|while handling argument "([^"]+)"', log)
    is_unknown = bool(refusal and refusal[1])
    flag = (refusal[1] or refusal[2]) if refusal else ""
    if advice := retired_flags.advice_for(flag):
        return Diagnosis(f"this llama-server doesn't know the flag {flag}", advice)

    option = serveroptions.find_option(flag)
    is_from_default_pin = is_unknown and option.kind != OptionKind.UNKNOWN
    lacks_speculation_type = re.search(r"unknown speculative (decoding )?type", log, re.IGNORECASE)
    dflash_kinds = [kind for kind in profile.flags.speculation_types if kind in _DFLASH_KINDS]
    if dflash_kinds and (
        lacks_speculation_type or (is_from_default_pin and option.name.startswith("--spec-"))
    ):
        return Diagnosis(
            f"this build is too old for --spec-type {dflash_kinds[0]}",
            tree_flags.describe_missing_speculation(dflash_kinds[0]),
        )
    if is_from_default_pin:
        return Diagnosis(
            f"this build is too old for the flag {flag}, or is of a fork that lacks it",
            "Use a newer llama.cpp, or take the flag out of the profile's args.",
        )
    return None


def _explain_tensor_count(log: str, profile: ServerProfile) -> ModelFinding | None:
    """Return the finding for a loader that claimed fewer tensors than a model has, or None for another failure."""
    counts = re.search(r"wrong number of tensors; expected (\d+), got (\d+)", log)
    if not counts:
        return None
    count_in_file = int(counts[1])
    count_claimed = int(counts[2])
    candidates = [model.header for model in profile.models if len(model.header.tensors) == count_in_file]
    if not candidates:
        return None

    # The first line about loading a model names its file.
    last_load = log[: counts.start()].rpartition("loaded meta data with")[2]
    first_line = last_load.partition("\n")[0]
    named_candidates = [header for header in candidates if str(header.path) in first_line]
    header = named_candidates[-1] if named_candidates else candidates[-1]

    # Only a verbose log lists the tensors that the loader asked for.
    claimed_names = set(re.findall(r"(?:loading|unused) tensor (\S+)", last_load))
    unclaimed_names = []
    if claimed_names:
        unclaimed_names = [tensor.name for tensor in header.tensors if tensor.name not in claimed_names]
    return tree_support.explain_tensor_count_mismatch(header, count_claimed, unclaimed_names)
