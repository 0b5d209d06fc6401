"""`list`: gathers the stored builds, with the verdict and the last speeds of each."""

import time

from buildtool.bench import benchmark_store
from buildtool.bench.benchmark_store import FreshSpeed
from buildtool.builder import build_labels, build_store
from buildtool.builder.build_store import StoredBuild
from buildtool.formats.document import Document
from buildtool.targets.stored_verdicts import stored_verdict
from buildtool.verify.judge import VerdictStatus


class ListedBuild(Document):
    """What `list` says of one stored build."""

    key: str
    recipe: str | None
    commit: str
    patches: tuple[str, ...] | None
    arch: str
    date: str
    verdict: VerdictStatus
    reached: str
    # The verdict holds for these profiles, with the flags that they had when they were checked.
    profile_verdicts: dict[str, VerdictStatus]
    # The id of the build's last benchmark, and the speeds that it measured.
    bench: str | None
    speeds: tuple[FreshSpeed, ...]


def list_builds() -> list[ListedBuild]:
    """Return the stored builds, newest first."""
    newest_first = sorted(build_store.list_builds(), key=lambda built: -built.stored_time)
    return [_describe_build(built) for built in newest_first]


def _describe_build(built: StoredBuild) -> ListedBuild:
    label = build_labels.read_label(built)
    verdict = stored_verdict(built)
    benchmark = benchmark_store.find_last_benchmark(key=built.key)
    return ListedBuild(
        key=built.key,
        recipe=label.recipe if label else None,
        commit=built.record.commit,
        patches=label.patches if label else None,
        arch=str(built.arch),
        date=time.strftime("%Y-%m-%d %H:%M", time.localtime(built.stored_time)),
        verdict=verdict.status,
        reached=verdict.reached,
        profile_verdicts=verdict.profiles,
        bench=benchmark.id if benchmark else None,
        speeds=tuple(benchmark_store.list_fresh_speeds(benchmark.report, key=built.key)) if benchmark else (),
    )
