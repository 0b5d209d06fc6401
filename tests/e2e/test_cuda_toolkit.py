"""The managed toolkit and real nvcc, on the miniature project: no GPU and no driver are needed."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import registries
from elftools.elf.elffile import ELFFile
from support import MINI, Series, program, run, sha256, write_recipe

from buildtool.changes import cubins


@pytest.fixture
def patches(tmp_path):
    return Series(tmp_path / "patches")


@pytest.fixture
def recipe(mini, patches, tmp_path, no_gpu):
    def write(**build):
        source = {"repo": mini.path, "commit": mini.first}
        build = {"arch": 86, "cuda_toolkit": "managed", **build}
        return write_recipe(tmp_path / "cuda.yaml", source=source, patches=[patches.folder], build=build)

    return write


def test_a_cuda_build_links_with_no_driver_and_is_never_passed_unrun(cli, recipe, tmp_path):
    answer = cli("build", recipe(), "--smoke").exits(0)
    assert "The smoke test was not run" in answer.said
    folder = Path(answer["builds"][0]["bin_dir"])
    with (folder / "libggml-cuda.so").open("rb") as file:
        dynamic = ELFFile(file).get_section_by_name(".dynamic")
        assert {"libcuda.so.1", "libcublas.so.13"} <= {tag.needed for tag in dynamic.iter_tags("DT_NEEDED")}
        assert [tag.runpath for tag in dynamic.iter_tags("DT_RUNPATH")] == ["$ORIGIN"]
    assert not [name for name in os.listdir(folder) if name.startswith("libcuda.")]
    for command, code in (("smoke", 6), ("verify", 6), ("publish", 9)):
        answer = cli(command, recipe()).exits(code)
        assert not answer["passed"]
        assert "built and not run" in answer.error


def test_a_plan_is_made_from_builds_that_cannot_run_here(cli, recipe, patches):
    path = recipe()
    cli("build", path).exits(0)
    patches.harmless()
    cli("build", path).exits(0)
    answer = cli("plan", path).exits(0)
    assert answer["builds"][0]["cached"] and answer["planned"] and not answer["whole_plan"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("set(GGML_CUDA_GRAPHS OFF)", "CUDA graphs are off"),
        ("set(GGML_CUDA OFF)", "has no CUDA code"),
        ("set(CMAKE_CUDA_ARCHITECTURES 75)", "CUDA code is for arch 75"),
    ],
)
def test_a_tree_that_overrules_what_was_asked(cli, recipe, patches, line, words):
    patches.insert("overrule", "CMakeLists.txt", "if (LLAMA_CURL)", line)
    assert words in cli("build", recipe()).exits(5).error


def test_a_suffix_reaches_nvcc_and_the_manifest(cli, recipe):
    path = recipe(arch="90a+120f", cmake={"CMAKE_CUDA_FLAGS": "-compress-mode=size"})
    (artifact,) = cli("publish", path, "--allow-unverified").exits(0)["artifacts"]
    assert artifact["arch"] == "90a+120f" and "-sm90a_120f-" in artifact["name"]
    published = json.loads(Path(artifact["manifest"]).read_text())
    assert (published["requires"]["sms"], published["requires"]["suffixed"]) == ([90, 120], ["90a", "120f"])
    folder = Path(cli("build", path)["builds"][0]["bin_dir"])
    assert json.loads((folder.parent / "build.json").read_text())["compressed"]


@pytest.mark.slow  # two builds with nvcc for each engine
def test_a_change_that_only_the_host_pass_of_nvcc_sees(cli, recipe, patches, engine):
    code = '#ifndef __CUDA_ARCH__\nextern "C" const char *mark() { return "mark one"; }\n#endif'
    path = patches.folder / patches.write(
        "host", "cuda/kernel.cu", f"{(MINI / 'cuda/kernel.cu').read_text()}{code}\n"
    )
    for mark in ("mark one", "mark two"):
        path.write_text(path.read_text().replace("mark one", mark))
        folder = cli("build", recipe()).exits(0)["builds"][0]["bin_dir"]
        assert mark.encode() in Path(folder, "libggml-cuda.so").read_bytes()


@pytest.mark.slow  # four builds with nvcc for each engine
def test_outside_files_of_cuda_code_count_by_content(cli, recipe, patches, tmp_path, engine):
    code = '#include <mark.h>\nextern "C" const char *word();\n'
    code += 'extern "C" const char *mark(int a) { return a ? MARK : word(); }'
    patches.write("mark", "cuda/kernel.cu", f"{(MINI / 'cuda/kernel.cu').read_text()}{code}\n")
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir(), second.mkdir()
    lines = f"target_include_directories(ggml-cuda PRIVATE {first} {second})\n"
    lines += f"target_link_libraries(ggml-cuda PRIVATE -L{second} -lword)"
    patches.insert("folders", "cuda/CMakeLists.txt", "if (GGML_CUDA_GRAPHS)", lines)
    for folder, mark, word in (
        (second, "m1", "w1"),
        (second, "m2", "w1"),
        (first, "m3", "w1"),
        (first, "m3", "w2"),
    ):
        (folder / "mark.h").write_text(f'#define MARK "mark {mark}"\n')
        (second / "word.c").write_text(f'const char *word(void) {{ return "word {word}"; }}')
        run(
            "sh",
            "-c",
            "gcc -fPIC -c word.c && ar rcD libword.a word.o && touch -d 2001-01-01 ../*/mark.h *",
            cwd=second,
        )
        library = Path(
            cli("build", recipe()).exits(0)["builds"][0]["bin_dir"], "libggml-cuda.so"
        ).read_bytes()
        assert f"mark {mark}".encode() in library
        assert f"word {word}".encode() in library


@pytest.mark.slow  # it installs a second toolkit
def test_a_card_that_cuda_13_dropped_gets_a_toolkit_from_conda_forge(cli, recipe):
    program("micromamba")
    assert "managed CUDA 12.9" in cli("build", recipe(arch=61)).exits(0).said


def install_cuda_12_0(folder):
    """The driver's stub and NVML's header only satisfy the linker, so those of a later release will do."""
    options = ["--yes", "--override-channels", "--channel", "conda-forge", "--prefix", folder]
    compiler = ["cuda-version=12.0", "cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cccl", "libcublas-dev"]
    run(program("micromamba"), "create", *options, *compiler)
    stubs = ["cuda-driver-dev=12.2", "cuda-driver-dev_linux-64=12.2", "cuda-nvml-dev=12.2"]
    run("micromamba", "install", "--no-deps", *options, *stubs)


@pytest.mark.slow  # it installs a third toolkit
def test_the_kernels_of_cuda_12_0_are_read(cli, recipe, patches, tmp_path, monkeypatch):
    """The cuobjdump of CUDA 13 calls this toolkit's code for printf an invalid ELF."""
    install_cuda_12_0(tmp_path / "cuda-12.0")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda-12.0"))

    def build_and_read(name):
        answer = cli("build", recipe(cuda_toolkit="12.0")).exits(0)
        library = Path(answer["builds"][0]["bin_dir"], "libggml-cuda.so")
        return cubins.read_kernels(cubins.extract_cubins([library], tmp_path / name))

    reporters = '#include <cstdio>\n__global__ void report(int x) { printf("%d\\n", x + 1); }\n'
    reporters += '__global__ void complain() { printf("line %d\\n", __LINE__); }'
    patches.insert("reporters", "cuda/kernel.cu", "__global__ void twice", reporters)
    before = build_and_read("before")
    patches.replace("change", "cuda/kernel.cu", "x + 1", "x +\n2")
    after = build_and_read("after")
    assert len(after) == 3
    # The patch moves `complain` from line 7 to line 8, which is no change.
    changed = cubins.changed_symbols_by_arch(before, after, moved={(7, 8)})
    assert {sm: [kernel.name for kernel in cubins.demangle_kernels(changed[sm])] for sm in changed} == {
        86: ["report"]
    }


def test_a_host_compiler_that_the_toolkit_rejects(cli, recipe, tmp_path, monkeypatch):
    """The default g++ claims a version from the future, which the real toolkit's own check refuses."""
    for name, real, flags in (
        ("g++", "g++", "-U__GNUC__ -D__GNUC__=99"),
        ("g++-1", "g++", ""),
        ("gcc-1", "gcc", ""),
    ):
        script = tmp_path / "bin" / name
        script.parent.mkdir(exist_ok=True)
        script.write_text(f'#!/bin/sh\nexec {shutil.which(real)} {flags} "$@"\n')
        script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    assert f"since a trial compile fails with {tmp_path}/bin/g++" in cli("build", recipe()).exits(0).said
    monkeypatch.setenv("CXX", "g++")
    answer = cli("build", recipe()).exits(5)
    assert "rejects the host compiler: gcc versions later than" in answer.error
    assert "Configure" not in answer.said


@pytest.mark.slow  # it packs, pushes and unpacks all of cuBLAS
def test_an_unverified_cuda_archive_with_its_runtime(cli, recipe, patches, repository, tmp_path, monkeypatch):
    patches.harmless()
    (artifact,) = cli("publish", recipe(), "--allow-unverified", "--with-runtime").exits(0)["artifacts"]
    assert (artifact["verdict"], "-cuda13.0-sm86-" in artifact["name"]) == ("unverified", True)
    requires = json.loads(Path(artifact["manifest"]).read_text())["requires"]
    assert (requires["driver"], requires["sms"], "libcuda.so.1" in requires["libraries"]) == (580, [86], True)
    assert Path(artifact["reference"]).is_file()
    assert "no NVIDIA GPU" in cli("install", artifact["path"], "--prefix", "opt").exits(9).error
    assert cli("verify", artifact["path"]).exits(6).error_id == "archive-cannot-run-here"
    monkeypatch.setenv("BUILDTOOL_HOME", str(tmp_path / "empty"))
    cli("install", artifact["path"], "--prefix", "opt", "--force").exits(0)
    assert f"libcublas.so.13 => {tmp_path}/opt/" in run("ldd", tmp_path / "opt/current/libggml-cuda.so")
    assert (tmp_path / "opt/current/libcublas.so.13").resolve().is_relative_to(tmp_path / "opt/runtime")

    carried = cli("publish", "--from", "artifacts", "--allow-unverified", "--to", repository).exits(0)
    image = carried["artifacts"][0]["image"]
    shared, own = registries.inspect(image)["Layers"][-2:]
    assert (shared, own) == (f"sha256:{sha256(Path(artifact['runtime']))}", f"sha256:{artifact['sha256']}")
    moving = f"{repository}:cuda-cuda13.0-sm86-{os.uname().machine}"
    # That tag names only verified builds.
    assert cli("install", moving).exits(9).error_id == "registry-reference-missing"
    container = registries.Container(image, tmp_path / "container")
    started = subprocess.run(container.command("--version"), capture_output=True, text=True)
    assert (started.returncode, "finds no CUDA device" in started.stderr) == (1, True)
    # The loader finds all in the image but the driver, which a container gets from its host.
    trace = ["/bin/sh", "-c", "LD_TRACE_LOADED_OBJECTS=1 llama-server"]
    loaded = run(*container.command(entrypoint=trace))
    assert re.findall(r"(\S+) => not found", loaded) == ["libcuda.so.1"]
    assert "libcublas.so.13 => /cudart-" in loaded
