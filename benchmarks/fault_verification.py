"""Verifies planted patches from a recipe that names no model, and says how that ended."""

import json
import subprocess
import sys
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path

from buildtool.state import store
from buildtool.verify.reporting.summary import VerifySummary


class Ending(StrEnum):
    DIFFERS = "differs"
    CRASHES = "fails the smoke test"
    SAME_CODE = "changes no machine code"
    NOT_REACHED = "named as not reached"
    INCONCLUSIVE = "otherwise inconclusive"
    SURVIVES = "ran, and is identical"
    NO_BUILD = "doesn't compile"  # another fault is drawn in its place


def ending(answer: dict[str, object], code: int) -> Ending:
    if code in (5, 6, 7):
        return {5: Ending.NO_BUILD, 6: Ending.CRASHES, 7: Ending.DIFFERS}[code]
    if code not in (0, 8):
        sys.exit(f"verify failed: {answer['error']}")
    reach = VerifySummary.model_validate(answer).reach
    if code == 8:
        return Ending.NOT_REACHED if reach and not reach[0].any_ran else Ending.INCONCLUSIVE
    return Ending.SURVIVES if reach[0].changes_code else Ending.SAME_CODE


def write_recipe(folder: Path, patches: Mapping[str, bytes]) -> Path:
    """Write the recipe of the default pin with these patches into a folder, and return its file."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, patch in patches.items():
        (folder / name).write_bytes(patch)
    recipe = folder / "recipe.yaml"
    recipe.write_text(json.dumps({"extends": "upstream", "patches": list(patches)}))
    return recipe


def verify_patches(folder: Path, patches: Mapping[str, bytes], arch: str) -> Ending:
    """Return how `verify` ends on a series. The folder keeps the result, and `verify` is run only without one."""
    result = folder / "result.json"
    if not result.exists():
        write_recipe(folder, patches)
        command = [sys.executable, "-m", "buildtool", "--json", "verify", str(folder), "--no-blame"]
        command += ["--arch", arch, "--kernels", "models", "--timeout", "120"]
        with (folder / "log").open("wb") as log:
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=log)
        answer = json.loads(done.stdout)
        store.write_json(result, {"ending": ending(answer, done.returncode), "answer": answer})
    return Ending(json.loads(result.read_text())["ending"])
