"""Which scenarios use what a profile turns on, and which of its features no case can use."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from buildtool.recipe import serveroptions
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import real_answer
from buildtool.verify.cases import feature_scenarios, scenarios
from buildtool.verify.cases.scenarios import Scenario
from buildtool.verify.cases.user_prompts import read_prompt
from buildtool.verify.plan.profile_check import ProfileCheck

# A profile can turn on these features with these flags, and no case uses them.
_UNUSED_FEATURES = {
    "--mmproj-url": "a projector that the server downloads",
    "--media-path": "media in files",
    "--video-ffmpeg-dir": "video",
    "--video-fps": "video",
    "--video-timestamp-interval": "video",
    "--tools": "server tools",
    "--agent": "server tools",
    "--mcp-servers-config": "MCP servers",
    "--ui-mcp-proxy": "MCP servers",
    "--sleep-idle-seconds": "idle sleep",
    "--spm-infill": "infill",
}


def user_prompt_scenarios(check: ProfileCheck) -> list[Scenario]:
    """Return a scenario for each of the user's prompts, which a profile that doesn't generate embeds or ranks."""
    prompt_scenarios = scenarios.user_prompt_scenarios(check.settings)
    if check.outline.generates:
        return prompt_scenarios
    return [
        replace(scenario, play=partial(feature_scenarios.play_prompt_as_vector, prompt=read_prompt(path)))
        for scenario, path in zip(prompt_scenarios, check.settings.prompts, strict=True)
    ]


def list_feature_scenarios(check: ProfileCheck) -> list[Scenario]:
    """Return a scenario for each feature of a profile that generating text would not use.

    Control vectors need none, since they count in every request.
    """
    outline = check.outline
    flags = outline.flags
    planned = []
    answer_kind = real_answer.find_answer_kind(flags)
    if answer_kind != "generation":
        planned.append(
            feature_scenarios.vectors_scenario(answer_kind, outline.slot_context, check.settings.depth)
        )
    if "images" in outline.media:
        planned.append(feature_scenarios.IMAGES)
    if flags.settings_of("--lora", "--lora-scaled"):
        planned.append(feature_scenarios.ADAPTERS)
    if flags.settings_of("--slot-save-path") and outline.generates:
        planned.append(feature_scenarios.SAVED_SLOTS)
    return planned


def list_unused_features(check: ProfileCheck) -> Iterator[str]:
    """Yield a few words for each feature of a profile that no planned case uses."""
    outline = check.outline
    flags = outline.flags
    # What a router's models turn on is listed under their own profiles.
    if outline.is_router:
        for name in outline.unreachable_models:
            yield f"the model {name}"
    elif check.settings.quick:
        for scenario in list_feature_scenarios(check):
            # The basic case asks for vectors too.
            if scenario.name not in (feature_scenarios.EMBEDDINGS, feature_scenarios.RERANKING):
                yield scenario.name
    yield from (medium for medium in outline.media if medium != "images")
    if flags.settings_of("--slot-save-path") and not outline.generates:
        yield feature_scenarios.SAVED_SLOTS.name
    for flag, feature in _UNUSED_FEATURES.items():
        if flags.settings_of(flag) and _is_in_effect(flags, flag):
            yield feature


def _is_in_effect(flags: ServerFlags, flag: str) -> bool:
    """Return whether an option that the flags set is on. Only a switch can be set and off."""
    is_switch = serveroptions.find_option(flag).kind == serveroptions.OptionKind.SWITCH
    return not is_switch or bool(flags.is_switched_on(flag))
