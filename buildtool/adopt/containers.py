"""Where a server that `docker run` starts can be reached from, which its own --host doesn't say."""

import re
from collections.abc import Sequence

from buildtool.recipe.serverflags import ServerFlags

ENGINES = ("docker", "podman")
_PUBLISHED = re.compile(r"(?:(?P<host>.+):(?=[^:]*:[^:]*$))?(?:(?P<port>[^:]*):)?(?P<inner>[^:/]+)(?:/tcp)?")


def as_seen_from_outside(engine_words: Sequence[str], settings: ServerFlags) -> ServerFlags:
    """Return a container's settings for a server that runs on the machine itself.

    `engine_words` are the words before the image. Inside a container, --host 0.0.0.0 opens the server
    only as far as its port is published.
    """
    for variable in _values(engine_words, "-e", "--env"):
        name, has_value, value = variable.partition("=")
        if has_value or name not in settings.env:
            settings = settings.adding(env={name: value if has_value else f"${{{name}}}"})
    if "host" in _values(engine_words, "--network", "--net"):
        return settings
    inner_port = settings.value("--port")
    mappings = [
        match for word in _values(engine_words, "-p", "--publish") if (match := _PUBLISHED.fullmatch(word))
    ]
    # A mapping that is one unknown variable may name any address, so it counts as none.
    known = (mapping for mapping in mappings if mapping["port"] is not None or mapping["inner"].isdecimal())
    published = next((mapping for mapping in known if inner_port in (None, mapping["inner"])), None)
    if published is None:
        return settings.without("--host")
    address = ["--port", published["port"]] if published["port"] else []
    if settings.value("--host") not in (None, "127.0.0.1", "localhost"):
        address += ["--host", (published["host"] or "0.0.0.0").strip("[]")]
    return settings.overridden_by(ServerFlags.read(address))


def _values(words: Sequence[str], *options: str) -> list[str]:
    """Return the values of an option, which follow its name as the next word or after an equals sign."""
    values = []
    for previous, word in zip(["", *words], words, strict=False):
        name, has_value, value = word.partition("=")
        if previous in options:
            values.append(word)
        elif has_value and name in options:
            values.append(value)
    return values
