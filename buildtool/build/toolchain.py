"""Choosing the compilers and the CUDA toolkit for a build."""

from dataclasses import dataclass

from buildtool import events, gpu
from buildtool.build import compilers, managed, toolkit
from buildtool.build.compilers import HostCompilers
from buildtool.build.toolkit import Toolkit
from buildtool.errors import BuildError
from buildtool.recipe.arch import Arch

_FIRST_TOOLKIT = {89: "11.8", 90: "11.8", 100: "12.8", 101: "12.8", 120: "12.8", 103: "12.9", 121: "12.9"}


@dataclass(frozen=True)
class Toolchain:
    host: HostCompilers
    cuda: Toolkit | None

    def describe(self) -> dict[str, str | None]:
        return {
            "cc": self.host.c.version,
            "cxx": self.host.cxx.version,
            "cuda": self.cuda.version if self.cuda else None,
        }


def prepare(arch: Arch, wanted: str | None) -> Toolchain:
    """The toolchain for `arch`, setting up a managed toolkit if that is the choice."""
    host = compilers.find()
    if not arch.sms:
        return Toolchain(host, None)
    choice = choose_toolkit(arch, wanted)
    kit = managed.install(choice) if isinstance(choice, str) else choice
    if _unfit(kit, arch):
        raise _no_toolkit(arch, wanted, [f"managed CUDA {kit.version} {_unfit(kit, arch)}"])
    events.note(f"Using {'the managed ' if kit.managed else ''}CUDA {kit.version} in {kit.root}.")
    return Toolchain(host, kit)


def choose_toolkit(arch: Arch, wanted: str | None) -> Toolkit | str:
    """The best complete toolkit, or the version of the managed one that has yet to be set up."""
    named, others = ([], []) if wanted == "managed" else toolkit.installed()
    asked = None if wanted == "managed" else wanted
    if len(others) > 1 and gpu.cards():  # one that the driver can run comes first
        others.sort(key=lambda kit: kit.release[0] > gpu.cards()[0].cuda)
    passed_over = []
    for kit in {kit.root: kit for kit in named + others}.values():
        reason = _unfit(kit, arch)
        if asked and not f"{kit.version}.".startswith(f"{asked}."):
            reason = f"is not the {asked} that was asked for"
        if not reason:
            return kit
        passed_over.append(f"CUDA {kit.version} in {kit.root} {reason}")
    version = (
        asked if asked and not managed.DEFAULT_VERSION.startswith(f"{asked}.") else managed.DEFAULT_VERSION
    )
    if not managed.offers(version) or min(arch.sms) < managed.OLDEST_SM:
        raise _no_toolkit(arch, asked, passed_over)
    if found := managed.existing(version):
        return found
    for line in passed_over:
        events.note(f"{line}.")
    return version


def _unfit(kit: Toolkit, arch: Arch) -> str | None:
    if lacking := kit.missing():
        return f"lacks {', '.join(lacking)}"
    if unsupported := [str(sm) for sm in arch.sms if sm not in kit.sms]:
        return f"can't compile for arch {', '.join(unsupported)}"
    return None


def _no_toolkit(arch: Arch, asked: str | None, passed_over: list[str]) -> BuildError:
    needs = [
        f"Arch {sm} needs CUDA 12.9 or older."
        if sm < managed.OLDEST_SM
        else f"Arch {sm} needs CUDA {first} or newer."
        for sm in arch.sms
        if (first := _FIRST_TOOLKIT.get(sm)) or sm < managed.OLDEST_SM
    ]
    what = f"CUDA {asked} toolkit" if asked else "CUDA toolkit"
    return BuildError(
        "\n  ".join([f"No usable {what} for arch {arch} was found.", *passed_over]),
        " ".join([*needs, "Install one and set CUDA_HOME; managed toolkits exist from CUDA 13.0 on."]),
    )
