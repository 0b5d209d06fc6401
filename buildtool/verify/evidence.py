"""Evidence: one profile's results, with everything that they depend on."""

import os
import platform
from pathlib import Path
from typing import Literal, Self

from pydantic import JsonValue

import buildtool
from buildtool import gpu, store
from buildtool.builder import compilers, toolkit
from buildtool.coverage.report import Reach
from buildtool.document import Document, Json
from buildtool.models.files import ModelFile
from buildtool.recipe.schema import ReachRule, Requirement, Verify
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import flags
from buildtool.server.profile import Profile
from buildtool.server.target import Target
from buildtool.source.proofs import Proof
from buildtool.verify import code_version, prompts
from buildtool.verify.results import CaseResult, PlanSummary, SmokeResult

EVIDENCE_VERSION = 2
_SYSTEM_CONFIG = Path("/etc/llama.cpp/config.ini")  # every llama-server reads it

ReferenceKind = Literal["unpatched", "recipe", "published", "binary"]


class Candidate(Document):
    key: str | None
    files: dict[str, str] | None


class Reference(Document):
    """Of a bare binary only the name is known; each result has the hashes of what it loaded."""

    kind: ReferenceKind
    name: str | None = None
    key: str | None = None
    commit: str | None = None
    tree: str | None = None
    files: dict[str, str] | None = None
    fixes: tuple[str, ...] = ()  # patches that both arms have, since the tree needs them to compile

    @classmethod
    def of(cls, target: Target, kind: ReferenceKind) -> Self:
        if kind == "binary":
            return cls(kind=kind, name=target.binary.name)
        return cls(kind=kind, key=target.key, commit=target.commit, tree=target.tree, files=target.files)


class ModelFacts(Document):
    name: str
    sha256: tuple[str, ...]  # of each shard
    place: str | None = None  # None in evidence from 0.1.0

    @classmethod
    def of(cls, model: ModelFile) -> Self:
        return cls(name=model.header.path.name, sha256=model.hashes(), place=model.place)


class ProfileFacts(Document):
    name: str
    target: ModelFacts
    draft: ModelFacts | None
    args: tuple[str, ...]
    files: tuple[tuple[str, str], ...]  # the name and sha256 of each file that the flags or variables name
    env: dict[str, str]
    expect: dict[str, JsonValue]

    @classmethod
    def of(cls, profile: Profile) -> Self:
        return cls(
            name=profile.name,
            target=ModelFacts.of(profile.target),
            draft=ModelFacts.of(profile.draft) if profile.draft else None,
            args=profile.checked_flags.args,
            files=tuple((path.name, store.sha256(path)) for path in profile.other_files),
            env=profile.checked_flags.env,
            expect=profile.expect.model_dump(mode="json"),
        )

    @property
    def flags(self) -> ServerFlags:
        """Its settings as a check records them now. 0.1.0 also recorded variables for access, and secrets."""
        return flags.overridden(ServerFlags.read(self.args, self.env), flags.PLUMBING)

    @property
    def models(self) -> list[ModelFacts]:
        return [model for model in (self.target, self.draft) if model]

    @property
    def contents(self) -> tuple[str, ...]:
        """The hash of every file that the server read. A fixture, which each machine generates, has its name."""
        found: list[str] = []
        for model in self.models:
            if model.place and model.place.startswith("fixture:"):
                found.append(model.place)
            else:
                found += model.sha256
        return (*found, *(sha256 for _, sha256 in self.files))


class VariantSettings(Document):
    env: dict[str, str]
    log: str | None = None


class Settings(Document):
    """A recipe's `verify` section without its reference. Unlike `Verify`, it takes keys of later releases."""

    require: Requirement = "bitwise"
    reach: ReachRule = "any"
    variants: tuple[VariantSettings, ...] = ()
    tokens: int = Verify.model_fields["tokens"].default
    long_prompt: int | None = None
    quick: bool = True  # 0.1.0 had no scenarios, and no such key
    depth: int | None = None
    prompt_digests: tuple[str, ...] = ()  # of the user's prompts, whose text stays private

    @classmethod
    def of(cls, settings: Verify, *, with_defaults: bool = True) -> Self:
        given = settings.model_dump(
            mode="json", exclude={"reference", "prompts", "budget"}, exclude_defaults=not with_defaults
        )
        digests = [store.digest(prompts.read(path)) for path in settings.prompts]
        return cls.model_validate(
            given | {"quick": settings.quick, "reach": settings.reach_rule, "prompt_digests": digests}
        )

    def section(self) -> Json:
        """Return the keys of a recipe's `verify` section. They hold no prompts and no deadline."""
        return {
            key: value for key, value in self.to_json().items() if key not in ("prompt_digests", "budget")
        }

    def has_scenarios_of(self, asked: "Settings") -> bool:
        """Whether these settings ask for every scenario that others do, as deep."""
        if not set(asked.prompt_digests) <= set(self.prompt_digests):
            return False
        if asked.quick:
            return True
        is_as_deep = self.depth == asked.depth or 0 < (asked.depth or 0) < (self.depth or 0)
        return not self.quick and is_as_deep


class Machine(Document):
    cpu: str
    cards: tuple[gpu.Card, ...]
    visible: tuple[str | None, ...]  # CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER
    cuda: dict[str, str]  # the sha256 of the runtime and of cuBLAS
    cores: int | None = None  # llama.cpp takes its thread count from them, and the bits follow that
    system: str | None = None  # a digest of glibc's version, LD_LIBRARY_PATH and the system's config.ini

    @classmethod
    def of(cls, target: Target) -> Self:
        folder = target.binary.parent
        runtime = sorted(
            path for name in toolkit.RUNTIME_LIBRARIES for path in folder.glob(f"lib{name}.so.*")
        )
        config = _SYSTEM_CONFIG.is_file() and store.sha256(_SYSTEM_CONFIG)
        return cls(
            cpu=compilers.cpu_description()["name"],
            cards=gpu.cards() if target.cuda else (),
            visible=(os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER")),
            cuda={path.name: store.sha256(path) for path in runtime},
            cores=len(os.sched_getaffinity(0)),
            system=store.digest([platform.libc_ver(), os.environ.get("LD_LIBRARY_PATH"), config])[:16],
        )


class Conditions(Document):
    """Everything that decides a profile's results."""

    format: int
    buildtool: str
    checker: str | None = None  # a digest of the part of buildtool's code that decides results
    candidate: Candidate
    reference: Reference
    profile: ProfileFacts
    settings: Settings
    machine: Machine
    proofs: tuple[Proof, ...]
    patches: tuple[str, ...] = ()  # by name, since a result names its culprit

    def digest(self) -> str:
        found = self.to_json()
        return store.digest({key: found.get(key) for key in Conditions.model_fields})[:24]


class Evidence(Conditions):
    smoke: SmokeResult
    results: tuple[CaseResult, ...]  # one for each variant; fewer if the smoke result is a failure
    no_effect: tuple[str, ...] = ()  # patches that touch nothing that the build read
    reach: tuple[Reach, ...] | None = None  # of each patch; None after a failure, and in evidence from 0.1.0
    # Since format 2:
    plan: PlanSummary | None = None  # that these results are part of; None beside a known difference
    completed: tuple[str, ...] = ()  # the ids of this profile's cases that ran to their end


def conditions(candidate: Target, reference: Reference, profile: Profile, settings: Verify) -> Conditions:
    return Conditions(
        format=EVIDENCE_VERSION,
        buildtool=buildtool.__version__,
        checker=code_version.of_comparing(),
        candidate=Candidate(key=candidate.key, files=candidate.files),
        reference=reference,
        profile=ProfileFacts.of(profile),
        settings=Settings.of(settings),
        machine=Machine.of(candidate),
        proofs=candidate.proofs,
        patches=candidate.patches,
    )
