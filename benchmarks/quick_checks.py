"""Time the checks that come before a build: `patch check` on long series, and `inspect` on a large vocabulary.

python benchmarks/quick_checks.py
"""

import difflib
import json
import statistics
import tempfile
import time
from pathlib import Path

from build_times import run_buildtool

from buildtool.models import fixtures
from buildtool.recipe import loading
from buildtool.targets.project import Project


def series(project: Project, length: int, folder: Path) -> float:
    """Each patch adds a line to one of 25 real source files. The line is new, so nothing is remembered."""
    tree = project.series.tree
    names = [
        name
        for name in project.git.list_files(tree)
        if name.startswith("src/llama-") and name.endswith(".cpp")
    ][:25]
    files = {
        name: data.decode().splitlines(keepends=True)
        for name, data in project.git.read_files(tree, names).items()
    }
    (folder / "patches").mkdir(parents=True)
    for number in range(length):
        name = names[number % len(names)]
        before, at = files[name], len(files[name]) * (1 + number % 7) // 8
        files[name] = [*before[:at], f"// {time.time_ns()}\n", *before[at:]]
        lines = difflib.unified_diff(before, files[name], f"a/{name}", f"b/{name}")
        (folder / f"patches/{number:04}.patch").write_text("".join(lines))
    (folder / "recipe.yaml").write_text(json.dumps({"extends": "upstream", "patches": ["patches"]}))
    return float(run_buildtool(["patch", "check", str(folder)], {})["seconds"])


def main() -> None:
    project = Project(loading.load_recipe("upstream"))
    print("| case | measured |\n| --- | --- |")
    with tempfile.TemporaryDirectory() as work:
        for length in (50, 100, 200, 400):
            print(
                f"| patch check, {length} patches | {series(project, length, Path(work, str(length))):.1f} s |"
            )
    model = str(fixtures.obtain_fixture(fixtures.parse_fixture("draft-q2_0+vocab=248320")))
    for case, words in (
        ("inspect", []),
        ("inspect --draft --against", ["--draft", model, "--against", "upstream"]),
    ):
        runs = [run_buildtool(["inspect", model, *words], {}) for _ in range(5)]
        seconds, mib = statistics.median(run["seconds"] for run in runs), max(run["mib"] for run in runs)
        print(f"| {case} | {seconds:.2f} s, {mib:.0f} MiB |")


if __name__ == "__main__":
    main()
