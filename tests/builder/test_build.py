import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile
from support import BUILDTOOL, MINI, Repo, run

from buildtool.builder import cmake

pytestmark = pytest.mark.compile

GREETING = '#define GREETING "mini"'


def build(cli, path, *words):
    return cli("build", path, *words).exits(0)["builds"][0]


def version(built):
    return run(Path(built["bin_dir"], "llama-server"), "--version").strip()


def compiled(home):
    """The sources that the newest build compiled."""
    log = max((home / "logs").glob("*-build-*"), key=lambda path: path.stat().st_mtime_ns).read_text()
    return sorted(re.findall(r"Building \w+ object .*/(\S+)\.o$", log, re.MULTILINE))


def test_a_build_is_relocatable_and_kept(cli, recipe, mini, fresh_home, tmp_path):
    first, second = build(cli, recipe()), build(cli, recipe())
    assert (first["cached"], first["tree"], first["arch"]) == (False, mini.tree(), "cpu")
    assert second == first | {"cached": True, "cache": None}
    assert sorted(os.listdir(first["bin_dir"])) == [
        "libllama.so",
        "libllama.so.1",
        "libllama.so.1.2.3",
        "llama-server",
    ]
    with Path(first["bin_dir"], "llama-server").open("rb") as file:
        tags = ELFFile(file).get_section_by_name(".dynamic").iter_tags("DT_RUNPATH")
        assert [tag.runpath for tag in tags] == ["$ORIGIN"]
    shutil.copytree(first["bin_dir"], tmp_path / "elsewhere", symlinks=True)
    shutil.rmtree(fresh_home)
    assert version({"bin_dir": tmp_path / "elsewhere"}) == "mini"


def test_with_no_arch_and_no_gpu_it_builds_for_the_cpu_and_says_so(cli, recipe, no_gpu):
    answer = cli("build", recipe(build={"arch": None})).exits(0)
    assert answer["builds"][0]["arch"] == "cpu"
    assert "building for the CPU" in answer.said


def test_reference_and_patched_build_share_objects(cli, recipe, patches, fresh_home):
    build(cli, recipe())
    assert compiled(fresh_home) == ["generate.c", "llama.c", "main.c"]
    patches.harmless()
    build(cli, recipe())
    assert compiled(fresh_home) == ["llama.c"]


def test_an_edited_patch_is_rebuilt(cli, recipe, patches):
    path = patches.folder / patches.replace("name", "src/llama.h", GREETING, '#define GREETING "one"')
    assert version(build(cli, recipe())) == "one"
    path.write_text(path.read_text().replace("one", "two"))
    assert version(build(cli, recipe())) == "two"


def test_a_changed_option_or_default_is_rebuilt(cli, recipe, patches):
    assert version(build(cli, recipe())) == "mini"
    assert version(build(cli, recipe(build={"cmake": {"MINI_LOUD": "on"}}))) == "mini!"
    patches.replace("loud", "CMakeLists.txt", '--version" OFF', '--version" ON')
    assert version(build(cli, recipe())) == "mini!"


def test_added_and_removed_sources(cli, recipe, patches, fresh_home):
    def exports_extra():
        return b"extra_function" in Path(build(cli, recipe())["bin_dir"], "libllama.so").read_bytes()

    assert not exports_extra()
    patches.write("add", "src/extra.c", "int extra_function(void) { return 1; }\n", new=True)
    assert exports_extra()
    patches.write("remove", "src/extra.c", None)
    patches.harmless()
    assert not exports_extra()


def test_a_new_header_that_hides_an_old_one(cli, recipe, patches, fresh_home, engine):
    build(cli, recipe())
    patches.write(
        "hide", "override/llama.h", (MINI / "src/llama.h").read_text().replace("mini", "new"), new=True
    )
    assert version(build(cli, recipe())) == "new"


def test_a_compiler_changed_behind_its_wrapper(cli, recipe, patches, tmp_path, monkeypatch, engine):
    patches.replace("macro", "src/llama.h", GREETING, '#define GREETING (MARK ? "one" : "zero")')
    inner, outer = tmp_path / "inner", tmp_path / "cc"
    outer.write_text(f'#!/bin/sh\nexec {inner} "$@"\n')
    monkeypatch.setenv("CC", str(outer))
    for mark, expected in enumerate(("zero", "one")):
        inner.write_text(f'#!/bin/sh\nexec gcc -DMARK={mark} "$@"\n')
        inner.chmod(0o755)
        outer.chmod(0o755)
        assert version(build(cli, recipe())) == expected


def test_flags_in_the_shell_are_ignored_aloud(cli, recipe, fresh_home, monkeypatch):
    monkeypatch.setenv("CFLAGS", "--no-such-flag")
    assert "Ignoring CFLAGS" in cli("build", recipe()).exits(0).said


def test_a_damaged_build_or_workspace_is_not_trusted(cli, recipe, fresh_home):
    first = build(cli, recipe())
    library = Path(first["bin_dir"], "libllama.so").resolve()
    library.chmod(0o755)
    library.write_bytes(library.read_bytes() + b"x")
    header = next(fresh_home.glob("workspaces/*/src/src/llama.h"))
    header.write_text(header.read_text().replace("mini", "edited"))
    (header.parent / "stray.c").write_text("not C")
    again = build(cli, recipe())
    assert (again["key"], again["cached"], version(again)) == (first["key"], False, "mini")


def test_a_compile_error_is_shown_and_the_next_run_carries_on(cli, recipe, patches):
    patches.after_each_row("typo", "undeclared_name++;")
    answer = cli("build", recipe()).exits(5)
    assert re.search(r"llama\.c:\d+:\d+: error: 'undeclared_name'", answer.error)
    assert "FAILED" in Path(answer["error"]["log"]).read_text()
    patches.replace("mend", "src/llama.c", "undeclared_name++;", ";")
    assert version(build(cli, recipe())) == "mini"


@pytest.mark.parametrize(
    ("settings", "code", "words"),
    [
        ({"cmake": {"MINI_LUOD": "ON"}}, 5, "Did you mean MINI_LOUD?"),
        ({"programs": ["llama-sever"]}, 5, "the tree has llama-server"),
        ({"cmake": {"GGML_CUDA": "ON"}}, 2, "Use build.arch"),
        ({"cmake": {"CMAKE_C_FLAGS": "-O2; touch x"}}, 2, "a shell would act on"),
        ({"cmake": {"LLAMA_USE_PREBUILT_UI": "ON"}}, 2, "download"),
        ({"cmake": {"LLAMA_CURL": "ON"}}, 0, "LLAMA_CURL is deprecated"),
        ({"cmake": {"GGML_CUDA_FA_QUANTS": "all"}}, 0, "no effect on a CPU build"),
    ],
)
def test_no_option_is_dropped_silently(cli, recipe, settings, code, words):
    assert words in cli("build", recipe(build=settings)).exits(code).said
    if code:
        cli("build", recipe(build=settings)).exits(code)  # nor on the second try


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('set(GGML_NATIVE ON CACHE BOOL "" FORCE)', "GGML_NATIVE is ON, not OFF"),
        ("set(GGML_NATIVE ON)", "native, not portable"),
    ],
)
def test_what_cmake_configured_is_read_back(cli, recipe, patches, line, words):
    patches.insert("force", "CMakeLists.txt", "if (LLAMA_CURL)", line)
    assert words in cli("build", recipe()).exits(5).error


def test_a_build_is_portable_however_the_recipe_spells_off(cli, recipe, patches):
    patches.insert("force", "CMakeLists.txt", "if (LLAMA_CURL)", "set(GGML_NATIVE ON)")
    path = recipe(build={"arch": "cpu", "cmake": {"GGML_NATIVE": "N"}})
    assert cli("build", path).exits(5).error_id == "cpu-code-not-portable"


def test_awkward_folders(cli, recipe, patches, tmp_path, monkeypatch, engine):
    outer = Repo(tmp_path / "an outer repo")
    monkeypatch.setenv("BUILDTOOL_HOME", str(outer.path / "state é"))
    patches.harmless()
    answer = cli("verify", recipe(), "--profile", "fixture").exits(0)
    assert (answer["verdict"], answer["no_effect"]) == ("identical", {"cpu": []})


def test_two_runs_at_once_build_once(recipe, fresh_home):
    command = [*BUILDTOOL, "build", recipe()]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    outputs = sorted(process.communicate()[0] for process in runs)
    assert [output.partition(" in ")[0] for output in outputs] == ["cpu: built", "cpu: up to date"]


def test_a_new_header_that_has_include_asks_for(cli, recipe, patches, fresh_home, engine):
    patches.replace(
        "probe",
        "src/llama.h",
        GREETING,
        f'#if __has_include("tune.h")\n#include "tune.h"\n#else\n{GREETING}\n#endif',
    )
    assert version(build(cli, recipe())) == "mini"
    patches.write("tune", "src/tune.h", '#define GREETING "tuned"\n', new=True)
    assert version(build(cli, recipe())) == "tuned"


def test_a_file_that_the_assembler_embeds(cli, recipe, patches, configure):
    configure(cache={"engine": "sccache"})  # ccache never stores such an object
    assembly = r'".pushsection .rodata\ngreeting: .incbin \"../src/greeting\"\n.byte 0\n.popsection"'
    declaration = 'extern const char greeting[] __attribute__((visibility("hidden")));'
    patches.replace(
        "embed", "src/llama.h", GREETING, f"__asm__({assembly});\n{declaration}\n#define GREETING greeting"
    )
    patches.write("one", "greeting", "one\n", new=True)
    assert version(build(cli, recipe())) == "one"
    patches.write("two", "greeting", "two\n")
    assert version(build(cli, recipe())) == "two"


@pytest.mark.parametrize("flag", ["-include {}/outside.h", "-I{} -include outside.h"])
def test_a_file_outside_the_tree_that_the_build_reads(cli, recipe, patches, tmp_path, flag):
    patches.replace("outside", "src/llama.h", GREETING, "")
    for word in ("one", "two"):
        (tmp_path / "outside.h").write_text(f'#define GREETING "{word}"\n')
        assert version(build(cli, recipe(build={"cmake": {"CMAKE_C_FLAGS": flag.format(tmp_path)}}))) == word


@pytest.mark.parametrize("flag", ["-I", "-isystem "])
def test_an_outside_header_with_an_old_time(cli, recipe, patches, tmp_path, flag, engine, fresh_home):
    (folder := tmp_path / "my headers").mkdir()
    patches.replace("outside", "src/llama.h", GREETING, "#include <outside.h>")
    path = recipe(build={"cmake": {"CMAKE_C_FLAGS": f'{flag}"{folder}"'}})
    for word in ("one", "two", "one"):
        (folder / "outside.h").write_text(GREETING.replace("mini", word))
        os.utime(folder / "outside.h", (10**9, 10**9))  # as `cp -p` and unpacking an archive leave it
        assert version(build(cli, path)) == word
    assert build(cli, path)["cached"]


def test_a_new_outside_header_that_hides_another(cli, recipe, patches, tmp_path):
    patches.replace("outside", "src/llama.h", GREETING, "#include <outside.h>")
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir(), second.mkdir()
    for folder in (second, first):
        (folder / "outside.h").write_text(GREETING.replace("mini", folder.name))
        built = build(cli, recipe(build={"cmake": {"CMAKE_C_FLAGS": f"-I{first} -I{second}"}}))
        assert version(built) == folder.name


@pytest.mark.parametrize(
    ("line", "made", "command"),
    [
        ("target_link_libraries(llama-server PRIVATE -L{} -lword)", "libword.a", "ar rcD libword.a word.o"),
        ("target_link_libraries(llama-server PRIVATE {}/libword.a)", "libword.a", "ar rcD libword.a word.o"),
        ("target_link_libraries(llama-server PRIVATE -L{} -lword)", "word.o", "ar rcDT libword.a word.o"),
        ("target_link_options(llama-server PRIVATE {}/word.o)", "word.o", "true"),
    ],
)
def test_what_the_linker_reads(cli, recipe, patches, tmp_path, line, made, command):
    (folder := tmp_path / "lib").mkdir()
    patches.replace("word", "src/llama.h", GREETING, "const char *word(void);\n#define GREETING word()")
    patches.insert("link", "CMakeLists.txt", "target_compile_definitions(llama-server", line.format(folder))
    for word in ("one", "two"):
        (folder / "word.c").write_text(f'const char *word(void) {{ return "{word}"; }}')
        run("sh", "-c", f"gcc -fPIC -c word.c && {command}", cwd=folder)
        os.utime(folder / made, (10**9, 10**9))
        assert version(build(cli, recipe())) == word


def test_a_cmake_file_outside_the_tree(cli, recipe, patches, tmp_path):
    patches.insert("include", "CMakeLists.txt", "if (LLAMA_CURL)", f"include({tmp_path}/site.cmake)")
    for setting, expected in (("NO", "mini"), ("ON", "mini!")):
        (tmp_path / "site.cmake").write_text(f"set(MINI_LOUD {setting})")
        os.utime(tmp_path / "site.cmake", (10**9, 10**9))
        assert version(build(cli, recipe())) == expected


def test_the_clock_steps_back(cli, recipe, patches, fresh_home):
    """The second build's own files are older than all that the first one left."""
    rule = "add_custom_command(OUTPUT word.h COMMAND cp ${PROJECT_SOURCE_DIR}/src/word.inc word.h DEPENDS src/word.inc)"
    rule += (
        "\ntarget_sources(llama PRIVATE word.h)\ntarget_include_directories(llama PUBLIC ${CMAKE_BINARY_DIR})"
    )
    patches.insert("generate", "CMakeLists.txt", "if (GGML_CUDA)", rule)
    patches.replace("use", "src/llama.h", GREETING, '#include "word.h"\n#define GREETING WORD "-1"')
    patches.write("word", "src/word.inc", '#define WORD "one"\n', new=True)
    assert version(build(cli, recipe())) == "one-1"
    for change, expected in (
        (("src/word.inc", "one", "two"), "two-1"),
        (("src/llama.h", '"-1"', '"-2"'), "two-2"),
    ):
        move_into_the_future(next(fresh_home.glob("workspaces/*/build")))
        patches.replace("change", *change)
        assert version(build(cli, recipe())) == expected


def move_into_the_future(folder):
    """Give the files of a build folder, and Ninja's records of them, a time an hour ahead."""
    ahead = time.time_ns() + 3600 * 10**9
    for path in folder.rglob("*"):
        os.utime(path, ns=(ahead, ahead))
    run(cmake.find_cmake_and_ninja()[1], "-C", folder, "-t", "restat")
    deps, at = bytearray((folder / ".ninja_deps").read_bytes()), 16
    while at < len(deps):
        size = int.from_bytes(deps[at : at + 4], "little")
        if size >> 31:
            deps[at + 8 : at + 16] = ahead.to_bytes(8, "little")
        at += 4 + size % 2**31
    (folder / ".ninja_deps").write_bytes(deps)


def test_a_header_that_changes_during_the_build(cli, recipe, patches, tmp_path):
    header = tmp_path / "outside.h"
    header.write_text(GREETING.replace("mini", "one"))
    patches.replace("outside", "src/llama.h", GREETING, f'#include "{header}"')
    rule = f"add_custom_command(TARGET llama-server PRE_LINK COMMAND sed -i s/one/two/ {header})"
    patches.insert("edit", "CMakeLists.txt", "target_compile_definitions(llama-server", rule)
    assert version(build(cli, recipe())) == "two"


def test_system_headers_and_libraries_count(cli, recipe):
    record = json.loads(Path(build(cli, recipe())["bin_dir"], "../build.json").read_text())
    assert {"stdio.h", "libc_nonshared.a", "crti.o"} <= {Path(path).name for path in record["outside"]}


def test_native_objects_of_another_cpu_are_not_reused(cli, recipe, monkeypatch, fresh_home):
    first = build(cli, recipe(build={"cpu": "native"}))
    monkeypatch.setattr("buildtool.builder.compilers.describe_cpu", lambda: {"name": "another"})
    second = build(cli, recipe(build={"cpu": "native"}))
    assert (second["key"] != first["key"], second["cache"]["hits"]) == (True, 0)
