import hashlib
import shutil
import tarfile

import pytest
from support import Repo, diff, run, write_recipe


@pytest.fixture
def repo(tmp_path, fresh_home):
    repo = Repo(tmp_path / "upstream")
    repo.commit({"file": "0"})
    repo.first = repo.commit({"file": "1"})
    repo.git("tag", "-a", "b100", "-m", "release")
    repo.git("checkout", "-q", "--detach")
    repo.pr_commits = [repo.commit({"file": f"pr {n}"}) for n in (1, 2)]
    repo.git("update-ref", "refs/pull/7/head", "HEAD")
    repo.git("checkout", "-q", "main")
    repo.tip = repo.commit({"file": "2"})
    return repo


@pytest.fixture
def pin(repo, tmp_path):
    def write(patches=(), **source):
        return write_recipe(tmp_path / "r.yaml", source={"repo": repo.path, **source}, patches=patches)

    return write


def commit(cli, path, *words):
    return cli("patch", "check", path, *words).exits(0)["commit"]


def test_each_kind_of_pin(cli, pin, repo, fresh_home):
    assert commit(cli, pin(branch="main")) == repo.tip
    assert run("git", "-C", fresh_home / "git", "rev-list", "--count", repo.tip) == "1\n"
    assert commit(cli, pin(tag="b100")) == repo.first
    assert commit(cli, pin(pr=7, repo=repo.path.as_uri())) == repo.pr_commits[1]
    assert commit(cli, pin(pr="#7", commit=repo.pr_commits[0])) == repo.pr_commits[0]


@pytest.mark.parametrize("as_url", [False, True])
def test_a_short_hash(cli, pin, repo, as_url):
    place = repo.path.as_uri() if as_url else repo.path
    assert commit(cli, pin(repo=place, commit=repo.first[:8].upper())) == repo.first


def test_a_locked_pr_survives_a_force_push_and_going_offline(cli, pin, repo):
    path = pin(pr=7)
    assert cli("lock", path).exits(0)["commit"] == repo.pr_commits[1]
    repo.git("update-ref", "refs/pull/7/head", repo.tip)
    repo.git("reflog", "expire", "--expire=now", "--all")
    repo.git("gc", "-q", "--prune=now")
    answer = cli("patch", "check", path, "--locked").exits(0)
    assert answer["commit"] == cli("lock", path)["commit"] == repo.pr_commits[1]
    assert f"has moved to {repo.tip[:9]}" in answer.said
    hidden = repo.path.rename(repo.path.with_name("hidden"))
    assert commit(cli, path) == repo.pr_commits[1]
    cli("lock", path, "--update").exits(3)
    hidden.rename(repo.path)
    assert cli("lock", path, "--update")["commit"] == commit(cli, path) == repo.tip


def test_a_lock_yields_to_a_changed_line_unless_locked(cli, pin, repo, tmp_path):
    assert "no r.lock" in cli("patch", "check", pin(pr=7), "--locked").exits(2).error
    cli("lock", pin(pr=7)).exits(0)
    assert commit(cli, pin(branch="main")) == repo.tip
    assert "the source" in cli("patch", "check", pin(branch="main"), "--locked").exits(3).error


def test_a_changed_patch_is_drift_and_its_line_ends_are_not(cli, pin, tmp_path):
    patch, path = tmp_path / "a.patch", pin(["a.patch"], branch="main")
    patch.write_text(diff("new", None, "x\n"))
    cli("lock", path).exits(0)
    for file in (patch, tmp_path / "r.lock"):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    commit(cli, path, "--locked")
    patch.write_text(diff("new", None, "y\n"))
    assert "a.patch" in cli("patch", "check", path, "--locked").exits(3).error
    assert "Changed since r.lock was written: a.patch" in cli("patch", "check", path).exits(0).said


def test_a_damaged_or_newer_lock(cli, pin, tmp_path):
    path = pin(branch="main")
    (tmp_path / "r.lock").write_text("lock: 2\n")
    assert cli("plan", path).exits(2).error_id == "unsupported-format"
    (tmp_path / "r.lock").write_text("lock: 1\n")
    assert "damaged" in cli("plan", path).exits(2).error
    cli("lock", path, "--update").exits(0)


def test_an_unlocked_branch_moves_and_is_remembered_offline(cli, pin, repo):
    path = pin(branch="main")
    commit(cli, path)
    newer = repo.commit({"file": "3"})
    assert commit(cli, path) == newer
    shutil.rmtree(repo.path)
    assert "can't be reached" in cli("patch", "check", path).exits(0).said


def test_uncommitted_changes_are_not_built_and_that_is_said(cli, pin, repo):
    (repo.path / "file").write_text("dirty")
    answer = cli("patch", "check", pin(branch="main")).exits(0)
    assert answer["tree"] == repo.tree()
    assert "uncommitted changes" in answer.said


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ({"pr": 8}, "has no refs/pull/8/head"),
        ({"commit": "1" * 40}, "no such commit"),
        ({"commit": "1" * 40, "repo": "https://me:hunter2@127.0.0.1/x"}, "https://***@127.0.0.1/x"),
        ({"branch": "main", "repo": "missing"}, "does not appear to be a git repository"),
    ],
)
def test_a_source_that_cant_be_had(cli, pin, source, words):
    answer = cli("patch", "check", pin(**source)).exits(3)
    assert words in answer.error
    assert "hunter2" not in answer.said


def test_mirrors_are_tried_in_order_and_must_hold_the_commit(cli, pin, repo, tmp_path):
    stranger = Repo(tmp_path / "stranger")
    stranger.commit({"file": "other"})
    cli("patch", "check", pin(repo="gone", commit=repo.tip, mirrors=["stranger"])).exits(3)
    assert commit(cli, pin(repo="gone", commit=repo.tip, mirrors=["stranger", "upstream"])) == repo.tip


BACKEND = """\
import os, pathlib
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    pathlib.Path(os.environ["RAN"]).touch()
    info = pathlib.Path(folder, "carrier-1.0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\\nName: carrier\\nVersion: 1.0\\n")
    return info.name
"""


@pytest.mark.compile
def test_a_source_distribution_is_checked_before_it_runs(cli, pin, repo, tmp_path, monkeypatch, fresh_home):
    top = tmp_path / "carrier-1.0"
    shutil.copytree(repo.path / ".git", top / ".git/modules/vendor/llama.cpp")
    shutil.copytree(repo.path, top / "vendor", ignore=shutil.ignore_patterns(".git"))
    (top / "backend.py").write_text(BACKEND)
    (top / "pyproject.toml").write_text(
        '[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]\n'
    )
    with tarfile.open(tmp_path / "carrier-1.0.tar.gz", "w:gz") as tar:
        tar.add(top, top.name)
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("RAN", str(tmp_path / "ran"))

    def check(sha256):
        return cli(
            "patch",
            "check",
            pin(repo="gone", commit=repo.tip, mirrors=[{"pypi": "carrier==1.0", "sha256": sha256}]),
        )

    assert "HASHES" in check("0" * 64).exits(3).error
    assert not (tmp_path / "ran").exists()
    assert (
        check(hashlib.sha256((tmp_path / "carrier-1.0.tar.gz").read_bytes()).hexdigest()).exits(0)["tree"]
        == repo.tree()
    )
    assert not (fresh_home / "git/hooks").exists()
    checksum = hashlib.sha256((tmp_path / "carrier-1.0.tar.gz").read_bytes()).hexdigest()
    source = {"archive": "pypi:carrier==1.0", "sha256": checksum, "subdir": "vendor"}
    whole = cli("patch", "check", write_recipe(tmp_path / "archive.yaml", source=source)).exits(0)
    assert whole["tree"] == repo.tree()


def test_an_inherited_pin_follows_the_lock_that_it_comes_with(cli, pin, repo, tmp_path):
    cli("lock", pin(branch="main")).exits(0)
    repo.commit({"file": "3"})
    assert commit(cli, write_recipe(tmp_path / "sub/child.yaml", extends="../r.yaml")) == repo.tip
