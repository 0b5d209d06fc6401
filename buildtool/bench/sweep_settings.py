"""Applying the values of sweeps and variants to a profile."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from buildtool.bench import sweep_parsing
from buildtool.bench.sweep_parsing import MODEL_SWEEP_NAMES, Sweep, SweepValue
from buildtool.errors import SmokeError, UsageError
from buildtool.models import draft_compatibility
from buildtool.models.model_store import ModelFile
from buildtool.privacy import redaction
from buildtool.recipe import serveroptions
from buildtool.recipe.serverflags import ServerFlags
from buildtool.recipe.serveroptions import OptionKind
from buildtool.server import flags
from buildtool.server.profile import ServerProfile

# Every arm's server gets these, whatever its profile says.
BENCH_OVERRIDES = (*flags.ACCESS_OVERRIDES, flags.FlagOverride("metrics", ("--metrics",), ("--metrics",)))
_DRAFTING_OPTION = re.compile(
    r"--spec-|--draft|-mtp$|--multi-token-prediction$|.*-draft$|LLAMA_ARG_(SPEC|DRAFT)_|LLAMA_ARG_.*_DRAFT$"
)
_SWITCH_VALUES = {"on": True, "1": True, "true": True, "off": False, "0": False, "false": False}

BinaryFlags = Mapping[str, flags.KnownFlag]
"""The flags that a binary lists in its --help, by each of their names."""


def apply_values(
    profile: ServerProfile, point: Sequence[SweepValue], binary_flags: BinaryFlags
) -> tuple[ServerProfile, str | None]:
    """Return the profile with these values set, and the reason if a model among them can't be obtained."""
    why_broken = None
    for sweep, value in sorted(point, key=_order_of_applying):
        model = sweep.models.get(value)
        if isinstance(model, SmokeError):
            why_broken = model.message
        else:
            profile = _apply_value(profile, sweep, value, binary_flags)
    return profile, why_broken


def describe_point(point: Sequence[SweepValue]) -> str:
    """Return the values as NAME=VALUE words, for the name of an arm."""
    return " ".join(describe_setting(sweep.name, value) for sweep, value in point)


def describe_setting(name: str, value: str) -> str:
    """Return NAME=VALUE with no secret and no folder in it, since reports are passed around."""
    is_secret_option = any(
        option.kind == OptionKind.SECRET for option in sweep_parsing.possible_options(name)
    )
    if is_secret_option or redaction.is_secret_name(name.replace("-", "_")):
        public_value = "***"
    else:
        public_value = redaction.make_publishable(value)
    return f"{name.lstrip('-')}={public_value}"


def sets_option(sweep: Sweep, flag: str, binary_flags: BinaryFlags) -> bool:
    """Return whether a sweep changes the option of this flag, under any of the option's names."""
    return sweep.name not in MODEL_SWEEP_NAMES and flag in _all_spellings(sweep.name, binary_flags)


def is_drafting_option(name: str, binary_flags: BinaryFlags) -> bool:
    """Return whether a sweep, a flag or a variable of this name is about speculative decoding."""
    return name == "draft" or any(map(_DRAFTING_OPTION.match, _all_spellings(name, binary_flags)))


def refuse_overruled_settings(
    sweeps: Sequence[Sweep], variants: Sequence[Mapping[str, str]], binary_flags: BinaryFlags
) -> None:
    """Refuse a sweep or a variant whose value would not reach the server, so that equal arms would be compared."""
    setters_by_spelling: dict[str, str] = {}
    for override in BENCH_OVERRIDES:
        for flag in override.remove:
            setters_by_spelling |= dict.fromkeys(_all_spellings(flag, binary_flags), "bench itself")

    for sweep in sweeps:
        # Older trees have a flag --draft, which a sweep over draft models does not set.
        spellings = (
            {sweep.name} if sweep.name in MODEL_SWEEP_NAMES else _all_spellings(sweep.name, binary_flags)
        )
        for spelling in spellings:
            if spelling in setters_by_spelling:
                raise UsageError(
                    f"--sweep {sweep.name} would be overruled by {setters_by_spelling[spelling]}.",
                    "Leave one of them out.",
                    id="setting-overruled",
                )
        setters_by_spelling |= dict.fromkeys(spellings, f"--sweep {sweep.name}")

    for variant in variants:
        for variable in variant:
            if variable in setters_by_spelling:
                raise UsageError(
                    f"--variant {variable} sets the same option as {setters_by_spelling[variable]}.",
                    "Leave one of them out.",
                    id="setting-overruled",
                )


def without_draft(profile: ServerProfile, binary_flags: BinaryFlags) -> ServerProfile:
    """Return the profile without its draft model, and without any flag or variable for speculation."""
    drafting_options = [
        setting.name for setting in profile.flags.settings if is_drafting_option(setting.name, binary_flags)
    ]
    return replace(profile, draft=None).with_flags(profile.flags.without(*drafting_options))


def with_variables(
    profile: ServerProfile, env: Mapping[str, str], binary_flags: BinaryFlags
) -> ServerProfile:
    """Return the profile with these variables, and without the flags that would overrule them."""
    overruling: list[str] = []
    for variable in env:
        overruling += _all_spellings(variable, binary_flags)
    return profile.with_flags(profile.flags.without(*overruling).with_added(env=env))


def _order_of_applying(sweep_value: SweepValue) -> int:
    """Sort a draft first, so that a swept --spec-type holds, and draft=none last, since it removes such flags."""
    sweep, value = sweep_value
    if sweep.name != "draft":
        return 1
    return 2 if value == "none" else 0


def _apply_value(
    profile: ServerProfile, sweep: Sweep, value: str, binary_flags: BinaryFlags
) -> ServerProfile:
    model = sweep.models.get(value)
    if isinstance(model, ModelFile):
        if sweep.name == "target":
            return replace(profile, target=model)
        return _with_draft(profile, model, binary_flags)
    if sweep.name == "draft":
        if value == "mtp":
            return _with_draft(profile, None, binary_flags)
        return without_draft(profile, binary_flags)
    if _is_variable(sweep.name):
        env = ServerFlags.parse(env={sweep.name: value}).with_absolute_paths(Path.cwd()).env
        return with_variables(profile, env, binary_flags)
    return _with_flag(profile, sweep.name, value, binary_flags)


def _with_draft(profile: ServerProfile, draft: ModelFile | None, binary_flags: BinaryFlags) -> ServerProfile:
    """Return the profile with this draft and its --spec-type. None stands for the target's own MTP head."""
    spec_type = draft_compatibility.usual_spec_type(draft.header) if draft else "draft-mtp"
    old_spec_types = profile.flags.speculation_types
    is_like_old_draft = (
        draft and profile.draft and draft_compatibility.usual_spec_type(profile.draft.header) == spec_type
    )
    profile = replace(profile, draft=draft)
    if is_like_old_draft or spec_type in old_spec_types or "--spec-type" not in binary_flags:
        return profile
    draftless_types = [old_type for old_type in old_spec_types if not old_type.startswith("draft-")]
    spec_types = ",".join([spec_type, *draftless_types])
    return profile.with_flags(profile.flags.without("--spec-type").with_added(["--spec-type", spec_types]))


def _with_flag(
    profile: ServerProfile, sweep_name: str, value: str, binary_flags: BinaryFlags
) -> ServerProfile:
    """Return the profile with the flag that a sweep names set to one value, in place of the profile's own."""
    flag_name = _find_flag_name(sweep_name, binary_flags)
    if flag_name is None:
        raise UsageError(
            f"The server has no flag '{sweep_name}' to sweep.",
            "Name a flag from its --help, a variable in capitals, `target` or `draft`.",
            id="sweep-flag-unknown",
        )
    flag = binary_flags[flag_name]
    words = [flag_name, value] if flag.takes_value else _spell_switch(flag, flag_name, value)
    args = ServerFlags.parse(words).with_absolute_paths(Path.cwd()).args
    return profile.with_flags(
        profile.flags.without(*_all_spellings(flag_name, binary_flags)).with_added(args)
    )


def _spell_switch(flag: flags.KnownFlag, flag_name: str, value: str) -> list[str]:
    """Return the words that turn a flag without a value on or off. Off is its opposite, if it has one."""
    if value.lower() not in _SWITCH_VALUES:
        raise UsageError(
            f"{flag_name} takes no value, so it can't be '{value}'.",
            "Sweep it over on,off.",
            id="sweep-switch-invalid",
        )
    if _SWITCH_VALUES[value.lower()]:
        return [flag_name]
    opposites = [other for other in flag.names if ("-no-" in other) != ("-no-" in flag_name)]
    return opposites[-1:]


def _is_variable(name: str) -> bool:
    return name.isupper() and name.isidentifier()


def _find_flag_name(name: str, binary_flags: BinaryFlags) -> str | None:
    """Return the binary's flag for a name that may lack its leading dashes, or None if there is none."""
    dashed = name.replace("_", "-")
    for spelling in (dashed, f"--{dashed}", f"-{dashed}"):
        if spelling in binary_flags:
            return spelling
    return None


def _all_spellings(name: str, binary_flags: BinaryFlags) -> set[str]:
    """Return every flag and variable that sets the same option, by the binary's help and by buildtool's table."""
    if not _is_variable(name):
        name = _find_flag_name(name, binary_flags) or name
    spellings_in_help = {name}
    for flag in binary_flags.values():
        if name in (*flag.names, flag.variable):
            spellings_in_help |= {*flag.names, flag.variable or name}
    spellings: set[str] = set()
    for spelling in spellings_in_help:
        spellings.update(serveroptions.find_option(spelling).names)
    return spellings
