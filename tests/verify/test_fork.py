"""A tree with another batch, other flags and other answers, which needs a patch to compile."""

import json
import shutil
from pathlib import Path

import minifork
import psutil
import pytest
import requests
from support import BUILDTOOL, Series, free_port, service

pytestmark = pytest.mark.compile

FLIP = "((uint32_t *)row)[1] ^= 1;"
FIX = "0001-script.patch"
NOT_COMPARED = f"in the reference too and not compared: {FIX}"


@pytest.fixture(scope="session")
def fork(tmp_path_factory):
    return minifork.write(tmp_path_factory.mktemp("fork"))


@pytest.fixture
def patches(fork, tmp_path):
    series = Series(tmp_path / "patches", lambda name: (fork[0] / name).read_text())
    series.write("script", minifork.SCRIPT, minifork.WRITES_INFO, new=True)
    return series


@pytest.fixture
def recipe(recipe, fork):
    return lambda **keys: recipe(source=fork[1], **keys)


def copied(cli, path, folder):
    """A build's server, as one from elsewhere."""
    return (
        shutil.copytree(cli("build", path).exits(0)["builds"][0]["bin_dir"], folder, symlinks=True)
        / "llama-server"
    )


def test_a_harmless_patch_is_identical_and_the_fix_is_named(cli, recipe, patches, tmp_path):
    harmless = patches.harmless()
    answer = cli("verify", recipe(verify={"quick": False, "depth": 300}), "--save", "report.md").exits(0)
    assert (answer["verdict"], answer["fixes"]) == ("identical", [FIX])
    assert [each["patch"] for each in answer["reach"]] == [harmless]
    assert answer["no_effect"] == {"cpu": []}
    assert any(line.startswith("identical:") and NOT_COMPARED in line for line in answer.said.splitlines())
    assert "not compared" in (tmp_path / "report.md").read_text()
    drafted = answer["results"][1]
    assert drafted["drafted"] > drafted["accepted"] > 0
    shown = {case["name"] for case in drafted["cases"] if case["verdict"] == "identical"}
    assert {"basic", "second turn", "drafts", "depth"} <= shown


def test_one_bit_differs_and_is_blamed(cli, recipe, patches):
    patches.harmless()
    planted = patches.after_each_row("last", f"if (column == 3) {FLIP}")
    answer = cli("verify", recipe()).exits(7)
    assert (answer["culprit"], answer["fixes"]) == (planted, [FIX])
    assert answer["results"][1]["first_row"]["max_ulps"] == 1
    assert answer["results"][1]["drift"][0]["tokens"] == 5 * 31


def test_tokens_that_no_answer_lists_are_still_compared(cli, recipe, patches):
    patches.after_each_row("swap", "if (pos % 16 == 0) row[best + 1] = 9;")
    answer = cli("verify", recipe(), "--require", "tokens", "--no-blame", "--profile", "fixture").exits(7)
    flip = answer["results"][0]["flips"][0]
    assert flip["tokens"][1] == flip["tokens"][0] + 1


def test_a_patch_that_lists_the_tokens_is_identical(cli, recipe, patches):
    listing = 'print_tokens(out, tokens + length, wanted); fputs(", ", out);'
    patches.insert("list", "server/main.c", '    fprintf(out, "\\"tokens_predicted', listing)
    assert cli("verify", recipe(), "--profile", "fixture").exits(0)["verdict"] == "identical"


def test_the_fix_is_named_wherever_the_verdict_goes(cli, recipe, patches, tmp_path):
    patches.harmless()
    (artifact,) = cli("publish", recipe(), "--to", tmp_path / "out").exits(0)["artifacts"]
    assert NOT_COMPARED in artifact["reached"]
    record = json.loads(Path(artifact["manifest"]).read_text())
    assert record["build"]["fixes"] == record["evidence"][0]["reference"]["fixes"] == [FIX]
    assert NOT_COMPARED in cli("install", tmp_path / "out", "--prefix", tmp_path / "prefix").exits(0).said


def test_the_fix_alone_compares_nothing(cli, recipe):
    answer = cli("verify", recipe(), "--profile", "fixture").exits(0)
    assert (answer["verdict"], answer["fixes"]) == ("skipped", [FIX])


def test_binaries_are_asked_where_there_is_no_source(cli, recipe, patches, tmp_path, monkeypatch):
    reference = copied(cli, recipe(), tmp_path / "old")
    patches.harmless()
    harmless = copied(cli, recipe(), tmp_path / "harmless")
    patches.after_each_row("last", f"if (column == 3) {FLIP}")
    faulty = copied(cli, recipe(), tmp_path / "faulty")
    monkeypatch.setenv("BUILDTOOL_HOME", str(tmp_path / "elsewhere"))
    monkeypatch.setattr("buildtool.server.layout._layouts_by_fingerprint", {})
    models = ("--target", "fixture:draft", "--draft", "fixture:draft")
    against = ("--reference", reference, "--quick", "--no-blame", *models)
    assert cli("verify", "--binary", harmless, *against).exits(0)["verdict"] == "identical"
    row = cli("verify", "--binary", faulty, *against).exits(7)["results"][0]["first_row"]
    assert (row["column"], row["max_ulps"]) == (3, 1)


@pytest.mark.parametrize(
    ("old", "new"),
    [("spare[3]", "spare[40]"), ("int64_t begins;", "int64_t begins;\n#if 1\n#endif")],
    ids=["too large", "left to a macro, with no maker"],
)
def test_a_batch_that_cannot_be_read_is_left_alone(cli, recipe, patches, old, new):
    patches.replace("batch", "src/llama.h", old, new)
    if "#if" in new:
        patches.replace("makers", "src/llama.c", "llama_batch_init", "other_name")
    assert "Only this server's answers are checked" in cli("smoke", recipe()).exits(0).said
    assert "llama_batch's layout" in cli("verify", recipe(), "--profile", "fixture").exits(8).error


def test_a_decode_with_other_arguments_is_left_alone(cli, recipe, patches):
    for name in ("src/llama.h", "src/llama.c"):
        patches.replace("more", name, "struct llama_batch batch)", "struct llama_batch batch, int more)")
    patches.replace("call", "server/generate.c", ".ends = 12}", ".ends = 12}, 1")
    assert "takes other arguments" in cli("verify", recipe(), "--profile", "fixture").exits(8).error


def test_a_benchmark_counts_the_drafts(cli, recipe):
    words = ("--profile", "fixture-draft", "--rounds", "1", "--tokens", "32", "--raw", "--no-verify")
    (group,) = cli("bench", recipe(), *words).exits(0)["groups"]
    assert 0 < max(row["acceptance"]["median"] for row in group["rows"] if row["acceptance"]) < 1


def test_a_key_protects_a_server_that_reads_no_variable(cli, recipe, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "hunter2hunter2")
    path, port = recipe(), free_port()
    printed = cli("serve", path, "--print").exits(0)
    assert "hunter2" not in printed.said + json.dumps(printed.data)
    with service([*BUILDTOOL, "serve", path, "--port", str(port)], port):
        url = f"http://127.0.0.1:{port}/props"
        assert requests.get(url).status_code == 401
        assert requests.get(url, headers={"Authorization": "Bearer hunter2hunter2"}).ok
        children = psutil.Process().children(recursive=True)
        commands = [
            child.as_dict(["cmdline"]) for child in children
        ]  # which, unlike cmdline(), takes a zombie
        assert "--api-key-file" in str(commands)
        assert "hunter2" not in str(commands)


def test_a_server_that_frees_its_slot_late_is_given_the_time(cli, recipe, patches):
    patches.replace(
        "health", "server/main.c", '{\\"total_slots', '{\\"slots_processing\\": 0, \\"total_slots'
    )
    late = """
static void free_slot(int listener) {
    if (!strstr(request, "n_predict")) return;
    for (double end = now() + 0.05; now() < end;) {}
    if (poll(&(struct pollfd){listener, POLLIN}, 1, 0)) abort();
}
"""
    patches.insert("late", "server/main.c", "int main(", f"#include <poll.h>{late}")
    patches.replace("call", "server/main.c", "close(peer))", "close(peer), free_slot(listener))")
    cli("smoke", recipe(), "--profile", "fixture").exits(0)
