"""The recipe format. YAML scalars arrive as text, and each field converts the text to its own type.

The names and docstrings of the sections, and the descriptions of the fields, are part of the JSON Schema that
`buildtool schema` prints. docs/recipe-keys.md is made from the descriptions, by `./run docs`.
"""

import posixpath
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from buildtool.privacy.redaction import redact
from buildtool.recipe import args_splitting
from buildtool.recipe import cuda_arch as arches
from buildtool.recipe.serverflags import ServerFlags

SCHEMA_VERSION = 1
PIN_SELECTORS = ("commit", "tag", "branch", "pr")


def _must_match(pattern: str, what: str) -> AfterValidator:
    """Return a validator that requires a pattern. `what` describes it in the error."""

    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"'{value}' is not {what}")
        return value

    return AfterValidator(check)


def _wrap_string_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _strip_hash_sign(value: Any) -> Any:
    return value.removeprefix("#") if isinstance(value, str) else value


def _normalize_subdir(value: str) -> str:
    folder = posixpath.normpath(value.replace("\\", "/"))
    if folder.split("/")[0] in ("", ".", "..") or not folder.isprintable():
        raise ValueError(f"'{value}' is not a folder inside the archive, such as vendor/llama.cpp")
    return folder


PYPI_PREFIX = "pypi:"  # begins an archive that is a Python source distribution
_PYPI_RELEASE = r"\w[\w.-]*==[\w.]+"

Lowered = BeforeValidator(_lower_case)
Listed = BeforeValidator(_wrap_string_in_list)
Commit = Annotated[str, Lowered, _must_match(r"[0-9a-f]{7,40}", "a commit hash of 7 to 40 hex digits")]
Sha256 = Annotated[str, Lowered, _must_match(r"[0-9a-f]{64}", "a sha256 of 64 hex digits")]
RefName = Annotated[str, _must_match(r"(?!-)(?!.*\.\.)[^\x00-\x20~^:?*\[\\]+", "a valid git ref name")]
Remote = Annotated[str, _must_match(r"(?!-)(?!\w+::)[^\x00-\x1f]+", "a git URL or a path")]
Name = Annotated[str, _must_match(r"\w[\w.+-]*", "a name of letters, digits and . _ + -")]
Variable = Annotated[str, _must_match(r"[A-Za-z_]\w*", "a variable's name")]
Environment = dict[Variable, str]


class RecipeSection(BaseModel):
    """The base class of the parts of a recipe. They are frozen, and refuse unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Mirror(RecipeSection):
    """Another git remote, or a Python source distribution that carries the git objects."""

    repo: Remote | None = Field(
        default=None, description="A git URL or a path. It may stand alone as the whole entry."
    )
    pypi: Annotated[str, _must_match(_PYPI_RELEASE, "of the form NAME==VERSION")] | None = Field(
        default=None,
        description=(
            "A Python source distribution, as `NAME==VERSION`. Only the git objects under its "
            "`.git/modules` are taken."
        ),
    )
    sha256: Sha256 | None = Field(default=None, description="The hash of that source distribution.")

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, value: Any) -> Any:
        return {"repo": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        if bool(self.repo) == bool(self.pypi) or bool(self.pypi) != bool(self.sha256):
            raise ValueError("a mirror is a git URL or path, or has both pypi and sha256")
        return self


class Pin(RecipeSection):
    """A commit of a repository."""

    repo: Remote = Field(
        default="https://github.com/ggml-org/llama.cpp",
        description=(
            "A git URL or a local path. Uncommitted changes are not built. A merge defaults to the "
            "source's repo."
        ),
    )
    commit: Commit | None = Field(
        default=None,
        description=(
            "A commit's hash. Give all 40 digits for a remote, since a shorter hash takes its whole "
            "history to resolve. Beside `tag`, `branch` or `pr`, it pins one commit of that name."
        ),
    )
    tag: RefName | None = Field(default=None, description="A tag to build.")
    branch: RefName | None = Field(default=None, description="A branch to build.")
    pr: Annotated[int, BeforeValidator(_strip_hash_sign), Field(gt=0)] | None = Field(
        default=None, description="The number of a pull request on GitHub, or of a merge request on GitLab."
    )

    @model_validator(mode="after")
    def _check_one_selector(self) -> Self:
        selectors = [name for name in PIN_SELECTORS if getattr(self, name)]
        if not selectors and not getattr(self, "archive", None):
            raise ValueError("say what to build with commit, tag, branch or pr")
        if len(set(selectors) - {"commit"}) > 1:
            raise ValueError(f"{' and '.join(selectors)} can't be combined; only commit may join another")
        return self

    @property
    def ref(self) -> str | None:
        """The remote ref that the pin names, if any."""
        if self.pr:
            return f"refs/pull/{self.pr}/head"
        if self.tag:
            return f"refs/tags/{self.tag}"
        return f"refs/heads/{self.branch}" if self.branch else None

    @property
    def name(self) -> str:
        """The pin as a message calls it."""
        if self.pr:
            return f"PR {self.pr}"
        return self.tag or self.branch or str(self.commit)[:9]


class Source(Pin):
    """Where the source of llama.cpp comes from: a commit with any merges, or an archive."""

    archive: str | None = Field(
        default=None,
        description=(
            "A tarball in place of a repository: a URL, a path, or `pypi:NAME==VERSION` for a Python "
            "source distribution."
        ),
    )
    sha256: Sha256 | None = Field(default=None, description="The hash of the archive.")
    subdir: Annotated[str, AfterValidator(_normalize_subdir)] | None = Field(
        default=None,
        description=(
            "The folder of the archive that holds the tree, such as `vendor/llama.cpp`. A folder that "
            "wraps the whole archive may be left out."
        ),
    )
    merge: tuple[Pin, ...] = Field(
        default=(),
        description=(
            "Pull requests, branches or commits to merge in order, as in `[{pr: 27342}, {repo: URL, "
            "branch: fix}]`."
        ),
    )
    mirrors: Annotated[tuple[Mirror, ...], Listed] = Field(
        default=(),
        description=(
            "Places to try in order when `repo` can't supply the commit. They need no trust, since the "
            "commit's hash proves the content."
        ),
    )

    @model_validator(mode="after")
    def _check_archive_keys(self) -> Self:
        if bool(self.archive) != bool(self.sha256):
            raise ValueError("archive and sha256 go together")
        archive = self.archive or ""
        if archive.startswith(PYPI_PREFIX) and not re.fullmatch(PYPI_PREFIX + _PYPI_RELEASE, archive):
            raise ValueError(f"'{self.archive}' is not of the form {PYPI_PREFIX}NAME==VERSION")
        if self.subdir and not self.archive:
            raise ValueError("subdir names a folder of an archive, so it goes with archive")
        if self.archive and (self.commit or self.ref or self.merge):
            raise ValueError("an archive has no history, so it takes no commit, tag, branch, pr or merge")
        return self

    @property
    def merges(self) -> list[Pin]:
        """The entries of `merge`, from the source's own repo unless they name another."""
        return [
            pin if "repo" in pin.model_fields_set else pin.model_copy(update={"repo": self.repo})
            for pin in self.merge
        ]


class Build(RecipeSection):
    """How the source is configured and compiled."""

    arch: Annotated[tuple[str, ...], Listed] = Field(
        default=(),
        description=(
            "One build is made for each entry: `86`, `86+120` for one build with both, `native` or `cpu`. "
            "The default is the cards present, or else `cpu`."
        ),
    )
    cpu: Annotated[Literal["portable", "native", "all-variants"], Lowered] = Field(
        default="portable",
        description="A portable build needs AVX2 on x86-64. `all-variants` chooses its code at run time.",
    )
    cuda_graphs: bool = Field(default=True, description="Whether the build uses CUDA graphs.")
    cuda_toolkit: Annotated[str, _must_match(r"\d+(\.\d+)?|managed", "a version, or 'managed'")] | None = (
        Field(
            default=None,
            description=(
                "A version such as `12.8`, or `managed` for a toolkit that buildtool sets up. The default is "
                "the best one found."
            ),
        )
    )
    kernels: Annotated[Literal["all", "models"], Lowered] = Field(
        default="all", description="`models` compiles only the CUDA kernels that the profiles call."
    )
    programs: Annotated[tuple[Name, ...], Listed, Field(min_length=1)] = Field(
        default=("llama-server",), description="The CMake targets to build. The checks need `llama-server`."
    )
    cmake: dict[Variable, str] = Field(
        default={},
        description=(
            "Further CMake options. An option is refused if the tree lacks it, another key decides it, or "
            "it makes the build download something. A retired option draws a warning."
        ),
    )
    web_ui: bool = Field(default=False, description="Whether to build and embed the tree's chat page.")

    @field_validator("arch")
    @classmethod
    def _check_arches(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        for entry in arches.split_entries(entries):
            arches.parse_arch(entry)
        return entries


class Model(RecipeSection):
    """A model, given by a path, a URL, a Hugging Face repository or the name of a generated fixture."""

    path: Path | None = Field(
        default=None,
        description="A GGUF file. For a split model, name the first shard, also in `url` and `hf`.",
    )
    fixture: str | None = Field(
        default=None, description="The name of a generated model, such as `moe-q2_0`."
    )
    url: Annotated[str, _must_match(r"https?://\S+", "an http:// or https:// address")] | None = Field(
        default=None, description="The address of a GGUF file, which is downloaded into the state folder."
    )
    hf: (
        Annotated[str, _must_match(r"\w[\w.-]*/\w[\w.-]*(/.+\.gguf)?", "OWNER/NAME or OWNER/NAME/FILE.gguf")]
        | None
    ) = Field(
        default=None,
        description=(
            "`OWNER/NAME/FILE.gguf` on Hugging Face, or `OWNER/NAME` for a safetensors repository to convert."
        ),
    )
    revision: RefName | None = Field(
        default=None,
        description="The revision of `hf`. A branch is resolved only once, so give a commit to move it.",
    )
    quant: Variable | None = Field(
        default=None,
        description=(
            "The type to convert to, which may be any that `llama-quantize` knows. The default is `Q8_0`, "
            "and `F16` for a projector."
        ),
    )
    part: Annotated[Literal["model", "projector"], Lowered] = Field(
        default="model",
        description=(
            "`projector` takes the multimodal projector of a repository to convert, or generates one for "
            "a fixture."
        ),
    )
    sha256: Sha256 | None = Field(
        default=None, description="The hash that the file, or its first shard, must have."
    )

    @model_validator(mode="after")
    def _check_one_location(self) -> Self:
        if sum(map(bool, (self.path, self.fixture, self.url, self.hf))) != 1:
            raise ValueError("a model has one of path, url, hf and fixture")
        if (self.revision or self.quant) and not self.hf:
            raise ValueError("revision and quant go with hf")
        if self.quant and str(self.hf).endswith(".gguf"):
            raise ValueError("quant is for a repository to convert, not for a GGUF file")
        is_converted = self.hf and not self.hf.endswith(".gguf")
        if self.part != "model" and not (is_converted or self.fixture):
            raise ValueError("part is for a repository to convert or a fixture, not for a GGUF file")
        return self

    @property
    def location(self) -> str:
        """Where the model comes from, without credentials."""
        if self.path or self.url:
            return redact(str(self.path or self.url))
        source = f"hf:{self.hf}" if self.hf else f"fixture:{self.fixture}"
        return redact(source if self.part == "model" else f"{source} ({self.part})")


class Expect(RecipeSection):
    """What a smoke test must show, apart from generating tokens."""

    loader: dict[str, str] = Field(
        default={}, description="Values that the smoke test's log must report as `NAME = VALUE`."
    )
    log: Annotated[tuple[str, ...], Listed] = Field(
        default=(), description="Text that the smoke test's log must hold."
    )
    min_acceptance: Annotated[float, Field(ge=0, le=1)] | None = Field(
        default=None, description="The least share of drafted tokens that the smoke test must see accepted."
    )


KeyChecker = Literal["server", "llama-swap"]  # which program checks API keys in a llama-swap deployment


class Profile(RecipeSection):
    """One way to start llama-server: its models, its flags and its environment variables."""

    target: str = Field(description="The main model, by its name in `models`.")
    draft: str | None = Field(default=None, description="The draft model, by its name in `models`.")
    projector: str | None = Field(
        default=None,
        description=(
            "The projector, by its name in `models`. A file can also be given to `--mmproj` in `args`."
        ),
    )
    args: Annotated[tuple[str, ...], BeforeValidator(args_splitting.split_args)] = Field(
        default=(), description="llama-server's own flags, as a string or a list. No shell sees them."
    )
    env: Environment = Field(
        default={},
        description="The server's variables. It gets no `GGML_*` or `LLAMA_*` variable from your shell.",
    )
    expect: Expect = Field(default_factory=Expect, description="What the smoke test must also show.")
    keys_checked_by: Annotated[KeyChecker, Lowered] = Field(
        default="server", description="The program that checks the API keys in a llama-swap deployment."
    )

    @property
    def model_names(self) -> dict[str, str]:
        """The name of each model that the profile has, by the key that names it."""
        names_by_key = {"target": self.target, "draft": self.draft, "projector": self.projector}
        return {key: name for key, name in names_by_key.items() if name is not None}

    @property
    def flags(self) -> ServerFlags:
        """The profile's `args` and `env` as the server reads them."""
        return ServerFlags.parse(self.args, self.env)


class Reference(RecipeSection):
    """What a build is compared with. With neither key, that is the recipe's source without its patches."""

    recipe: Path | None = Field(default=None, description="Another recipe, whose build is the reference.")
    binary: Path | None = Field(
        default=None, description="A llama-server or an archive that is the reference."
    )

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, value: Any) -> Any:
        if isinstance(value, str):
            if _lower_case(value) != "unpatched":
                raise ValueError("the reference is unpatched, {recipe: FILE} or {binary: FILE}")
            return {}
        return value

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        if self.recipe and self.binary:
            raise ValueError("the reference is a recipe or a binary, not both")
        return self


class Variant(RecipeSection):
    """Environment variables under which the checks run again.

    Write just the variables, or `env` and the `log` line that shows their effect.
    """

    env: Environment = Field(
        description=(
            "Variables that the patched build gets and the reference doesn't. They may stand alone as the "
            "whole entry."
        )
    )
    log: str | None = Field(
        default=None, description="Text that a server must log, to prove that the variant had an effect."
    )
    backend: Annotated[Literal["any", "cuda"], Lowered] = Field(
        default="any", description="With `cuda`, only a CUDA build has to log that text."
    )

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, value: Any) -> Any:
        if isinstance(value, dict) and not isinstance(value.get("env"), dict):
            return {"env": value}
        return value

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.env.items())


Requirement = Literal["bitwise", "tokens", "near-tie"]


def _parse_thousands(value: Any) -> Any:
    """Read a count of tokens such as 16k."""
    if isinstance(value, str) and (match := re.fullmatch(r"([0-9]{1,6})k", value.strip().lower())):
        return int(match[1]) * 1000
    return value


ReachRule = Literal["any", "functions", "lines"]  # from the weakest to the strictest


class Verify(RecipeSection):
    """What `verify` compares a build with, and how strictly."""

    reference: Reference = Field(
        default_factory=Reference,
        description=(
            "What the build is compared with. The default, `unpatched`, is the source with no patch but "
            "its build fixes."
        ),
    )
    require: Annotated[Requirement, Lowered] = Field(
        default="bitwise", description="What has to equal the reference's for a pass."
    )
    reach: Annotated[ReachRule, Lowered] | None = Field(
        default=None,
        description=(
            "How much of each patch has to run. The default is `functions`, and `any` in a quick plan."
        ),
    )
    variants: tuple[Variant, ...] = Field(
        default=(), description="Environments in which the patched build must match the reference too."
    )
    tokens: Annotated[int, Field(ge=8, le=16384)] = Field(
        default=32, description="The tokens to generate for each request."
    )
    long_prompt: Annotated[int, Field(ge=16, le=2**20)] | None = Field(
        default=None,
        description=(
            "The tokens in the basic case's long prompt, as far as the context allows. The default is 3 "
            "micro-batches and 17 tokens."
        ),
    )
    quick: bool = Field(
        default=False,
        description=(
            "Whether to run only the quick plan and `prompts`. The flag `--quick` leaves out the prompts too."
        ),
    )
    budget: Annotated[float, Field(ge=0, le=10**7)] | None = Field(
        default=None,
        description="A deadline in seconds. Cases that are left make the verdict `inconclusive`.",
    )
    depth: Annotated[int, Field(ge=16, le=2**24), BeforeValidator(_parse_thousands)] | None = Field(
        default=None,
        description=(
            "The tokens in the deepest prompt, where `16k` is 16,000. The default is a slot's whole context."
        ),
    )
    prompts: Annotated[tuple[Path, ...], Listed] = Field(
        default=(),
        description=(
            "Text files, each of which is sent to every profile. A manifest holds only their hashes."
        ),
    )

    @property
    def reach_rule(self) -> ReachRule:
        """The rule that was set, or else `functions` for a full plan and `any` for a quick one."""
        if self.reach:
            return self.reach
        return "any" if self.quick else "functions"


def _parse_percentage(value: Any) -> Any:
    """Read a fraction such as 5%."""
    if isinstance(value, str) and value.strip().endswith("%"):
        return float(value.strip()[:-1]) / 100
    return value


class Bench(RecipeSection):
    """How long `bench` measures, and how much of a slowdown it accepts."""

    rounds: Annotated[int, Field(ge=1, le=1000)] = Field(
        default=5, description="How often each server is started and measured."
    )
    tokens: Annotated[int, Field(ge=2, le=2**20)] = Field(
        default=256, description="The tokens to generate for each request."
    )
    max_slowdown: Annotated[float, Field(ge=0, lt=1), BeforeValidator(_parse_percentage)] | None = Field(
        default=None, description="The largest slowdown that `bench` and `follow` accept, such as `3%`."
    )


class Recipe(RecipeSection):
    """What to build, and how to check and run it."""

    version: int = Field(SCHEMA_VERSION, alias="schema", description="The number of the recipe's format.")
    source: Source = Field(description="The llama.cpp to build. This is the only required key.")
    patches: Annotated[tuple[Path, ...], Listed] = Field(
        default=(), description="Patch files, folders and shipped sets, which are applied in order."
    )
    build: Build = Field(default_factory=Build, description="How the source is configured and compiled.")
    models: dict[Name, Model] = Field(
        default={},
        description=(
            "The models, each under a name of your choice. A model has one of `path`, `url`, `hf` and "
            "`fixture`."
        ),
    )
    profiles: dict[Name, Profile] = Field(
        default={},
        description=(
            "The ways to start llama-server, each under a name of your choice. The checks run all of "
            "them, unless `--profile` names some."
        ),
    )
    verify: Verify = Field(
        default_factory=Verify, description="What `verify` compares a build with, and how strictly."
    )
    bench: Bench = Field(
        default_factory=Bench, description="How long `bench` measures, and how much of a slowdown it accepts."
    )
