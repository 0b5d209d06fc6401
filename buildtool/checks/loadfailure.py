"""Saying why a server did not load its models."""

import re

from buildtool import diagnosis
from buildtool.checks.subject import Setup
from buildtool.diagnosis import Diagnosis

_DFLASH2 = re.compile(r"selector_(predecessor|successor|hidden)\b|blk\.\d+\.(attn|ffn)_conv_(base|proj)\b")


def explain(log: str, setup: Setup) -> tuple[Diagnosis, dict[str, object]]:
    """The cause and fix, and for a tensor-count mismatch its details."""
    mismatch = re.search(r"wrong number of tensors; expected (\d+), got (\d+)", log)
    if not mismatch:
        return diagnosis.diagnose(log), {}
    in_file, claimed = int(mismatch[1]), int(mismatch[2])
    last_load = log[: mismatch.start()].rpartition("loaded meta data with")[2]
    fitting = [model.header for model in setup.models if len(model.header.tensors) == in_file]
    header = next((h for h in fitting if str(h.path) in last_load.partition("\n")[0]), None)
    header = header or (fitting[-1] if fitting else None)
    asked = set(re.findall(r"loading tensor (\S+)|unused tensor (\S+)", last_load))
    names = {name for pair in asked for name in pair}
    unclaimed = [t.name for t in header.tensors if t.name not in names] if header and names else []
    cause = (
        f"wrong number of tensors: {header.path.name if header else 'the file'} holds {in_file}, "
        f"and this build's loader claimed {claimed}."
    )
    if unclaimed:
        cause += f" The {len(unclaimed)} unclaimed: {', '.join(unclaimed)}"
    if header and header.draft_kind == "dflash2" and all(map(_DFLASH2.match, unclaimed)):
        fix = (
            "These are DFlash2's tensors, and this tree has only DFlash 1. Upstream PR 27342 adds them "
            "(in master as b10f9ca58): pin that or a later commit."
        )
    else:
        fix = (
            "The file has tensors that this tree doesn't know, so it was made for a fork or a newer "
            "llama.cpp. Pin the source that its publisher names."
        )
    details = {"tensors_in_file": in_file, "tensors_claimed": claimed, "unclaimed": unclaimed}
    return Diagnosis(cause, fix), {"tensor_mismatch": details}
