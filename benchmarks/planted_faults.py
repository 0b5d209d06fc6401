"""Plant faults in the default pin, and count how `verify` ends on each.

python benchmarks/planted_faults.py --work DIR --faults 40
python benchmarks/planted_faults.py --work DIR --faults 10 --area cuda --arch 90 --jobs 5
python benchmarks/planted_faults.py --work DIR --realistic
python benchmarks/planted_faults.py --work DIR --realistic --arch 90 --jobs 10

Mechanical faults lie at seeded random places: in the lines that run when the four deployments are served, or with
--anywhere in any that is compiled. Realistic faults are those of realistic_faults.yaml: the host's with --arch cpu,
and CUDA's with a card's. Each is first shown to change an answer, and their harmless twins are verified as one series.
The recipe that is verified names no model. Each result is kept in DIR, so an interrupted run carries on.
"""

import argparse
import random
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import realistic_faults
import served_lines
from fault_catalog import make_patch, read_faults
from fault_verification import Ending, verify_patches
from tree_sitter import Node

from buildtool.changes import syntax
from buildtool.recipe import loading
from buildtool.targets.project import Project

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
        return make_patch(self.path, text, planted)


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


def verify(fault: Fault, text: bytes, args: argparse.Namespace) -> Ending:
    folder = args.work / f"{Path(fault.path).name}-{fault.start}-{fault.kind}"
    return verify_patches(folder, {"fault.patch": fault.patch(text)}, args.arch)


def plant_next(queue: Iterator[Fault], sources: dict[str, bytes], args: argparse.Namespace) -> Ending:
    """Return how the queue's next fault that compiles ends."""
    for fault in queue:
        found = verify(fault, sources[fault.path], args)
        print(f"{fault.path}:{fault.line}, {fault.kind}: {found}", flush=True)
        if found is not Ending.NO_BUILD:
            return found
    sys.exit("An area has too few places for that many faults.")


def plant_realistic(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Plant the chosen realistic faults, and print their table."""
    is_cuda = args.arch != "cpu"
    if args.one_build and is_cuda:
        parser.error("--one-build needs --arch cpu")
    if args.area or args.anywhere:
        parser.error("--area and --anywhere are for mechanical faults; choose realistic ones with --only")
    faults = {fault.name: fault for fault in read_faults() if fault.file.startswith(AREAS["cuda"]) == is_cuda}
    if unknown := set(args.only or ()) - faults.keys():
        parser.error(
            f"arch {args.arch} has no fault {', '.join(sorted(unknown))}. It has: {', '.join(faults)}"
        )
    chosen = [fault for name, fault in faults.items() if not args.only or name in args.only]
    batch = realistic_faults.FaultBatch(chosen, args.work.resolve(), args.arch, is_switched=args.one_build)
    batch.run(jobs=args.jobs, verifies=not args.no_verify)


def plant_mechanical(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Plant a seeded draw of mechanical faults, and print how many ended in each way."""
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
    realistic = parser.add_argument_group("realistic faults")
    realistic.add_argument("--realistic", action="store_true", help="plant these, and no mechanical ones")
    realistic.add_argument(
        "--only", action="append", metavar="NAME", help="plant this fault; may be repeated"
    )
    realistic.add_argument("--no-verify", action="store_true", help="run only the demonstrations")
    realistic.add_argument(
        "--one-build",
        action="store_true",
        help="run the demonstrations on one CPU build, in which a variable chooses the fault",
    )
    args = parser.parse_args()
    if args.realistic:
        plant_realistic(parser, args)
    elif args.only or args.no_verify or args.one_build:
        parser.error("--only, --no-verify and --one-build need --realistic")
    else:
        plant_mechanical(parser, args)


if __name__ == "__main__":
    main()
