"""The flags that older trees and forks have and the default pin lacks, and what does the same there."""

from buildtool.recipe.serverflags import ServerFlags, ServerSetting

# Each of these chose how a model is read, and --load-mode has replaced them all.
_LOAD_MODES = {
    "--mmap": "mmap",
    "--no-mmap": "none",
    "--mlock": "mmap+mlock",
    "--direct-io": "dio",
    "-dio": "dio",
    "--no-direct-io": "auto",
    "-ndio": "auto",
}
_RENAMED_FLAGS = {
    "--draft": "--spec-draft-n-max",
    "--draft-n": "--spec-draft-n-max",
    "--draft-max": "--spec-draft-n-max",
    "--draft-min": "--spec-draft-n-min",
    "--draft-n-min": "--spec-draft-n-min",
}
# The retired flag that each of these variables stood for.
FLAGS_OF_VARIABLES = {
    "LLAMA_ARG_MLOCK": "--mlock",
    "LLAMA_ARG_MMAP": "--mmap",
    "LLAMA_ARG_NO_MMAP": "--no-mmap",
    "LLAMA_ARG_DRAFT_MAX": "--draft-max",
    "LLAMA_ARG_DRAFT_MIN": "--draft-min",
}
_RECURRENT_CACHE_ADVICE = "Remove it: this tree has no setting for the type of the recurrent state."
_DEFRAGMENTATION_ADVICE = "Remove it: the cache no longer needs to be defragmented."
_ADVICE_WITHOUT_REPLACEMENT = {
    "-ctr": _RECURRENT_CACHE_ADVICE,
    "-cts": _RECURRENT_CACHE_ADVICE,
    "--defrag-thold": _DEFRAGMENTATION_ADVICE,
    "-dt": _DEFRAGMENTATION_ADVICE,
    "--spec-ngram-size-n": "Use the flag of your kind of n-gram, such as --spec-ngram-mod-n-match.",
    "--spec-ngram-size-m": "Use the flag of your kind of n-gram, such as --spec-ngram-simple-size-m.",
    "--spec-ngram-min-hits": "Use the flag of your kind of n-gram, such as --spec-ngram-simple-min-hits.",
}


def find_replacement(flag: str) -> list[str] | None:
    """Return the words that do at the default pin what a retired flag did, or None if there are none."""
    if flag in _LOAD_MODES:
        return ["--load-mode", _LOAD_MODES[flag]]
    return [_RENAMED_FLAGS[flag]] if flag in _RENAMED_FLAGS else None


def advice_for(flag: str) -> str | None:
    """Return what to write at the default pin in place of a retired flag, or None for any other flag."""
    if replacement := find_replacement(flag):
        return f"Write {' '.join(replacement)} in its place."
    return _ADVICE_WITHOUT_REPLACEMENT.get(flag)


def respell_for_default_pin(flags: ServerFlags) -> tuple[ServerFlags, list[str]]:
    """Return the settings without their retired flags, and a sentence for the user about each change."""
    settings = []
    changes = []
    names_as_written = [setting.name for setting in flags.settings]
    flags = ServerFlags(tuple(map(_as_flag, flags.settings)))
    for name, setting in zip(names_as_written, flags.settings, strict=True):
        new_setting: ServerSetting | None = setting
        if setting.name in _RENAMED_FLAGS:
            new_setting = ServerSetting(_RENAMED_FLAGS[setting.name], setting.values)
        elif setting.option.name == "--flash-attn" and not setting.values:
            new_setting = ServerSetting(setting.name, ("on",))
        elif setting.name in _LOAD_MODES:
            new_setting = ServerSetting("--load-mode", (_choose_load_mode(flags),))
        elif setting.name in _ADVICE_WITHOUT_REPLACEMENT:
            new_setting = None
            changes.append(f"{setting.name} can be left out, since the default pin has no such flag")

        if new_setting and new_setting != setting:
            new_words = " ".join([new_setting.name, *new_setting.values])
            changes.append(f"{name} means {new_words}, as the default pin spells it")
        # Several old flags may add up to one load mode.
        if new_setting and (new_setting == setting or new_setting not in settings):
            settings.append(new_setting)
    return ServerFlags(tuple(settings)), changes


def _as_flag(setting: ServerSetting) -> ServerSetting:
    """Return the flag that a retired variable stands for. Any other setting is returned as it is."""
    flag = FLAGS_OF_VARIABLES.get(setting.name)
    if flag in _RENAMED_FLAGS:
        return ServerSetting(flag, setting.values)
    if flag and setting.values[0] in ("on", "enabled", "true", "1"):
        return ServerSetting(flag)
    return ServerSetting("--no-mmap") if flag == "--mmap" else setting


def _choose_load_mode(flags: ServerFlags) -> str:
    """Return the one load mode that all the retired flags for loading amount to."""
    modes = [_LOAD_MODES[setting.name] for setting in flags.settings if setting.name in _LOAD_MODES]
    if "mmap+mlock" in modes:
        return "mlock" if "none" in modes else "mmap+mlock"
    return next((mode for mode in ("dio", "none", "mmap") if mode in modes), "auto")
