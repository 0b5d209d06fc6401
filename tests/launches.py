"""What a service's start script would run, and stand-ins for the programs that CI lacks."""

import json
import os
import sys
from pathlib import Path

from support import run

START = "services/llama-server/current/start"
_REPORT = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"


def started_by(script, *arguments, **env):
    """Run a start script up to its last line. Gives the command and the variables that its server would get."""
    text = Path(script).read_text()
    assert text.endswith('exec "$@"\n')
    reporting = text.removesuffix('exec "$@"\n') + f'exec {sys.executable} -c "{_REPORT}" "$@"'
    return json.loads(run("sh", "-c", reporting, "sh", *arguments, env={"PATH": os.defpath, **env}))


def arguments_given_to(program, script):
    """Run a script with a stand-in for a program, and give the arguments of all its calls."""
    folder = Path("stand-ins").absolute()
    folder.mkdir(exist_ok=True)
    (folder / program).write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
    (folder / program).chmod(0o755)
    return run(script, env={"PATH": f"{folder}:{os.defpath}"}).split("\0")[:-1]
