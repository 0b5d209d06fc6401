"""From the log of a failed build or server to its cause and fix."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    fix: str | None


# Pattern, cause, fix. The first match wins; \1 and so on stand for the pattern's groups.
_KNOWN = (
    (r"No space left on device", "the disk is full", "Free some space, or move BUILDTOOL_HOME."),
    (
        r"Killed signal terminated program|died due to signal 9|virtual memory exhausted",
        "a compiler ran out of memory",
        "Pass a smaller --jobs.",
    ),
    (
        r"unsupported GNU version! (.*?)!",
        r"this CUDA toolkit rejects the host compiler: \1",
        "Install an older g++ and name it in CXX, or choose a newer build.cuda_toolkit.",
    ),
    (
        r"this build leaves out the CUDA kernel (?:void )?(\w+)\(.*?\)( \[.*\])?;",
        r"this build leaves out the CUDA kernel \1\2",
        "Add the model to the recipe's profiles and build again, or build with --kernels all.",
    ),
    (
        r"no kernel image is available",
        "the binary holds no code for this card",
        "Build with this card's --arch, or with --arch native.",
    ),
    (
        r"CUDA driver version is insufficient",
        "the NVIDIA driver is missing or older than the binary's CUDA version",
        "Update the driver, or build with an older build.cuda_toolkit.",
    ),
    (
        r"cudaMalloc failed: out of memory|CUDA error: out of memory",
        "the GPU ran out of memory",
        "Lower the context size or the GPU layers in the profile, or free the card.",
    ),
    (
        r"error while loading shared libraries: ([^:]+):",
        r"the library \1 can't be found",
        r"Put \1 beside the binary, or its folder on LD_LIBRARY_PATH.",
    ),
    (
        r"unknown model architecture: '([^']*)'",
        r"this llama.cpp doesn't know the architecture '\1'",
        "Pin a newer commit, or the fork that the model was made for.",
    ),
    (
        r"error: invalid argument: (\S+)",
        r"this llama-server doesn't know the flag \1",
        "Correct the profile's args; `llama-server --help` lists this binary's flags.",
    ),
    (
        r'error while handling argument "([^"]+)": (.*)',
        r"this llama-server rejects the flag \1: \2",
        "Correct the profile's args; `llama-server --help` lists this binary's flags.",
    ),
)

_ERROR_LINE = re.compile(
    r"CMake Error|\berror\b ?[:#]|^ERROR|fatal\b|undefined (reference|symbol)|GGML_ASSERT|error loading"
    r"|^[\d.]+ E |terminate called"
)


def diagnose(log: str) -> Diagnosis:
    """A known failure's cause and fix; otherwise the first error in the log."""
    for pattern, cause, fix in _KNOWN:
        if match := re.search(pattern, log):
            return Diagnosis(match.expand(cause), match.expand(fix))
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    for index, line in enumerate(lines):
        if _ERROR_LINE.search(line) and not re.match(r"[\d.]+ [DIW] ", line):
            length = 4 if line.startswith("CMake Error") else 1  # CMake's text follows its heading
            return Diagnosis(" ".join(lines[index : index + length])[:600], None)
    return Diagnosis(lines[-1][:600] if lines else "it printed nothing", None)
