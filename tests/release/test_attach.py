"""Building on one machine and verifying on another. e2e does this with a CUDA build too."""

import copy
import json
import shutil
from pathlib import Path

import pytest
from support import run, with_flags

from buildtool.errors import SmokeError
from buildtool.release.archives.release_manifests import parse_release_manifest
from buildtool.release.destinations import FolderDestination

pytestmark = pytest.mark.compile

FLIP = "((uint32_t *)row)[1] ^= 1;"


@pytest.fixture
def unverified(cli, recipe, copy_models, monkeypatch, tmp_path):
    """Publishes as a machine that can't run the build would, then moves to one with no build and no recipe.

    Unless it is `bare`, that machine has the fixture models and the tap already.
    """

    def publish(*, bare=False, **keys):
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(
                "buildtool.targets.resolve.why_cannot_run",
                lambda built: SmokeError("Not run.", "", id="no-card"),
            )
            assert "--allow-unverified" in cli("publish", recipe(**keys)).exits(9).error
            answer = cli("publish", recipe(**keys), "--allow-unverified").exits(0)
        assert answer["verdict"] == "unverified"
        monkeypatch.setenv("BUILDTOOL_HOME", str(tmp_path / "second"))
        if not bare:
            copy_models(tmp_path / "second")
        return answer["artifacts"][0]

    return publish


def record(artifact):
    return json.loads(Path(artifact["manifest"]).read_text())


def test_evidence_is_attached_later(cli, unverified, patches, tmp_path):
    patches.harmless()
    artifact = unverified(bare=True, verify={"variants": [{"A": "1"}]})
    assert (record(artifact)["verified"], record(artifact)["evidence"]) == (False, [])
    assert "verdict is: unverified" in cli("install", artifact["path"]).exits(0).said
    assert cli("publish", "--from", "artifacts", "--to", "next").exits(9).error_id == "republish-unverified"
    assert cli("smoke", artifact["path"]).exits(0)["passed"]
    answer = cli("verify", artifact["path"], "--attach").exits(0)
    assert (answer["verdict"], len(answer["results"])) == ("identical", 4)
    assert "Compile" not in answer.said
    attached = record(artifact)
    assert (attached["verified"], attached["verdict"], len(attached["evidence"])) == (True, "identical", 2)
    assert attached["evidence"][0]["results"][0]["loaded"]["candidate"] == attached["files"]
    assert run("sha256sum", "--check", "SHA256SUMS", cwd=tmp_path / "artifacts").count(": OK") == 3
    assert cli("install", "artifacts").exits(0)["verdict"] == "identical"
    cli("verify", artifact["path"], "--attach").exits(0)
    assert record(artifact) == attached


def test_a_difference_is_attached_and_no_later_pass_hides_it(cli, unverified, patches):
    patches.after_each_row("switch", f'if (getenv("SWITCH"))\n{FLIP}')
    artifact = unverified()
    cli("verify", artifact["path"], "--attach", "--variant", "SWITCH=1").exits(7)
    cli("verify", artifact["path"], "--attach", "--profile", "fixture-draft").exits(7)
    assert (record(artifact)["verified"], record(artifact)["verdict"]) == (False, "differs")
    assert cli("install", artifact["path"]).exits(9).error_id == "install-failed-build"
    cli("publish", "--from", artifact["path"], "--to", "next", "--allow-unverified").exits(9)


def test_a_difference_that_was_seen_earlier_is_attached_with_a_pass(cli, unverified, patches):
    patches.after_each_row("switch", f'if (getenv("SWITCH"))\n{FLIP}')
    artifact = unverified()
    cli("verify", artifact["path"], "--variant", "SWITCH=1").exits(7)
    cli("verify", artifact["path"], "--attach", "--profile", "fixture-draft").exits(7)
    assert (record(artifact)["verified"], record(artifact)["verdict"]) == (False, "differs")
    assert "model_paths" not in Path(artifact["manifest"]).read_text()


def test_only_the_recipes_own_terms_verify_a_build(cli, unverified, patches):
    patches.after_each_row("bit", f'if (getenv("B"))\n{FLIP}')
    profiles = {"a": {"target": "m"}, "b": {"target": "m", "env": {"B": "1"}}}
    artifact = unverified(models={"m": {"fixture": "dense"}}, profiles=profiles)
    words = ("verify", artifact["path"], "--attach")
    assert cli(*words, "--reference", artifact["path"]).exits(2).error_id == "attach-other-reference"
    assert "requires bitwise" in cli(*words, "--require", "tokens").exits(2).error
    cli(*words, "--target", "fixture:dense").exits(0)
    assert "of its recipe are: b." in cli(*words, "--profile", "a").exits(0).said
    assert (record(artifact)["verdict"], len(record(artifact)["evidence"])) == ("unverified", 2)
    cli(*words).exits(7)
    Path(artifact["manifest"]).unlink()
    assert cli("install", "artifacts").exits(9).error_id == "release-manifest-missing"


def test_a_build_is_not_its_own_evidence(cli, recipe, unverified, patches):
    binary = Path(cli("build", recipe())["builds"][0]["bin_dir"], "llama-server")
    patches.after_each_row("bit", FLIP)
    artifact = unverified(verify={"reference": {"binary": binary}})
    words = ("verify", artifact["path"], "--attach")
    assert cli(*words, "--reference", artifact["path"]).exits(9).error_id == "attach-compared-with-itself"
    assert cli(*words).exits(2).error_id == "binary-needs-reference"
    assert record(artifact)["verdict"] == "unverified"


def test_a_patch_must_show_that_it_ran_in_an_archive_too(cli, unverified, patches):
    path = patches.folder / patches.harmless()
    path.write_text(f"Proof-Log: never said\n\n{path.read_text()}")
    artifact = unverified(**with_flags("-ub 64"))
    assert cli("verify", artifact["path"], "--attach").exits(8)["attached"] is None


def test_profiles_with_local_files_need_the_recipe(cli, unverified, patches, tmp_path):
    patches.harmless()
    shutil.copy(cli("fixture", "dense").exits(0)["path"], tmp_path / "model.gguf")
    artifact = unverified(models={"m": {"path": "model.gguf"}}, profiles={"mine": {"target": "m"}})
    assert "Name the recipe" in cli("verify", artifact["path"]).exits(2).error
    answer = cli("verify", "demo.yaml", "--binary", artifact["path"]).exits(0)
    assert [(result["profile"], result["verdict"]) for result in answer["results"]] == [("mine", "identical")]


@pytest.mark.parametrize("lighter", ["fixture", "file", "adapter"])
def test_evidence_counts_only_for_what_it_was_run_on(cli, recipe, unverified, patches, tmp_path, lighter):
    def put(name, fixture):
        shutil.copyfile(cli("fixture", fixture).exits(0)["path"], tmp_path / name)

    patches.harmless()
    put("model.gguf", "dense")
    (tmp_path / "adapter.txt").write_text("one")
    keys = {
        "models": {"file": {"path": "model.gguf"}, "made": {"fixture": "dense"}},
        "profiles": {
            "a": {"target": "file", "env": {"F": tmp_path / "adapter.txt"}},
            "b": {"target": "made"},
        },
        "verify": {"tokens": 40, "long_prompt": 600, "variants": [{"env": {"A": "1"}, "log": "print_info"}]},
    }
    artifact = unverified(**keys)
    changed = copy.deepcopy(keys)
    if lighter == "fixture":
        changed["models"]["made"] = {"fixture": "draft"}
    elif lighter == "file":
        put("model.gguf", "draft")
    else:
        (tmp_path / "adapter.txt").write_text("two")
    words = ("--binary", artifact["path"], "--attach")
    assert "not verified until" in cli("verify", recipe("other", **changed), *words).exits(0).said
    assert (record(artifact)["verified"], record(artifact)["verdict"]) == (False, "unverified")
    put("model.gguf", "dense")
    (tmp_path / "adapter.txt").write_text("one")
    cli("verify", recipe("other", **keys), *words).exits(0)
    assert record(artifact)["verified"]


def test_attach_runs_the_published_cases_whatever_the_recipe_asks_for_now(cli, recipe, unverified, patches):
    patches.harmless()
    keys = {"models": {"m": {"fixture": "draft"}}, "profiles": {"a": {"target": "m"}}}
    settings = {"tokens": 40, "long_prompt": 600, "variants": [{"env": {"A": "1"}, "log": "print_info"}]}
    artifact = unverified(**keys, verify=settings)
    published = {case["id"] for case in record(artifact)["cases"]}
    assert (record(artifact)["planned"], record(artifact)["completed"]) == (len(published), 0) == (2, 0)
    lighter = recipe("other", **keys, verify={"tokens": 20, "variants": [{"A": "1"}]})
    answer = cli("verify", lighter, "--binary", artifact["path"], "--attach").exits(0)
    assert published < {case["id"] for case in answer["cases"]}
    assert record(artifact)["verified"]


@pytest.mark.parametrize("writes", range(5))
def test_an_attach_that_is_killed_is_finished_by_the_next(
    cli, unverified, patches, tmp_path, monkeypatch, writes
):
    patches.harmless()
    words = ("verify", unverified(**with_flags("-ub 64"))["path"], "--attach")
    put, left = FolderDestination.put, iter(range(writes))

    def dying(self, name, file):
        if next(left, None) is None:
            raise SystemExit
        put(self, name, file)

    with monkeypatch.context() as killing, pytest.raises(SystemExit):
        killing.setattr(FolderDestination, "put", dying)
        cli(*words)
    cli("install", "artifacts").exits(0)
    cli(*words).exits(0)
    assert "#" not in (tmp_path / "artifacts/SHA256SUMS").read_text()
    run("sha256sum", "--check", "--strict", "SHA256SUMS", cwd=tmp_path / "artifacts")
    assert cli("install", "artifacts").exits(0)["verdict"] == "identical"
    assert json.loads((tmp_path / "artifacts/index.json").read_text())["builds"][0]["verified"]


def test_a_failed_check_is_never_published_as_unverified(cli, recipe, patches):
    patches.after_each_row("bit", FLIP)
    assert cli("publish", recipe(), "--allow-unverified").exits(9)["artifacts"] == []


def test_a_check_that_did_not_end_is_no_evidence(cli, recipe, patches):
    patches.after_each_row("bit", FLIP)
    artifact = cli("publish", recipe(verify={"require": "tokens"})).exits(0)["artifacts"][0]
    whole = parse_release_manifest(Path(artifact["manifest"]).read_bytes(), "the record")
    first, second = whole.evidence
    halfway = whole.replace(evidence=()).with_evidence([first, second.replace(reach=None)])
    assert (whole.verified, halfway.verified) == (True, False)
