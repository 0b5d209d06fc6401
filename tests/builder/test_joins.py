"""Files that a `kernels: models` build compiles as one unit, with real CMake and nvcc on a small tree."""

from pathlib import Path

import pytest
from support import Repo, Series, run, write_recipe

from buildtool.builder import toolkit
from buildtool.builder.kernels import kernel_pruning, unity_build
from buildtool.recipe import loading
from buildtool.recipe.schema import Source
from buildtool.source import fetch
from buildtool.source.gitstore import GitStore
from buildtool.targets import resolve, series_changes
from buildtool.targets.project import Project
from buildtool.verify.plan.build_pair import BuildPair

CUDA = "ggml/src/ggml-cuda"
TREE = {
    "CMakeLists.txt": f"""\
cmake_minimum_required(VERSION 3.18)
project(joins CXX CUDA)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${{CMAKE_BINARY_DIR}}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${{CMAKE_BINARY_DIR}}/bin)
add_subdirectory(common)
add_subdirectory({CUDA})
add_executable(llama-server main.cpp)
target_link_libraries(llama-server PRIVATE llama)
add_dependencies(llama-server ggml-cuda)
""",
    "main.cpp": '#include <cstdio>\nint map(), mod();\nint main() { printf("%d %d", map(), mod()); }\n',
    "common/CMakeLists.txt": "add_library(llama\n    ngram-map.cpp # a comment (\n    ngram-mod.cpp)\n",
    "common/ngram-map.cpp": "static int one() { return 1; }\nint map() { return one(); }",
    "common/ngram-mod.cpp": "static int two() { return 2; }\nint mod() {\n    return two();\n}\n",
    f"{CUDA}/CMakeLists.txt": """\
file(GLOB SOURCES "*.cu")
add_library(ggml-cuda ${SOURCES})
target_compile_definitions(ggml-cuda PUBLIC GGML_CUDA_USE_GRAPHS)
""",
    f"{CUDA}/acc.cu": "__global__ void acc(float *x) { *x += 3; }\n",
    f"{CUDA}/pad.cu": "__global__ void pad(float *x) { *x *= 5; }\n",
    f"{CUDA}/wkv.cu": "#define GGML_ABORT(...)\nvoid ggml_cuda_op_rwkv_wkv6() {\n}\n",
}


@pytest.fixture
def series(tmp_path):
    return Series(tmp_path / "series", TREE.__getitem__)


@pytest.fixture
def recipe(series, tmp_path, monkeypatch):
    monkeypatch.setattr(
        toolkit.Toolkit, "missing_files", lambda kit: []
    )  # the tree needs nvcc, and no cuBLAS
    named, others = toolkit.find_installed_toolkits()
    if not any(86 in kit.sms for kit in named + others):
        pytest.skip("no nvcc is installed")
    repo = Repo(tmp_path / "repo")
    source = {"repo": repo.path, "commit": repo.commit(TREE)}
    build = {"arch": 86, "kernels": "models"}
    return write_recipe(tmp_path / "joins.yaml", source=source, patches=[series.folder], build=build)


def units_of(files, tmp_path):
    repo, git = Repo(tmp_path / "repo"), GitStore()
    commit = fetch.fetch_pin(git, Source(repo=str(repo.path), commit=repo.commit(TREE | files)), None)
    return unity_build.make_unity_tree(git, git.tree_of(commit), apart=(), has_projector=False).units


@pytest.mark.parametrize(
    "listing",
    [
        "add_library(llama ngram-map.cpp)\nadd_library(other ngram-mod.cpp)",
        "add_library(llama ngram-map.cpp ngram-mod.cpp)\nadd_executable(tool ngram-mod.cpp)",
        "add_library(llama ngram-map.cpp\n# ngram-mod.cpp\n)",
        'file(GLOB ALL "*.cpp")\nset_source_files_properties(ngram-mod.cpp PROPERTIES COMPILE_OPTIONS -O0)',
    ],
)
def test_files_that_may_have_other_flags_or_targets_stay_apart(listing, tmp_path):
    units = units_of({"common/CMakeLists.txt": listing}, tmp_path)
    assert units == {f"{CUDA}/acc.cu": [f"{CUDA}/acc.cu", f"{CUDA}/pad.cu"]}


@pytest.mark.services
def test_a_change_in_a_joined_file_is_named_by_its_own_file(recipe, series):
    series.replace("host", "common/ngram-mod.cpp", "return two();", "return two() + 5;")
    series.replace("kernel", f"{CUDA}/pad.cu", "5", "7")
    project = Project(loading.load_recipe(recipe))
    candidate = resolve.resolve(project)
    assert run(candidate.binary) == "1 7"
    assert candidate.built.record.kernels.units_saved == 2
    host, kernel = series_changes.plan_coverage(project, BuildPair(candidate, candidate, "unpatched")).changes
    assert [(place.file, place.line) for place in host.places] == [("common/ngram-mod.cpp", 3)]
    assert [(each.name, each.file) for each in kernel.kernels] == [("pad", f"{CUDA}/pad.cu")]


@pytest.mark.services
def test_files_that_clash_are_compiled_apart_and_a_mistake_is_still_an_error(cli, recipe, series):
    name = series.write("mod", "common/ngram-mod.cpp", "int mod() { return 2 }\n")
    assert "ngram-mod.cpp:1" in cli("build", recipe).exits(5).error
    project = Project(loading.load_recipe(recipe))
    assert kernel_pruning.read_unjoinable_files(project.git, project.base.commit) == []

    path = series.folder / name
    clash = "static int one() { return 4; } int mod() { return one(); }"
    path.write_text(path.read_text().replace("int mod() { return 2 }", clash))
    answer = cli("build", recipe).exits(0)
    assert "each is compiled apart: common/ngram-map.cpp, common/ngram-mod.cpp" in answer.said
    assert run(Path(answer["builds"][0]["bin_dir"], "llama-server")) == "1 4"
    assert cli("build", recipe).exits(0)["builds"][0]["cached"]
