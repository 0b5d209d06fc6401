"""Plant mechanical faults at seeded random places of the default pin, and count how `verify` ends on each.

python benchmarks/planted_faults.py --work DIR --faults 40
python benchmarks/planted_faults.py --work DIR --faults 10 --area cuda --arch 90 --jobs 5

Faults lie in the lines that run when the four deployments are served, or with --anywhere in any that is compiled.
The recipe that is verified names no model. Each result is kept in DIR, so an interrupted run carries on.
"""

import argparse
import difflib
import json
import random
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import served_lines
from tree_sitter import Node

from buildtool.changes import syntax
from buildtool.recipe import loading
from buildtool.targets.project import Project
from buildtool.verify.reporting.summary import VerifySummary

AREAS = {
    "src": "src/",
    "common": "common/",
    "server": "tools/server/",
    "cpu": "ggml/src/ggml-cpu/",
    "cuda": "ggml/src/ggml-cuda/",
}
FLIPPED = {b"+": b"-", b"-": b"+", b"*": b"+", b"/": b"*", b"<": b">=", b">": b"<=", b"==": b"!="}
FLIPPED |= {b"<=": b">", b">=": b"<", b"!=": b"==", b"&&": b"||", b"||": b"&&", b"<<": b">>", b">>": b"<<"}
REMARKS = (b"LOG", b"LLAMA_LOG", b"GGML_LOG", b"SRV_", b"SLT_", b"GGML_ASSERT", b"GGML_UNUSED", b"assert")


class Ending(StrEnum):
    DIFFERS = "differs"
    CRASHES = "fails the smoke test"
    SAME_CODE = "changes no machine code"
    NOT_REACHED = "named as not reached"
    INCONCLUSIVE = "otherwise inconclusive"
    SURVIVES = "ran, and is identical"
    NO_BUILD = "doesn't compile"  # another fault is drawn in its place


@dataclass(frozen=True)
class Fault:
    kind: str
    path: str
    line: int
    start: int
    end: int
    replacement: bytes

    def patch(self, text: bytes) -> bytes:
        planted = text[: self.start] + self.replacement + text[self.end :]
        old, new = text.splitlines(keepends=True), planted.splitlines(keepends=True)
        name = self.path.encode()
        return b"".join(difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name))


def mutation(node: Node) -> tuple[str, Node, bytes] | None:
    """The kind of fault that fits a node, the node that it replaces, and what with."""
    text = syntax.text_of(node)
    operator = node.child_by_field_name("operator")
    if node.type == "binary_expression" and operator and syntax.text_of(operator) in FLIPPED:
        return "operator", operator, FLIPPED[syntax.text_of(operator)]
    if node.type == "number_literal":
        return "constant", node, b"(%s + 1)" % text
    if node.type == "expression_statement" and b"\n" not in text and text != b";":
        return "statement", node, b";"
    return None


def faults_in(path: str, text: bytes) -> Iterator[Fault]:
    """Every fault of a file's function bodies, but for those in logging and assertions."""
    pending = [(syntax.parse(text), False)]
    while pending:
        node, in_body = pending.pop()
        if node.type == "expression_statement" and syntax.text_of(node).startswith(REMARKS):
            continue
        if in_body and (found := mutation(node)):
            kind, replaced, replacement = found
            line = replaced.start_point[0] + 1
            yield Fault(kind, path, line, replaced.start_byte, replaced.end_byte, replacement)
        pending += [(child, in_body or node.type == "compound_statement") for child in node.children]


def drawn(area: str, sources: dict[str, bytes], args: argparse.Namespace) -> Iterator[Fault]:
    """An area's faults in a seeded order, each place as likely as any other."""
    paths = sorted(path for path in sources if path.startswith(AREAS[area]))
    faults = [fault for path in paths for fault in faults_in(path, sources[path])]
    if not args.anywhere:
        served, places = served_lines.find(args.work, args.arch), len(faults)
        faults = [fault for fault in faults if (fault.path, fault.line) in served]
        print(f"{area}: {len(faults):,} of {places:,} places are in lines that the deployments run")
    random.Random(args.seed + area).shuffle(faults)
    return iter(faults)


def ending(answer: dict[str, object], code: int) -> Ending:
    if code in (5, 6, 7):
        return {5: Ending.NO_BUILD, 6: Ending.CRASHES, 7: Ending.DIFFERS}[code]
    if code not in (0, 8):
        sys.exit(f"verify failed: {answer['error']}")
    reach = VerifySummary.model_validate(answer).reach
    if code == 8:
        return Ending.NOT_REACHED if reach and not reach[0].any_ran else Ending.INCONCLUSIVE
    return Ending.SURVIVES if reach[0].changes_code else Ending.SAME_CODE


def verify(fault: Fault, text: bytes, args: argparse.Namespace) -> Ending:
    folder = args.work / f"{Path(fault.path).name}-{fault.start}-{fault.kind}"
    result = folder / "result.json"
    if not result.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "fault.patch").write_bytes(fault.patch(text))
        (folder / "recipe.yaml").write_text(json.dumps({"extends": "upstream", "patches": ["fault.patch"]}))
        command = [sys.executable, "-m", "buildtool", "--json", "verify", str(folder), "--no-blame"]
        command += ["--arch", args.arch, "--kernels", "models", "--timeout", "120"]
        with (folder / "log").open("wb") as log:
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=log)
        answer = json.loads(done.stdout)
        result.write_text(json.dumps({"ending": ending(answer, done.returncode), "answer": answer}))
    return Ending(json.loads(result.read_text())["ending"])


def plant_next(queue: Iterator[Fault], sources: dict[str, bytes], args: argparse.Namespace) -> Ending:
    """Return how the queue's next fault that compiles ends."""
    for fault in queue:
        found = verify(fault, sources[fault.path], args)
        print(f"{fault.path}:{fault.line}, {fault.kind}: {found}", flush=True)
        if found is not Ending.NO_BUILD:
            return found
    sys.exit("An area has too few places for that many faults.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the patches and results")
    parser.add_argument("--faults", type=int, default=40, help="shared evenly among the areas")
    parser.add_argument("--area", action="append", choices=AREAS, help="by default all but cuda")
    parser.add_argument("--anywhere", action="store_true", help="also in lines that no deployment runs")
    parser.add_argument("--arch", default="cpu")
    parser.add_argument("--seed", default="1")
    parser.add_argument(
        "--jobs", type=int, default=1, help="faults that are verified at once, on a large card"
    )
    args = parser.parse_args()
    areas = args.area or [area for area in AREAS if area != "cuda"]
    if any((area == "cuda") == (args.arch == "cpu") for area in areas):
        parser.error("the area cuda needs a card's --arch, and the others need --arch cpu")

    project = Project(loading.load_recipe("upstream"), arch=(args.arch,), kernels="models")
    compiled = project.build(project.arches[0]).read_tree_inputs() & set(
        project.git.list_files(project.series.tree)
    )
    code = sorted(path for path in compiled if path.endswith((".c", ".cpp", ".cu", ".cuh")))
    sources = project.git.read_files(project.series.tree, code)
    queues = {area: drawn(area, sources, args) for area in areas}
    turns = [queues[areas[number % len(areas)]] for number in range(args.faults)]
    with ThreadPoolExecutor(args.jobs) as pool:
        counts = Counter(pool.map(lambda queue: plant_next(queue, sources, args), turns))
    print("\n| ending | faults |\n| --- | --- |")
    for found, count in counts.most_common():
        print(f"| {found} | {count} |")


if __name__ == "__main__":
    main()
