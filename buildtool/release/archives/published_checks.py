"""The profiles and checks that a build is published with, which its evidence has to cover."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Self

from pydantic import Field, ValidationError

from buildtool.errors import UsageError
from buildtool.formats.document import Document, Json
from buildtool.privacy import redaction
from buildtool.recipe.schema import Model, Profile, Recipe, Verify
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import flags, machine_options
from buildtool.state import store
from buildtool.verify.judge import VerdictPolicy
from buildtool.verify.storage.evidence import Evidence, ModelFacts, ProfileFacts, RecordedSettings

_NAME_RECIPE_HINT = "Name the recipe too, as in `verify RECIPE --binary ARCHIVE`, or give --target."


class PublishedProfile(Document):
    """A profile of a recipe as it is published: the names of its models, and the server's settings."""

    target: str
    draft: str | None = None
    projector: str | None = None
    args: tuple[str, ...]
    env: dict[str, str] = Field(default_factory=dict)

    @property
    def flags(self) -> ServerFlags:
        """The flags and variables, in which each path is only a file's name and each secret is hidden."""
        return ServerFlags.parse(self.args, self.env)

    @property
    def model_names(self) -> list[str]:
        """The names of the profile's models, in the order in which `contents` lists their files."""
        return [name for name in (self.target, self.draft, self.projector) if name]

    def matches_flags(self, checked_flags: ServerFlags) -> bool:
        """Return whether a check whose server had `checked_flags` ran this profile's settings."""
        expected_flags = flags.apply_overrides(self.flags, flags.ACCESS_AND_LOGGING_OVERRIDES)
        return expected_flags.args == checked_flags.args and expected_flags.env == checked_flags.env


class PublishedChecks(Document):
    """The sections of a recipe that say how its build is run and checked, with no secret and no local folder."""

    portable: bool  # whether nothing had to be left out, so that the profiles work on any machine
    models: dict[str, dict[str, str]]
    profiles: Annotated[dict[str, PublishedProfile], Field(min_length=1)]
    verify: RecordedSettings
    # For each profile, the names of the options that it had for one machine, such as a port or a key.
    left_out: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    # For each profile, the flags and variables whose values have lost a folder or a secret.
    altered: dict[str, tuple[str, ...]] = Field(default_factory=dict)

    @classmethod
    def from_recipe_sections(
        cls, profiles: Mapping[str, Profile], models: Mapping[str, Model], verify: Verify
    ) -> Self:
        """Return what can be published of a recipe's profiles, the models that they use, and its checks."""
        used_models = _find_used_models(profiles, models)
        sections: Json = {
            "models": {
                name: model.model_dump(mode="json", exclude_defaults=True)
                for name, model in used_models.items()
            },
            "profiles": {name: _without_local_options(profile) for name, profile in profiles.items()},
            "verify": RecordedSettings.from_recipe_section(verify, with_defaults=False).to_json(),
        }
        for name, profile in profiles.items():
            if local_options := _list_local_options(profile):
                sections.setdefault("left_out", {})[name] = local_options
        has_converted_model = any(
            model.hf and not model.hf.endswith(".gguf") for model in used_models.values()
        )
        public_sections = redaction.make_publishable(sections)
        is_portable = public_sections == sections and not has_converted_model
        for name, profile in profiles.items():
            if altered_settings := _list_altered_settings(profile):
                public_sections.setdefault("altered", {})[name] = altered_settings
        return cls(portable=is_portable, **public_sections)

    def to_recipe(self, *, with_profiles: bool) -> Recipe:
        """Return these sections as a recipe, which can be run but has no source to build.

        Raises `UsageError` if the profiles are asked for and are not portable, or if the sections can't be read.
        """
        if with_profiles and not self.portable:
            raise UsageError(
                "This build's profiles need files or secrets that its manifest doesn't hold.",
                _NAME_RECIPE_HINT,
                id="published-profiles-not-portable",
            )
        section_names = ("verify", "models", "profiles") if with_profiles else ("verify",)
        sections = {name: section for name, section in self.to_json().items() if name in section_names}
        sections["verify"] = self.verify.as_recipe_section()
        try:
            return Recipe.model_validate(sections | {"source": {"commit": "0" * 40}})
        except ValidationError as error:
            raise UsageError(
                "This build's profiles can't be read by this release of buildtool.",
                _NAME_RECIPE_HINT,
                id="published-profiles-unreadable",
            ) from error

    def digest_profiles(self, contents: Mapping[str, tuple[str, ...]]) -> str:
        """Return a digest of what the profiles run: their names and order, flags, variables and files.

        `contents` gives the files of each profile, where they were recorded. Where a model is kept doesn't count.
        """
        described_profiles = []
        for name, profile in self.profiles.items():
            files = contents.get(name) or [
                self._identify_model(model_name) for model_name in profile.model_names
            ]
            described_profiles.append([name, profile.args, profile.env, files])
        return store.digest_json(described_profiles)

    def _identify_model(self, name: str) -> str:
        """Return a model's hash, or else its location, for a manifest that recorded no contents."""
        model = self.read_model(name)
        return model.sha256 or model.location

    def read_model(self, name: str) -> Model:
        """Return the published model of that name. The `path` of a local model is only the file's name."""
        fields: Json = self.models.get(name, {})
        return Model.model_construct(None, **fields)

    @property
    def policy(self) -> VerdictPolicy:
        """The rules by which the build's evidence is judged."""
        return VerdictPolicy(self.verify.require, self.verify.reach)

    def unchecked_profiles(
        self, evidence: Sequence[Evidence], contents: Mapping[str, tuple[str, ...]]
    ) -> list[str]:
        """Return the profiles that no evidence covers with their published models, flags and workload.

        This is used where there is no plan whose case ids could be compared: for a recipe that is only served,
        and for an archive of release 0.1.0. `contents` gives the files of each profile, where they were recorded.
        """
        checked_profiles = set()
        for entry in evidence:
            if self._covers_its_profile(entry, contents.get(entry.profile.name)):
                checked_profiles.add(entry.profile.name)
        return [name for name in self.profiles if name not in checked_profiles]

    def _covers_its_profile(self, evidence: Evidence, contents: tuple[str, ...] | None) -> bool:
        """Return whether evidence was taken on a profile as it was published, with no lighter workload.

        `contents` are the profile's files, as `ProfileFacts.contents` gives them, or None if they weren't recorded.
        """
        checked_profile = evidence.profile
        published_profile = self.profiles.get(checked_profile.name)
        if published_profile is None or not published_profile.matches_flags(checked_profile.flags):
            return False
        return self._has_files_of(checked_profile, published_profile, contents) and self._covers_workload(
            evidence
        )

    def has_profile_like(self, served: ProfileFacts, contents: Mapping[str, tuple[str, ...]]) -> bool:
        """Return whether some published profile, of any name, has the flags and the files of a served profile."""
        return any(
            machine_options.compute_the_same_as_published(served.flags, profile.flags)
            and self._has_files_of(served.to_publishable(), profile, contents.get(name))
            for name, profile in self.profiles.items()
        )

    def _has_files_of(
        self, facts: ProfileFacts, published_profile: PublishedProfile, contents: tuple[str, ...] | None
    ) -> bool:
        """Return whether a profile has the published `contents` or, if none were recorded, the published models."""
        if contents is not None:
            return facts.contents == contents
        return (
            self._is_same_model(facts.target, published_profile.target)
            and self._is_same_model(facts.draft, published_profile.draft)
            and self._is_same_model(facts.projector, published_profile.projector)
        )

    def _is_same_model(self, checked_model: ModelFacts | None, published_name: str | None) -> bool:
        """Return whether a check used the published model of that name, or neither side has a model."""
        if checked_model is None or published_name is None:
            return checked_model is None and published_name is None
        published_model = self.read_model(published_name)
        if published_model.sha256:
            return checked_model.sha256[0] == published_model.sha256
        return checked_model.place in (None, published_model.location)

    def _covers_workload(self, evidence: Evidence) -> bool:
        """Return whether a check ran at least the published tokens, scenarios, long prompt and variants."""
        checked = evidence.settings
        required = self.verify
        # A run that has a checker but no reach did not come to its end. Release 0.1.0 wrote neither key.
        if evidence.checker and evidence.reach is None:
            return False
        if checked.tokens < required.tokens or not checked.has_scenarios_of(required):
            return False
        has_longer_prompt = 0 < (required.long_prompt or 0) < (checked.long_prompt or 0)
        if checked.long_prompt != required.long_prompt and not has_longer_prompt:
            return False
        judged_environments = [result.variant for result in evidence.results]
        has_plain_run = {} in judged_environments
        if not has_plain_run:
            return False
        judged_variants = [
            (variant.env, variant.log) for variant in checked.variants if variant.env in judged_environments
        ]
        return all((variant.env, variant.log) in judged_variants for variant in required.variants)


def _find_used_models(profiles: Mapping[str, Profile], models: Mapping[str, Model]) -> dict[str, Model]:
    """Return, by name, the models that some profile has."""
    used_models = {}
    for profile in profiles.values():
        for name in profile.model_names.values():
            used_models[name] = models[name]
    return used_models


def _without_local_options(profile: Profile) -> Json:
    """Return a profile as JSON, without the flags and variables that are for one machine."""
    kept_flags = profile.flags.without(*machine_options.UNPUBLISHED_OPTIONS)
    kept_profile = profile.model_copy(update={"env": kept_flags.env})
    return kept_profile.model_dump(mode="json", exclude_defaults=True) | {"args": list(kept_flags.args)}


def _list_local_options(profile: Profile) -> list[str]:
    """Return the names of the options that a profile sets and that are not published."""
    local_settings = profile.flags.settings_of(*machine_options.UNPUBLISHED_OPTIONS)
    return sorted({setting.option.name for setting in local_settings if setting.values != ("",)})


def _list_altered_settings(profile: Profile) -> list[str]:
    """Return the names of a profile's published flags and variables whose values publishing changes."""
    settings = profile.flags.without(*machine_options.UNPUBLISHED_OPTIONS).settings
    return [
        setting.name
        for setting in settings
        if redaction.make_publishable(setting.values) != list(setting.values)
    ]
