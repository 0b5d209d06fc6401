"""What a patch changes and whether it ran, with real compilers on the project in tree/."""

import shutil
from pathlib import Path

import pytest
from support import Repo, Series, run, write_recipe

from buildtool.builder import toolkit
from buildtool.changes.change_set import Coverage
from buildtool.changes.stages import SeriesStages
from buildtool.coverage import counters, coverage_planning
from buildtool.coverage.coverage_report import PatchCoverage
from buildtool.recipe import loading
from buildtool.state import store
from buildtool.targets import resolve, series_changes
from buildtool.targets.project import Project
from buildtool.verify import judge
from buildtool.verify.plan.build_pair import BuildPair

TREE = Path(__file__).parent / "tree"
HOT = "ggml-cpu/hot.cpp"


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    return Repo(tmp_path_factory.mktemp("kinds") / "repo", TREE)


@pytest.fixture
def series(tmp_path):
    return Series(tmp_path / "series", lambda name: (TREE / name).read_text())


@pytest.fixture
def project(repo, series, tmp_path):
    def make(arch="cpu"):
        source = {"repo": repo.path, "commit": repo.first}
        path = write_recipe(
            tmp_path / "kinds.yaml", source=source, patches=[series.folder], build={"arch": arch}
        )
        return Project(loading.load_recipe(path))

    return make


@pytest.fixture
def cuda(monkeypatch):
    """Two arches whose instructions differ in form. The tree needs only nvcc, not cuBLAS."""
    monkeypatch.setattr(toolkit.Toolkit, "missing_files", lambda kit: [])
    named, others = toolkit.find_installed_toolkits()
    if not any(120 in kit.sms for kit in named + others):
        pytest.skip("no nvcc for arch 120 is installed")
    return "86+120"


def plan_of(project):
    candidate = resolve.resolve(project)
    return series_changes.plan_coverage(project, BuildPair(candidate, candidate, "unpatched"))


def reached(project):
    """Each patch's reach after one run of the side build. No kernel is launched."""
    plan, trace = plan_of(project), Coverage()
    if plan.side_build:
        with store.scratch_folder("counts") as counts:
            run(plan.side_build / "llama-server", env=counters.counting_environment(counts))
            trace = counters.read_coverage(plan, counts)
    return [PatchCoverage.from_trace("cpu", change, trace) for change in plan.changes]


def rules_met(reach):
    return [rule for rule in ("any", "functions", "lines") if judge.meets_reach_rule(reach, rule)]


def counted(count):
    return count.changed, count.run


def missed(reach):
    return [(each.file, each.line, each.function) for each in reach.missed]


def line_of(text, file="model.cpp"):
    return next(n for n, line in enumerate((TREE / file).read_text().splitlines(), 1) if text in line)


RUN = {
    "statement": ("model.cpp", "total += 73", "total -= 73"),
    "macro": ("model.h", "COMMON_SCALE 3", "COMMON_SCALE 4"),
    "constant": ("model.h", "common_bias = 11", "common_bias = 12"),
    "table": ("model.cpp", "{41, 43, 47}", "{41, 44, 47}"),
    "default of a field": ("model.h", "width = 17", "width = 18"),
    "default argument": ("model.h", "extra = 31", "extra = 32"),
    "inline function": ("model.h", "n * 23", "n * 24"),
    "template": ("model.cpp", "n * N", "n + N"),
    "second line of a statement": ("model.cpp", "   inlined(n);", "   inlined(n + 1);"),
    "taken branch on one line": ("model.cpp", "sum += 83", "sum += 84"),
    "condition on one line": ("model.cpp", "n > 200", "n > 201"),
    "new assertion": ("model.cpp", "    total += extra;", "    CHECK(extra);\n    total += extra;"),
    "deleted line": ("model.cpp", "    total += extra;\n", ""),
    "deleted line of a case": ("model.cpp", "            total += 101;\n", ""),
    "emptied statement": ("model.cpp", "total += extra;", ";"),
    "statement that only marks a name as unused": ("model.cpp", "total += extra;", "(void)(extra);"),
    "line that holds only an exception's cleanup": ("model.cpp", "{131, 137}", "{131, 138}"),
    "optimized unit in an archive": (HOT, "n * step", "n + step"),
    "compiler flag": (
        "CMakeLists.txt",
        "if (GGML_CUDA)",
        "target_compile_options(archive PRIVATE -O1)\nif (GGML_CUDA)",
    ),
}
NOT_RUN = {
    "statement": ("model.cpp", "total += 71", "total -= 71", "total += 71"),
    "macro": ("model.h", "RARE_SCALE 5", "RARE_SCALE 6", "RARE_SCALE"),
    "constant with a local namesake": ("model.h", "rare_bias = 13", "rare_bias = 14", None),
    "table": ("model.cpp", "{53, 59, 61}", "{53, 60, 61}", "{53, 59, 61}"),
    "default of a field": ("model.h", "depth = 19", "depth = 20", None),
    "untaken branch on one line": ("model.cpp", "sum += 79", "sum += 80", "sum += 79"),
    "lambda that is never called": ("model.cpp", "x + 89", "x + 90", "x + 89"),
    "arm of a conditional": ("model.cpp", "later(n)", "later(n + 1)", "later(n)"),
    "last line shared with what follows its block": ("model.cpp", "sum += 149", "sum += 150", "sum += 149"),
    "line shared with the other branch": ("model.cpp", "total += 157", "total += 158", "total += 157"),
    "deleted line": ("model.cpp", "        total += 71;\n", "", "total += 71"),
    "deleted line of a case": ("model.cpp", "            total += 103;\n", "", "total += 103"),
    "emptied statement": ("model.cpp", "total += 71;", ";", "total += 71"),
    "deleted only line of a branch": ("model.cpp", "        sum += 139;\n", "", "sum += 139"),
    "emptied branch on one line": ("model.cpp", "sum += 79;", ";", "sum += 79"),
    "deleted last line of a block": ("model.cpp", "        sum += rare(n);\n", "", "sum += rare(n)"),
    "new function": ("model.cpp", "int total;", "int total;\nint spare() { return 1; }", None),
    "optimized unit": (HOT, "step = 109", "step = 110", None),
    "new branch on one line that is never taken": (
        "model.cpp",
        "    total += extra;",
        "    if (n > 3000) total ^= 1;\n    total += extra;",
        "total += extra",
    ),
    "definition": (
        "CMakeLists.txt",
        "if (GGML_CUDA)",
        "add_compile_definitions(rare=renamed)\nif (GGML_CUDA)",
        None,
    ),
    "linker flag": (
        "CMakeLists.txt",
        "if (GGML_CUDA)",
        "target_link_options(llama PRIVATE -Wl,-z,now)\nif (GGML_CUDA)",
        None,
    ),
}
NO_CODE = {
    "comment that moves an assertion": ("model.cpp", "int total;", "// The sum so far.\nint total;"),
    "layout": ("model.cpp", "    CHECK(n > 0);", "\n    CHECK( n>0 );"),
    "unused inline function": ("model.h", "n * 29", "n * 30"),
    "discarded branch": ("model.cpp", "n - 67", "n - 68"),
    "prototype": ("model.cpp", "int total;", "int other(int);\nint total;"),
    "code that is compiled out": (
        "model.cpp",
        "int total;",
        "#if 0\nint off() { return 1; }\n#endif\nint total;",
    ),
    "equal code that moves an assertion": (
        "model.cpp",
        "    CHECK(n > 0);",
        "    (void)n;\n    CHECK(0 < n);",
    ),
    "comment in a file of another build": ("kernels.cu", "n + 113;", "n + 113; // odd"),
}


@pytest.mark.compile
@pytest.mark.parametrize("kind", RUN)
def test_a_change_that_ran(series, project, kind):
    series.replace("change", *RUN[kind])
    [reach] = reached(project())
    assert counted(reach.lines) == (1, 1)
    assert rules_met(reach) == ["any", "functions", "lines"] and not reach.missed


@pytest.mark.compile
@pytest.mark.parametrize("kind", NOT_RUN)
def test_a_change_that_did_not_run(series, project, kind):
    *edit, named = NOT_RUN[kind]
    series.replace("change", *edit)
    [reach] = reached(project())
    assert reach.missed and reach.lines.run == 0
    assert rules_met(reach) == []
    if named:
        assert [(each.file, each.line) for each in reach.missed] == [("model.cpp", line_of(named))]


@pytest.mark.compile
@pytest.mark.parametrize("kind", NO_CODE)
def test_a_change_that_leaves_the_machine_code_alone(series, project, kind):
    series.replace("change", *NO_CODE[kind])
    [reach] = reached(project())
    assert str(reach).partition(";")[0] == "no machine code changed"
    assert bool(reach.uncompiled) == (kind == "code that is compiled out")
    assert "lines" in rules_met(reach)


@pytest.mark.compile
def test_source_files_that_the_build_does_not_compile_are_named(series, project):
    name = series.replace("invalid", "kernels.cu", "n + 113", "n +")
    series.write("script", "tool.py", "print(1)\n", new=True)
    invalid, script = reached(project())
    assert (invalid.uncompiled, script.uncompiled) == (("kernels.cu",), ())
    assert str(invalid) == f"no machine code changed; not compiled in this build: {name}"
    assert "lines" in rules_met(invalid)


@pytest.mark.compile
def test_branches_that_the_preprocessor_leaves_out_are_named(series, project):
    series.replace(
        "kept", "model.h", "#define RARE_SCALE", "#ifdef __linux__\n#define ON 1\n#endif\n#define RARE_SCALE"
    )
    series.replace(
        "left-out", "model.cpp", "total += 73;", "#ifdef _WIN32\nnot C++\n#else\ntotal += 75;\n#endif"
    )
    series.replace("comment", "model.cpp", "not C++\n", "not C++\n// as was said\n")
    kept, left_out, comment = reached(project())
    assert (kept.uncompiled, left_out.uncompiled, comment.uncompiled) == ((), ("model.cpp",), ())
    assert str(left_out).endswith("not compiled in this build: part of 0002-left-out.patch")


@pytest.mark.compile
def test_changes_are_found_once_and_with_no_side_build(series, project, monkeypatch):
    series.replace("host", "model.cpp", "total += 73", 'total += !std::getenv("HOST")')
    series.replace("header", "model.cpp", '#include "model.h"', '#include "model.h"\n#include <cstdlib>')
    series.replace("cuda", "kernels.cu", "n + 113", 'n + !getenv("DEVICE")')
    made = project()
    candidate = resolve.resolve(made)
    pair = BuildPair(candidate, resolve.resolve(made.build(made.arches[0], 0)), "unpatched")
    parts = series_changes.find_changes(made, pair)
    assert (parts.files, parts.switches) == (("kernels.cu", "model.cpp"), {"HOST", "DEVICE"})
    assert parts.shared_host_code and not list(candidate.built.folder.glob("reach/*/bin"))
    monkeypatch.setattr(
        "buildtool.changes.build_diff.BuildDiff.find_unit_changes",
        lambda survey: pytest.fail("surveyed again"),
    )
    assert series_changes.plan_coverage(made, pair).changes[0].places


@pytest.mark.compile
def test_a_new_line_that_moves_an_assertion_is_found_without_compiling(series, project, monkeypatch):
    series.replace("line", "model.cpp", "    CHECK(n > 0);", "    extra++;\n    CHECK(n > 0);")
    made = project()
    pair = BuildPair(resolve.resolve(made), resolve.resolve(made.build(made.arches[0], 0)), "unpatched")
    with monkeypatch.context() as patched:
        patched.setattr(
            "buildtool.changes.compile_commands.UnitCompiler.compile", lambda *_: pytest.fail("it compiled")
        )
        assert series_changes.find_changes(made, pair).shared_host_code
    assert len(series_changes.plan_coverage(made, pair).changes[0].places) == 1


@pytest.mark.compile
def test_each_rule_asks_for_more(series, project):
    series.replace(
        "lines",
        "model.cpp",
        "total += 71;\n        sum += rare(n);\n    } else {\n        total += 73",
        "total += 72;\n        sum += rare(n);\n    } else {\n        total += 74",
    )
    series.replace(
        "functions",
        "model.cpp",
        "params().width;\n}\n\nint rare(int n) {\n    int value = n",
        "params().width + 1;\n}\n\nint rare(int n) {\n    int value = -n",
    )
    lines, functions = reached(project())
    assert rules_met(lines) == ["any", "functions"]
    assert rules_met(functions) == ["any"]
    assert missed(functions) == [("model.cpp", line_of("int value"), "rare")]


@pytest.mark.compile
def test_a_later_patch_moves_rewrites_and_undoes_earlier_ones(series, project):
    series.replace("moved", "model.cpp", "total += 71", "total += 72")
    series.replace("rewritten", "model.cpp", "total += 73", "total += 74")
    series.replace("edited", "model.cpp", "    int value =", "    total *= 3;\n    int value =")
    series.replace("undone", "model.cpp", "sum += 83", "sum += 84")
    series.replace("mover", "model.cpp", "int total;", "int total;\nint other(int);\n")
    series.replace("rewriter", "model.cpp", "total += 74", "total += 75")
    series.replace("editor", "model.cpp", "total *= 3", "total *= 5")
    series.replace("undoer", "model.cpp", "sum += 84", "sum += 83")
    moved, rewritten, edited, undone, mover, rewriter, editor, undoer = reached(project())
    assert missed(moved) == [("model.cpp", line_of("total += 71") + 2, "common")]
    assert missed(edited) == missed(editor) == [("model.cpp", line_of("int value") + 2, "rare")]
    assert counted(rewriter.lines) == (1, 1)
    assert not any(reach.changes_code for reach in (rewritten, undone, mover, undoer))


@pytest.mark.compile
def test_a_new_unit_is_the_patch_s_code_and_the_headers_that_it_includes_are_not(series, project):
    series.write(
        "file", "new.cpp", '#include "model.h"\nint fresh(int n) {\n    return inlined(n);\n}\n', new=True
    )
    series.replace("listed", "CMakeLists.txt", "model.cpp", "model.cpp new.cpp")
    file, listed = reached(project())
    assert missed(file) == [("new.cpp", 2, "fresh"), ("new.cpp", 3, "fresh")]
    assert not listed.changes_code


@pytest.mark.compile
def test_the_side_build_is_made_once_and_touches_neither_build_nor_workspace(series, project, home):
    series.replace("change", "model.cpp", "total += 73", "total += 730")
    made = project()
    built = made.build(made.arches[0])
    plan = plan_of(made)

    def state():
        files = [*built.bin_dir.iterdir(), *home.glob("workspaces/*/build/**/*"), *plan.side_build.iterdir()]
        return {path: path.lstat().st_mtime_ns for path in files}

    before = state()
    assert counted(reached(project())[0].lines) == (1, 1)
    assert state() == before
    assert not any(path.suffix in (".gcda", ".gcno") for path in before)
    assert made.build(made.arches[0]).cached
    assert len(list(plan.side_build.parent.glob("units/*.o"))) == 1


@pytest.mark.compile
def test_a_compiler_with_no_gcov_says_so(series, project, monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name, **keys: None if "gcov" in name else which(name, **keys))
    series.replace("change", "model.cpp", "total += 73", "total *= 73")
    [reach] = reached(project())
    assert "has no gcov" in reach.unknown and "can't tell" in str(reach)
    assert counted(reach.lines) == (1, 0) and rules_met(reach) == ["any"]


def kernels(reach):
    return sorted(each.kernel for each in reach.missed if each.kernel)


@pytest.mark.services
def test_kernels_are_attributed_to_the_patches_that_change_their_code(series, project, cuda):
    series.replace(
        "comment", "kernels.cu", "static __global__ void complain", "\n\nstatic __global__ void complain"
    )
    series.replace("code", "kernels.cu", "N * 0.75f", "N * 0.5f")
    series.replace("host", "kernels.cu", "n + 113", "n + 114")
    series.replace("table", "kernels.cu", "{1.5f, 2.5f}", "{1.5f, 2.25f}")
    series.replace(
        "instance",
        "kernels.cu",
        "        complain<<<",
        "        second<3><<<1, 1>>>(nullptr, n);\n        complain<<<",
    )
    series.replace("bounds", "kernels.cu", "void first(", "void __launch_bounds__(1) first(")
    comment, code, host, table, instance, bounds = reached(project(cuda))
    assert not comment.changes_code
    assert (kernels(code), counted(code.lines)) == (["anon::second<2>"], (0, 0))
    assert (kernels(host), counted(host.lines)) == ([], (1, 1))
    assert (kernels(table), counted(table.lines)) == (["first"], (0, 0))
    assert kernels(bounds) == ["first"]
    assert (kernels(instance), counted(instance.lines)) == (["anon::second<3>"], (1, 0))


@pytest.mark.services
def test_a_patch_that_leaves_a_units_text_alone_costs_no_compilation(series, project, cuda, monkeypatch):
    compiled_stages = []
    compile_kernels = SeriesStages.compile_kernels

    def record(stages, versions):
        compiled_stages.extend(version.stage for version in versions)
        return compile_kernels(stages, versions)

    monkeypatch.setattr(SeriesStages, "compile_kernels", record)
    series.replace("instance", "kernels.cu", "complain<<<", "second<3><<<1, 1>>>(nullptr, n); complain<<<")
    series.replace("macro", "model.h", "#define RARE_SCALE", "#define UNUSED_SCALE 7\n#define RARE_SCALE")
    series.replace("table", "kernels.cu", "{1.5f, 2.5f}", "{1.5f, 2.25f}")
    assert [kernels(reach) for reach in reached(project(cuda))] == [["anon::second<3>"], [], ["first"]]
    assert compiled_stages == [2]


@pytest.mark.services
@pytest.mark.parametrize(("use", "changed"), [("N * 0.75f * M", ["2"]), ("N * 0.75f", ["1", "2"])])
def test_an_instance_that_only_gains_an_argument_is_unchanged(series, project, cuda, use, changed):
    text = series.read("kernels.cu").replace("<int N>", "<int N, int M = 1>").replace("N * 0.75f", use)
    series.write(
        "more", "kernels.cu", text.replace("complain<<<", "second<2, 2><<<1, 1>>>(nullptr, n); complain<<<")
    )
    (reach,) = reached(project(cuda))
    assert kernels(reach) == [f"anon::second<2, {m}>" for m in changed]


@pytest.mark.services
def test_a_kernel_that_changed_for_another_arch_is_not_reached_by_a_launch(series, project, cuda):
    series.replace("newer", "kernels.cu", "N * 0.75f", "N * (__CUDA_ARCH__ >= 1200 ? 0.5f : 0.75f)")
    plan = plan_of(project(cuda))
    (kernel,) = plan.changes[0].kernels
    assert [kernel.symbol in plan.kernels_unchanged_on(cards) for cards in ([86], [89], [120])] == [
        True,
        True,
        False,
    ]


@pytest.mark.services
def test_a_binary_from_elsewhere_gives_its_kernels(series, project, cuda):
    series.replace("table", "kernels.cu", "{3.5f, 4.5f}", "{3.5f, 4.25f, 1}")
    made = project(cuda)
    old, new = (made.build(made.arches[0], prefix).bin_dir for prefix in (0, 1))
    plan = coverage_planning.plan_for_binaries([*old.iterdir()], [*new.iterdir()])
    reach = PatchCoverage.from_trace(None, plan.changes[0], Coverage())
    assert kernels(reach) == ["anon::second<2>"]
    assert "built elsewhere" in reach.unknown
    symbol = plan.changes[0].kernels[0].symbol
    assert counted(
        PatchCoverage.from_trace(None, plan.changes[0], Coverage(kernels=frozenset([symbol]))).kernels
    ) == (1, 1)
