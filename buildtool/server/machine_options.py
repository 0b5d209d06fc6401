"""Tells the settings that belong to a machine from those that belong to a release.

A machine's settings say who reaches the server, on which card it runs and what it logs. None of them changes what
the server computes, so a profile is still the verified one when they differ.
"""

from buildtool.privacy import redaction
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import flags

# Publishing leaves these out of a profile, since no other machine could use them.
UNPUBLISHED_OPTIONS = (
    *(name for override in flags.ACCESS_OVERRIDES for name in override.remove),
    "--log-file",
)
MACHINE_OPTIONS = (
    *(name for override in flags.ACCESS_AND_LOGGING_OVERRIDES for name in override.remove),
    *("--alias", "--metrics", "--path", "--ui", "--timeout", "--threads-http"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"),
)


def select_machine_settings(settings: ServerFlags) -> ServerFlags:
    """Return the settings that stay with a machine when its release changes.

    A secret stays even if its option is unknown, since a fork's server might be open without it.
    """
    machine_settings = settings.settings_of(*MACHINE_OPTIONS)
    return ServerFlags(
        tuple(setting for setting in settings.settings if setting in machine_settings or setting.is_secret)
    )


def compute_the_same(first: ServerFlags, second: ServerFlags) -> bool:
    """Return whether two sets of settings differ only in those of a machine, and in their order."""
    return _list_computing_settings(first) == _list_computing_settings(second)


def compute_the_same_as_published(local: ServerFlags, published: ServerFlags) -> bool:
    """Return what `compute_the_same` does, for settings that have lost their folders and secrets in publishing."""
    public = redaction.make_publishable({"args": local.args, "env": local.env})
    return compute_the_same(ServerFlags.parse(public["args"], public["env"]), published)


def _list_computing_settings(settings: ServerFlags) -> list[tuple[str, tuple[str, ...]]]:
    """Return the name and the values of each setting that is no machine's. Only an option's own order is kept."""
    remaining = sorted(settings.without(*MACHINE_OPTIONS).settings, key=lambda setting: setting.option.name)
    return [(setting.name, setting.values) for setting in remaining]
