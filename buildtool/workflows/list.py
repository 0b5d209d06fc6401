"""`list`: gathers the stored builds, with the verdict and the last speeds of each."""

import time

from buildtool.bench import history
from buildtool.bench.history import Speed
from buildtool.builder import labels, products
from buildtool.builder.products import Built
from buildtool.document import Document
from buildtool.targets.stored_verdicts import stored_verdict
from buildtool.verify.judge import Status


class ListedBuild(Document):
    """What `list` says of one stored build."""

    key: str
    recipe: str | None
    commit: str
    patches: tuple[str, ...] | None
    arch: str
    date: str
    verdict: Status
    reached: str
    # The id of the build's last benchmark, and the speeds that it measured.
    bench: str | None
    speeds: tuple[Speed, ...]


def list_builds() -> list[ListedBuild]:
    """Return the stored builds, newest first."""
    newest_first = sorted(products.stored(), key=lambda built: -built.made)
    return [_describe_build(built) for built in newest_first]


def _describe_build(built: Built) -> ListedBuild:
    label = labels.read(built)
    verdict = stored_verdict(built)
    benchmark = history.last(key=built.key)
    return ListedBuild(
        key=built.key,
        recipe=label.recipe if label else None,
        commit=built.record.commit,
        patches=label.patches if label else None,
        arch=str(built.arch),
        date=time.strftime("%Y-%m-%d %H:%M", time.localtime(built.made)),
        verdict=verdict.status,
        reached=verdict.reached,
        bench=benchmark.id if benchmark else None,
        speeds=tuple(history.speeds(benchmark.report, key=built.key)) if benchmark else (),
    )
