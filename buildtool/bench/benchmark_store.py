"""The benchmarks that this machine has run, kept in the state folder."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from buildtool.bench.bench_report import FRESH, RESULTS_VERSION, ArmResult, BenchReport
from buildtool.errors import UsageError
from buildtool.formats.document import Document
from buildtool.state import integrity, store, versioned


@dataclass(frozen=True)
class StoredBenchmark:
    """A report in the state folder, with its file."""

    path: Path
    report: BenchReport

    @property
    def id(self) -> str:
        """The name by which `list` shows this benchmark and `compare` takes it."""
        return self.path.stem


@dataclass(frozen=True)
class FreshSpeed:
    """The medians of one arm for a prompt that its server had not seen."""

    profile: str
    arm: str
    prompt: str
    depth: int
    streams: int
    decode_tps: float
    prefill_tps: float | None


def store_report(report: BenchReport) -> Path:
    """Store a report, with no secret in it, under a name that sorts by time. Returns the file."""
    path = store.make_folder("benchmarks") / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.json"
    with store.scratch_folder("benchmark") as work:
        (work / "report").write_text(report.to_publishable().to_text())
        integrity.move_into_store(work / "report", path)
    return path


class _ReportHeader(Document):
    """What a report of any format has."""

    format: int


def read_report(path: Path) -> BenchReport:
    """Read the JSON that `bench` saved or printed, in this release or an earlier one."""
    hint = "Give a .json file from `buildtool bench --save`."
    try:
        content = path.read_bytes()
        # The number is read first, since a later format may have values that this release doesn't know.
        header = _ReportHeader.model_validate_json(content)
        versioned.require_readable_format(header.format, RESULTS_VERSION, str(path), UsageError)
        return BenchReport.model_validate_json(content)
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.", hint, id="benchmark-unreadable") from error
    except ValidationError as error:
        raise UsageError(f"{path} is not the result of a benchmark.", hint, id="not-a-benchmark") from error


def list_benchmarks() -> list[StoredBenchmark]:
    """Return the stored benchmarks, newest first, without any that is damaged."""
    return list(_read_newest_first())


def _read_newest_first() -> Iterator[StoredBenchmark]:
    for path in sorted(store.home().glob("benchmarks/*.json"), reverse=True):
        with suppress(UsageError):
            if integrity.is_present(path):
                yield StoredBenchmark(path, read_report(path))


def find_last_benchmark(*, key: str | None = None, fingerprint: str | None = None) -> StoredBenchmark | None:
    """Return the newest benchmark that measured the build with this key or this fingerprint."""
    for benchmark in _read_newest_first():
        if list_fresh_speeds(benchmark.report, key=key, fingerprint=fingerprint):
            return benchmark
    return None


def list_fresh_speeds(
    report: BenchReport, *, key: str | None = None, fingerprint: str | None = None
) -> list[FreshSpeed]:
    """Return the fresh speeds of the arms that ran one build, in the order of the report's rows.

    With neither a key nor a fingerprint, it returns those of every arm.
    """

    def is_wanted(arm: ArmResult) -> bool:
        if not (key or fingerprint):
            return True
        return bool((key and arm.key == key) or (fingerprint and arm.fingerprint == fingerprint))

    streams = report.settings.streams
    arm_speeds = []
    for group in report.groups:
        wanted_arms = {arm.name for arm in group.arms if is_wanted(arm)}
        for row in group.rows:
            if row.state == FRESH and row.arm in wanted_arms:
                speed = FreshSpeed(
                    profile=group.profile,
                    arm=row.arm,
                    prompt=row.prompt,
                    depth=row.depth or round(row.prompt_tokens.median / streams),
                    streams=streams,
                    decode_tps=row.rate.median,
                    prefill_tps=row.prefill_tps.median if row.prefill_tps else None,
                )
                arm_speeds.append(speed)
    return arm_speeds
