"""Marks commits by their speed against the good commit, for `bisect --slower`."""

import math
from dataclasses import dataclass

from buildtool.bench import paired_speed, tables
from buildtool.bench.bench_report import BenchSettings, PairedChange
from buildtool.bench.paired_speed import Figure, PairedSpeeds
from buildtool.formats.document import Document
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild
from buildtool.source.git_bisect import BisectMark

_FIGURES: tuple[Figure, ...] = ("decode", "prefill")
_SAME_FILES = "it builds the same files as the good commit"


class SlowdownMeasurement(Document):
    """How much speed was lost, on which profile, and whether in decode or in prefill."""

    profile: str
    figure: Figure
    # The change of the range's bad end against its good end.
    total: PairedChange
    # The change of the first bad commit against its parent.
    step: PairedChange | None = None


@dataclass(frozen=True)
class SpeedCheck:
    """Measures builds on the profile and the figure in which the range's bad end lost most."""

    good_build: ServerBuild
    profile: ServerProfile
    settings: BenchSettings
    figure: Figure
    # The change of the range's bad end against its good end.
    total_change: PairedChange

    def mark_build(self, build: ServerBuild) -> tuple[BisectMark, str]:
        """Return a build's mark and the reason for that mark.

        A build is bad if it has surely lost over half of the total loss, and good if it has surely lost less.
        """
        if build.fingerprint == self.good_build.fingerprint:
            return "good", _SAME_FILES

        def is_settled(speeds: PairedSpeeds) -> bool:
            return self._mark_speeds(speeds) != "skip"

        speeds = paired_speed.measure_speed_change(
            build, self.good_build, self.profile, self.settings, is_settled
        )
        mark = self._mark_speeds(speeds)
        description = self.describe_change(_change_in(speeds, self.figure))
        if mark == "skip":
            return mark, f"can't tell: {description}"
        return mark, description

    def _mark_speeds(self, speeds: PairedSpeeds) -> BisectMark:
        """Return the mark by the side of the halfway point on which the whole confidence interval lies."""
        # Speeds multiply, so half of the loss is the square root of the ratio.
        halfway = math.sqrt(1 + self.total_change.delta) - 1
        change = _change_in(speeds, self.figure)
        if change and change.high is not None and change.high < halfway:
            return "bad"
        if change and change.low is not None and change.low > halfway:
            return "good"
        return "skip"

    def measure_against_parent(self, parent_build: ServerBuild, build: ServerBuild) -> PairedChange | None:
        """Return a commit's change in speed against its parent, or None if both build the same files.

        The rounds are new, so the noise that may have led the search to this commit does not count again.
        """
        if parent_build.fingerprint == build.fingerprint:
            return None

        def is_settled(speeds: PairedSpeeds) -> bool:
            return is_surely_slower(_change_in(speeds, self.figure))

        speeds = paired_speed.measure_speed_change(
            build, parent_build, self.profile, self.settings, is_settled
        )
        return _change_in(speeds, self.figure)

    def describe_change(self, change: PairedChange | None) -> str:
        """Return a change of this check's figure in words."""
        return _describe_change(self.figure, self.profile, change)


def choose_speed_check(
    good_build: ServerBuild, bad_build: ServerBuild, profiles: list[ServerProfile], settings: BenchSettings
) -> SpeedCheck | str:
    """Measure every profile, and return the check for the largest sure slowdown of `bad_build`.

    If nothing is surely slower, return what was measured, in words.
    """
    if good_build.fingerprint == bad_build.fingerprint:
        return _SAME_FILES

    def is_settled(speeds: PairedSpeeds) -> bool:
        return is_surely_slower(speeds.decode) or is_surely_slower(speeds.prefill)

    checks = []
    descriptions = []
    for profile in profiles:
        speeds = paired_speed.measure_speed_change(bad_build, good_build, profile, settings, is_settled)
        for figure in _FIGURES:
            change = _change_in(speeds, figure)
            descriptions.append(_describe_change(figure, profile, change))
            if change and is_surely_slower(change):
                checks.append(SpeedCheck(good_build, profile, settings, figure, change))
    if not checks:
        return f"can't tell that it is slower: {'; '.join(descriptions)}"
    return min(checks, key=lambda check: check.total_change.high or 0)


def is_surely_slower(change: PairedChange | None) -> bool:
    """Return whether a change was measured, and is a loss of speed beyond the noise."""
    return change is not None and change.verdict == "slower" and change.delta < 0


def _describe_change(figure: Figure, profile: ServerProfile, change: PairedChange | None) -> str:
    if change is None:
        return f"{figure} on {profile.name} was not measured"
    return f"{figure} on {profile.name} is {tables.format_change(change)} in {change.rounds} rounds"


def _change_in(speeds: PairedSpeeds, figure: Figure) -> PairedChange | None:
    return speeds.decode if figure == "decode" else speeds.prefill
