"""Shows that realistic faults change an answer and that their twins don't, verifies both, and prints a table."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path

import fault_catalog
from fault_catalog import RealisticFault, Version
from fault_demonstrations import ServerUnderTest, collect_answers
from fault_verification import Ending, verify_patches, write_recipe

from buildtool.errors import BuildError
from buildtool.recipe import loading
from buildtool.server.client import ServerFailure
from buildtool.state import store
from buildtool.targets.project import Project


class Showing(StrEnum):
    """What came of a fault's demonstration."""

    REAL = "changes an answer"
    NO_CHANGE = "changes no answer"
    TWIN_DIFFERS = "its twin changes an answer"
    FAILS = "a build or a server failed"


@dataclass(frozen=True)
class FaultBatch:
    """Realistic faults of one arch, and the folder that keeps their patches, logs and results."""

    faults: Sequence[RealisticFault]
    work: Path
    arch: str
    # Whether the demonstrations run on one build, in which a variable chooses the fault.
    is_switched: bool

    def run(self, *, jobs: int, verifies: bool) -> None:
        """Demonstrate the faults one by one, verify up to `jobs` of them meanwhile, and print the results."""
        showings = {}
        verifications: dict[str, Future[Ending]] = {}
        with ThreadPoolExecutor(jobs) as pool:
            for fault in self.faults:
                showings[fault.name] = self._demonstrate(fault)
                print(f"{fault.name}: {showings[fault.name]}", flush=True)
                if verifies:
                    patches = self._series([fault], fault_catalog.faulty_text)
                    verifications[fault.name] = pool.submit(self._verify, fault.name, patches)
            if verifies:
                verifications["twins"] = pool.submit(self._verify, "twins", self._twins)
        self._print_table(showings, {name: future.result() for name, future in verifications.items()})

    @cached_property
    def _sources(self) -> dict[str, bytes]:
        project = Project(loading.load_recipe("upstream"))
        return project.git.read_files(project.series.tree, sorted({fault.file for fault in self.faults}))

    def _series(self, faults: Sequence[RealisticFault], version: Version) -> dict[str, bytes]:
        return fault_catalog.make_series(faults, version, self._sources)

    @cached_property
    def _twins(self) -> dict[str, bytes]:
        return self._series(self.faults, fault_catalog.twin_text)

    def _folder(self, name: str, patches: Mapping[str, bytes]) -> Path:
        """Return the folder of a series. Its name has a digest, so that an edited fault finds no old result."""
        digest = store.digest_json([patch.decode() for patch in patches.values()])
        return self.work / f"{name}-{self.arch}-{digest[:8]}"

    def _verify(self, name: str, patches: Mapping[str, bytes]) -> Ending:
        ending = verify_patches(self._folder(name, patches), patches, self.arch)
        print(f"verify {name}: {ending}", flush=True)
        return ending

    def _build(self, name: str, patches: Mapping[str, bytes], prefix: int | None = None) -> Path:
        """Return the llama-server of a series, or of its first `prefix` patches."""
        recipe = write_recipe(self._folder(name, patches), patches)
        project = Project(loading.load_recipe(recipe), arch=(self.arch,), kernels="models")
        return project.build(project.arches[0], prefix).bin_dir / "llama-server"

    @cached_property
    def _unpatched_server(self) -> ServerUnderTest:
        # A recipe without patches could be built with fewer CUDA kernels than the faults are.
        return ServerUnderTest(self._build("twins", self._twins, prefix=0))

    @cached_property
    def _switched_binary(self) -> Path:
        return self._build("switched", self._series(self.faults, fault_catalog.switched_text))

    @cached_property
    def _twins_server(self) -> ServerUnderTest:
        if self.is_switched:
            return ServerUnderTest(self._switched_binary, {fault_catalog.TWINS_VARIABLE: "1"})
        return ServerUnderTest(self._build("twins", self._twins))

    def _faulty_server(self, fault: RealisticFault) -> ServerUnderTest:
        if self.is_switched:
            return ServerUnderTest(self._switched_binary, {fault.variable: "1"})
        return ServerUnderTest(self._build(fault.name, self._series([fault], fault_catalog.faulty_text)))

    def _demonstrate(self, fault: RealisticFault) -> Showing:
        """Compare the answers of the unpatched build, the twins and a fault. A kept comparison is not made again."""
        digest = store.digest_json([fault.model_dump(mode="json"), self.arch, self.is_switched])
        folder = self.work / "demonstrations" / f"{fault.name}-{digest[:8]}"
        kept = folder / "answers.json"
        if not kept.exists():
            folder.mkdir(parents=True, exist_ok=True)
            # Every fault needs these two, so a failure to build them ends the run.
            servers = {"unpatched": self._unpatched_server, "twins": self._twins_server}
            try:
                servers["faulty"] = self._faulty_server(fault)
                new_answers = {
                    role: collect_answers(fault.demonstration, server, folder / f"{role}.log")
                    for role, server in servers.items()
                }
            except (BuildError, ServerFailure) as failure:
                print(f"{fault.name}: {failure}\nThe servers' logs are in {folder}.", flush=True)
                return Showing.FAILS
            store.write_json(kept, new_answers)
        answers = store.read_json(kept)
        if answers["twins"] != answers["unpatched"]:
            return Showing.TWIN_DIFFERS
        return Showing.NO_CHANGE if answers["faulty"] == answers["unpatched"] else Showing.REAL

    def _print_table(self, showings: Mapping[str, Showing], endings: Mapping[str, Ending]) -> None:
        print("\n| fault | kind | needs | demonstration | verify |\n| --- | --- | --- | --- | --- |")
        for fault in self.faults:
            ending = endings.get(fault.name, "not run")
            print(f"| {fault.name} | {fault.kind} | {fault.needs} | {showings[fault.name]} | {ending} |")
        real_names = [name for name, showing in showings.items() if showing is Showing.REAL]
        print(f"\n{len(real_names)} of {len(self.faults)} faults are shown to be real.")
        if endings:
            caught = sum(endings[name] is Ending.DIFFERS for name in real_names)
            print(f"verify exits 7 on {caught} of those {len(real_names)}.")
            twins_pass = endings["twins"] in (Ending.SURVIVES, Ending.SAME_CODE)
            print("The twins pass." if twins_pass else f"The twins don't pass: {endings['twins']}.")
