import io
import shutil
import tarfile

import pytest
from support import Repo, run, sha256, write_recipe

TEXT = "".join(f"line {n}\n" for n in range(30))


@pytest.fixture(scope="module")
def original_repo(tmp_path_factory):
    """Two PRs that left main long ago, so that a shallow fetch holds no common ancestor."""
    repo = Repo(tmp_path_factory.mktemp("merges") / "upstream")
    repo.root = repo.commit({"file": TEXT})
    for number in (1, 2):
        repo.pull(
            number,
            repo.root,
            [{"file": TEXT.replace(f"line {number}0", f"pr {number}")}, {f"pr{number}": "x"}],
        )
    for n in range(40):
        repo.commit({"counter": str(n)})
    return repo


@pytest.fixture
def repo(original_repo, tmp_path, fresh_home):
    """A copy of `original_repo` that the test may change."""
    copy = Repo.at(shutil.copytree(original_repo.path, tmp_path / "upstream"))
    copy.root = original_repo.root
    return copy


@pytest.fixture
def stack(repo, tmp_path):
    return lambda *merge: write_recipe(
        tmp_path / "r.yaml", source={"repo": repo.path, "branch": "main", "merge": merge}
    )


def statuses(answer):
    return [merge["status"] for merge in answer.exits(0)["merges"]]


@pytest.mark.compile
def test_a_stack_gives_the_tree_that_a_full_clone_does(cli, repo, stack, fresh_home):
    path = stack({"pr": 1}, {"commit": repo.git("rev-parse", "refs/pull/2/head").strip()})
    answer = cli("patch", "check", path)
    assert statuses(answer) == ["merged", "merged"]
    shutil.rmtree(fresh_home)
    assert cli("patch", "check", path).data == answer.data
    for number in (1, 2):
        repo.git("merge", "-q", "--no-edit", f"refs/pull/{number}/head")
    assert answer["tree"] == repo.tree()


@pytest.mark.compile
def test_each_merge_is_locked_through_a_force_push(cli, repo, stack):
    path = stack({"pr": 1}, {"pr": 2})
    cli("lock", path).exits(0)
    before = cli("patch", "check", path)["tree"]
    repo.pull(2, repo.root, [{"rewritten": "x"}])
    answer = cli("patch", "check", path, "--locked").exits(0)
    assert (answer["tree"], "refs/pull/2/head has moved" in answer.said) == (before, True)
    assert "the merges" in cli("patch", "check", stack({"pr": 1}), "--locked").exits(3).error
    cli("lock", stack({"pr": 1}, {"pr": 2}), "--update").exits(0)
    assert cli("patch", "check", path)["tree"] != before


@pytest.mark.compile
@pytest.mark.parametrize("subject", ["Add a thing (#1)", "Add a thing"])
def test_a_squash_merged_pr(cli, repo, stack, subject):
    repo.git("merge", "-q", "--squash", "refs/pull/1/head")
    repo.commit({}, subject)
    assert statuses(cli("patch", "check", stack({"pr": 1}, {"pr": 2}))) == ["already-upstream", "merged"]
    repo.commit({"file": TEXT.replace("line 10", "pr 1, reworded")})
    answer = cli("patch", "check", stack({"pr": 1}))
    assert (statuses(answer), answer["tree"]) == (["already-upstream"], repo.tree())


def land(repo, how):
    """Take PR 1 as a forge does, and return the commit."""
    repo.git("merge", "-q", how, "--no-commit", "refs/pull/1/head")
    return repo.commit({}, "Add a thing (#1)")


def revert(repo, commit):
    merge = len(repo.git("rev-parse", f"{commit}^@").split()) > 1
    repo.git("revert", "--no-edit", *["-m", "1"] * merge, commit)
    return repo.commit({"counter": "later"})


@pytest.mark.parametrize("how", ["--no-ff", "--squash"])
class TestFates:
    @pytest.mark.compile
    def test_reverted_and_then_taken_again(self, cli, repo, stack, how):
        landed = land(repo, how)
        revert(repo, landed)
        for _ in range(2):
            answer = cli("patch", "check", stack({"pr": 1}))
            assert f"upstream took it in {landed[:9]}, but reverted" in answer.said
        repo.git("revert", "--no-edit", "HEAD~")
        assert (statuses(answer), answer["tree"]) == (["merged"], repo.tree())
        assert statuses(cli("patch", "check", stack({"pr": 1}))) == ["already-upstream"]

    @pytest.mark.compile
    def test_an_earlier_commit_of_a_reverted_pr(self, cli, repo, stack, how):
        revert(repo, land(repo, how))
        first = repo.git("rev-parse", "refs/pull/1/head~").strip()
        answer = cli("patch", "check", stack({"pr": 1, "commit": first})).exits(0)
        repo.git("cherry-pick", first)
        assert answer["tree"] == repo.tree()

    @pytest.mark.compile
    def test_reworked(self, cli, repo, stack, how):
        land(repo, how)
        repo.commit({"file": TEXT.replace("line 10", "reworded")})
        answer = cli("patch", "check", stack({"pr": 1}))
        assert (statuses(answer), answer["tree"]) == (["already-upstream"], repo.tree())
        assert "has changed its lines since" in answer.said

    @pytest.mark.compile
    @pytest.mark.parametrize(
        "later",
        [
            [{"file": TEXT, "pr1": None}, {"file": TEXT.replace("line 10", "other"), "pr1": "y"}],
            [{"file": TEXT.replace("line 10", "reworded")}, {"pr1": None}],
        ],
        ids=["reverted and then changed", "reworked and partly reverted"],
    )
    def test_what_cant_be_put_back(self, cli, repo, stack, how, later):
        landed = land(repo, how)
        for files in later:
            repo.commit(files)
        assert (
            f"took it in {landed[:9]}, but reverted" in cli("patch", "check", stack({"pr": 1})).exits(3).error
        )

    @pytest.mark.compile
    def test_reverted_beside_a_later_change(self, cli, repo, stack, how):
        repo.pull(1, repo.root, [{"file": TEXT.replace("line 10", "pr 1")}])
        land(repo, how)
        repo.commit({"file": TEXT.replace("line 10\nline 11", "pr 1\nbeside")})
        repo.commit({"file": TEXT.replace("line 11", "beside")})
        assert "but reverted" in cli("patch", "check", stack({"pr": 1})).exits(3).error


@pytest.mark.compile
def test_a_merged_pr_that_was_partly_reverted(cli, repo, stack):
    land(repo, "--no-ff")
    repo.commit({"pr1": None})
    assert "lacks its change to pr1" in cli("patch", "check", stack({"pr": 1})).exits(3).error


@pytest.mark.compile
def test_a_fast_forwarded_pr(cli, repo, stack):
    repo.pull(3, "main", [{"one": "1"}, {"two": "2"}])
    repo.git("merge", "-q", "--ff-only", "refs/pull/3/head")
    repo.commit({"counter": "later"})
    assert statuses(cli("patch", "check", stack({"pr": 3}))) == ["already-upstream"]
    repo.commit({"one": None, "two": None})
    assert "but reverted" in cli("patch", "check", stack({"pr": 3})).exits(3).error


@pytest.mark.compile
def test_a_merge_request_of_gitlab(cli, repo, stack):
    head = repo.git("rev-parse", "refs/pull/1/head").strip()
    repo.git("update-ref", "refs/merge-requests/7/head", head)
    assert cli("patch", "check", stack({"pr": 7})).exits(0)["merges"][0]["commit"] == head


@pytest.mark.compile
def test_submodules_and_lfs_files_are_named(cli, repo, stack):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 9\n"
    repo.commit({".gitattributes": "*.bin filter=lfs\n", "table.bin": pointer})
    repo.git("update-index", "--add", "--cacheinfo", f"160000,{repo.root},vendor/lib")
    repo.git("commit", "-qm", "Add a submodule")
    assert "the submodule vendor/lib, the LFS file table.bin" in cli("patch", "check", stack()).exits(0).said


@pytest.mark.compile
def test_a_conflict_is_not_taken_for_a_squash(cli, repo, stack):
    repo.commit({"file": TEXT.replace("line 10", "something else")}, "Part of it (#1)")
    assert "PR 1" in (error := cli("patch", "check", stack({"pr": 1})).exits(3).error)
    assert "conflicts in file" in error


@pytest.mark.compile
def test_a_source_without_history_cant_be_merged(cli, repo, tmp_path):
    run("git", "clone", "-q", "--depth=1", repo.path.as_uri(), "shallow")
    run("git", "-C", "shallow", "fetch", "-q", "--depth=1", "origin", "refs/pull/1/head:refs/pull/1/head")
    path = write_recipe(
        tmp_path / "r.yaml", source={"repo": "shallow", "branch": "main", "merge": [{"pr": 1}]}
    )
    assert cli("patch", "check", path).exits(3).error_id == "git-history-unavailable"


class TestArchive:
    @pytest.fixture
    def check(self, cli, tmp_path, fresh_home):
        def call(place="source.tar.gz", checksum=None, **more):
            source = {"archive": place, "sha256": checksum or sha256(tmp_path / "source.tar.gz"), **more}
            return cli("patch", "check", write_recipe(tmp_path / "r.yaml", extends="upstream", source=source))

        return call

    def test_it_gives_the_tree_that_it_was_made_from(self, check, tmp_path, web):
        repo = Repo(tmp_path / "repo")
        (repo.path / "link").symlink_to("sub/é x")
        (repo.path / "tool").touch(0o755)
        repo.commit({"sub/é x": "text", ".gitignore": ""})
        repo.git("archive", "--prefix=top/", "-o", tmp_path / "source.tar.gz", "HEAD")
        assert "wrong sha256" in check(checksum="0" * 64).exits(3).error
        web.files["/source.tar.gz"] = (tmp_path / "source.tar.gz").read_bytes()
        assert "404" in check(f"{web.url}/missing.tar.gz").exits(3).error
        assert check(f"{web.url}/source.tar.gz").exits(0)["tree"] == repo.tree()
        web.files.clear()
        assert check(f"{web.url}/source.tar.gz").exits(0)["tree"] == repo.tree()

    @pytest.mark.parametrize(("name", "link"), [("../x", None), ("/etc/x", None), ("top/x", "../../etc")])
    def test_a_path_that_leaves_its_folder(self, check, tmp_path, name, link):
        member = tarfile.TarInfo(name)
        member.type, member.linkname = (tarfile.SYMTYPE, link) if link else (tarfile.REGTYPE, "")
        with tarfile.open(tmp_path / "source.tar.gz", "w:gz") as tar:
            tar.addfile(member, io.BytesIO())
        assert "leaves its folder" in check().exits(3).error

    def test_one_folder_of_it(self, check, tmp_path):
        repo = Repo(tmp_path / "repo")
        repo.commit({"CMakeLists.txt": "outer", "vendor/a/CMakeLists.txt": "a", "vendor/ab/file": "ab"})
        repo.git("archive", "--prefix=top/", "-o", tmp_path / "source.tar.gz", "HEAD")
        inner = repo.git("rev-parse", "HEAD:vendor/a").strip()
        for spelling in ("vendor/a", "./vendor/a/", "top/vendor/a", "vendor\\a"):
            assert check(subdir=spelling).exits(0)["tree"] == inner
        assert check().exits(0)["tree"] == repo.tree()
        assert "These hold a CMakeLists.txt: vendor/a." in check(subdir="vendor/c").exits(3).error
        for outside in ("../x", "/vendor/a", "vendor/../.."):
            assert "not a folder inside the archive" in check(subdir=outside).exits(2).error

    def test_a_source_distribution_needs_its_version(self, check):
        assert "pypi:NAME==VERSION" in check("pypi:carrier --index-url x", "0" * 64).exits(2).error

    def test_a_file_that_is_no_archive(self, check, tmp_path):
        (tmp_path / "source.tar.gz").write_text("<html>")
        assert "not a whole tar archive" in check().exits(3).error
