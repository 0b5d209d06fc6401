"""Finding the address at which a server that `docker run` starts is reached, which its --host doesn't give."""

import re
from collections.abc import Sequence

from buildtool.recipe.serverflags import ServerFlags

ENGINES = ("docker", "podman")
# The value of `docker run -p`: [[HOST:]PORT:]INNER[/tcp].
_PORT_MAPPING = re.compile(
    r"(?:(?P<host>.+):(?=[^:]*:[^:]*$))?(?:(?P<port>[^:]*):)?(?P<inner>[^:/]+)(?:/tcp)?"
)


def translate_to_host(engine_words: Sequence[str], settings: ServerFlags) -> ServerFlags:
    """Return a container's settings for a server that runs on the machine itself.

    `engine_words` are the words before the image. Inside a container, --host 0.0.0.0 opens the server
    only as far as its port is published.
    """
    for variable in _option_values(engine_words, "-e", "--env"):
        name, has_value, value = variable.partition("=")
        if has_value:
            settings = settings.with_added(env={name: value})
        elif name not in settings.env:
            settings = settings.with_added(env={name: f"${{{name}}}"})
    if "host" in _option_values(engine_words, "--network", "--net"):
        return settings
    published = _find_port_mapping(engine_words, settings.value("--port"))
    if published is None:
        return settings.without("--host")
    address_args = ["--port", published["port"]] if published["port"] else []
    if settings.value("--host") not in (None, "127.0.0.1", "localhost"):
        address_args += ["--host", (published["host"] or "0.0.0.0").strip("[]")]
    return settings.overridden_by(ServerFlags.parse(address_args))


def _find_port_mapping(engine_words: Sequence[str], inner_port: str | None) -> re.Match[str] | None:
    """Return the mapping that publishes the server's port. If that port is not known, the first mapping counts."""
    for value in _option_values(engine_words, "-p", "--publish"):
        mapping = _PORT_MAPPING.fullmatch(value)
        if not mapping:
            continue
        # A mapping that is one unknown variable may name any address, so it counts as none.
        if mapping["port"] is None and not mapping["inner"].isdecimal():
            continue
        if inner_port in (None, mapping["inner"]):
            return mapping
    return None


def _option_values(words: Sequence[str], *options: str) -> list[str]:
    """Return the values of an option, which follow its name as the next word or after an equals sign."""
    values = []
    for previous, word in zip(["", *words], words, strict=False):
        name, has_value, value = word.partition("=")
        if previous in options:
            values.append(word)
        elif has_value and name in options:
            values.append(value)
    return values
