"""The terms on which a build is published: the recipe's profiles and checks, which evidence has to cover."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Self

from pydantic import Field, ValidationError

from buildtool import text
from buildtool.document import Document, Json
from buildtool.errors import UsageError
from buildtool.recipe.schema import Model, Profile, Recipe, Verify
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import flags
from buildtool.verify.evidence import Evidence, ModelFacts, Settings
from buildtool.verify.judge import Policy

_LOCAL = (*(name for override in flags.ACCESS for name in override.remove), "--log-file")
_HINT = "Name the recipe too, as in `verify RECIPE --binary ARCHIVE`, or give --target."


class ProfileTerms(Document):
    target: str
    draft: str | None = None
    args: tuple[str, ...]
    env: dict[str, str] = Field(default_factory=dict)

    def is_run_by(self, ran: ServerFlags) -> bool:
        """Whether a check with those settings ran this profile."""
        asked = flags.overridden(ServerFlags.read(self.args, self.env), flags.PLUMBING)
        return (asked.args, asked.env) == (ran.args, ran.env)


def _published(profile: Profile) -> Json:
    kept = profile.flags.without(*_LOCAL)
    fields = profile.model_copy(update={"env": kept.env}).model_dump(mode="json", exclude_defaults=True)
    return fields | {"args": list(kept.args)}


def _left_out(profile: Profile) -> list[str]:
    """The names of the options that a profile sets and that are not published."""
    given = profile.flags.of(*_LOCAL)
    return sorted({each.option.name for each in given if each.values != ("",)})


class Terms(Document):
    """The sections of a recipe that say how its build is run and checked, with no secret and no local folder."""

    portable: bool  # whether nothing had to be left out, so that the profiles work on any machine
    models: dict[str, dict[str, str]]
    profiles: Annotated[dict[str, ProfileTerms], Field(min_length=1)]
    verify: Settings
    # By profile, the names of the options that it had for one machine, such as a port or a key.
    left_out: dict[str, tuple[str, ...]] = Field(default_factory=dict)

    @classmethod
    def of(cls, profiles: Mapping[str, Profile], models: Mapping[str, Model], verify: Verify) -> Self:
        names = (name for profile in profiles.values() for name in (profile.target, profile.draft))
        used = {name: models[name] for name in names if name}
        whole: Json = {
            "models": {
                name: model.model_dump(mode="json", exclude_defaults=True) for name, model in used.items()
            },
            "profiles": {name: _published(profile) for name, profile in profiles.items()},
            "verify": Settings.of(verify, with_defaults=False).to_json(),
        }
        if left_out := {name: found for name, each in profiles.items() if (found := _left_out(each))}:
            whole["left_out"] = left_out
        converted = any(model.hf and not model.hf.endswith(".gguf") for model in used.values())
        public = text.public(whole)
        return cls(portable=public == whole and not converted, **public)

    def recipe(self, *, with_profiles: bool) -> Recipe:
        """The terms as a recipe, which can be run but has no source to build."""
        if with_profiles and not self.portable:
            raise UsageError(
                "This build's profiles need files or secrets that its manifest doesn't hold.", _HINT
            )
        wanted = ("verify", "models", "profiles") if with_profiles else ("verify",)
        sections = {name: section for name, section in self.to_json().items() if name in wanted}
        sections["verify"] = self.verify.section()
        try:
            return Recipe.model_validate(sections | {"source": {"commit": "0" * 40}})
        except ValidationError as error:
            raise UsageError("This build's profiles can't be read by this release.", _HINT) from error

    @property
    def policy(self) -> Policy:
        return Policy(self.verify.require, self.verify.reach)

    def unchecked_profiles(
        self, evidence: Sequence[Evidence], contents: Mapping[str, tuple[str, ...]]
    ) -> list[str]:
        """Return the profiles that no evidence was taken on as these terms have them.

        This is for where no plan is at hand to compare ids with: a recipe that is only served, and
        an archive of release 0.1.0.
        """
        met = {
            entry.profile.name
            for entry in evidence
            if self._are_met_by(entry, contents.get(entry.profile.name))
        }
        return [name for name in self.profiles if name not in met]

    def _are_met_by(self, evidence: Evidence, contents: tuple[str, ...] | None) -> bool:
        """Whether evidence was taken on one of these profiles as it was published, with no lighter workload.

        `contents` are that profile's files, as `ProfileFacts.contents` gives them; None if they weren't recorded.
        """
        ran = evidence.profile
        asked = self.profiles.get(ran.name)
        if asked is None or not asked.is_run_by(ran.flags):
            return False
        if contents is None:
            same_files = self._is_model(ran.target, asked.target) and self._is_model(ran.draft, asked.draft)
        else:
            same_files = ran.contents == contents
        return same_files and self._has_workload(evidence)

    def _is_model(self, ran: ModelFacts | None, name: str | None) -> bool:
        if ran is None or name is None:
            return ran is None and name is None
        fields: Json = self.models.get(name, {})
        asked = Model.model_construct(None, **fields)
        if asked.sha256:
            return ran.sha256[0] == asked.sha256
        return ran.place in (None, asked.place)

    def _has_workload(self, evidence: Evidence) -> bool:
        ran, asked = evidence.settings, self.verify
        if evidence.checker and evidence.reach is None:  # its run did not end; 0.1.0 wrote neither
            return False
        if ran.tokens < asked.tokens or not ran.has_scenarios_of(asked):
            return False
        if ran.long_prompt != asked.long_prompt and not 0 < (asked.long_prompt or 0) < (ran.long_prompt or 0):
            return False
        judged = [result.variant for result in evidence.results]
        set_up = [(variant.env, variant.log) for variant in ran.variants if variant.env in judged]
        return {} in judged and all((variant.env, variant.log) in set_up for variant in asked.variants)
