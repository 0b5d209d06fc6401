import random
import shutil
import subprocess
from pathlib import Path

import pytest
from support import Repo, diff, write_recipe

from buildtool.source import proofs
from buildtool.source.patches import Patch

LINES = "".join(f"line {n}\n" if n % 4 else "\n" for n in range(1, 41))
CHANGED = LINES.replace("line 5\n", "five é\n").replace("line 33\n", "thirty-three\n")
CLEAN = diff("src/a.txt", LINES, CHANGED)


@pytest.fixture
def repo(tmp_path):
    repo = Repo(tmp_path / "repo")
    repo.first = repo.commit({"src/a.txt": LINES, "b c.txt": "one\ntwo\n", "dos.txt": "x\r\ny\r\n"})
    return repo


@pytest.fixture
def check(cli, repo, tmp_path):
    def call(*contents, commit=None):
        names = [f"{n}.patch" for n in range(1, len(contents) + 1)]
        for name, content in zip(names, contents, strict=True):
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        source = {"repo": repo.path, "commit": commit or repo.first}
        return cli("patch", "check", write_recipe(tmp_path / "r.yaml", source=source, patches=names))

    return call


def statuses(answer):
    return [patch["status"] for patch in answer["patches"]]


SAVED = {
    "clean": CLEAN,
    "cr": CLEAN.replace("\n", "\r"),
    "coloured": "".join(f"\x1b[1;32m{line}\x1b[m\n" for line in CLEAN.splitlines()),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "no final newline": CLEAN.removesuffix("\n"),
    "blank context stripped": CLEAN.replace("\n \n", "\n\n"),
    "trimmed at the end": CLEAN.rstrip(),
    "in a mail": f"Subject: x\n\nSee:\n--- not a diff\n---\n{CLEAN}-- \n2.39\n",
    "x.orig": CLEAN.replace("a/src/a.txt", "src/a.txt.orig\t2026-01-01 10:00:00").replace("b/src", "src"),
    "moved lines": CLEAN.replace("-30,7 +30,7", "-28,7 +28,7"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_patch_as_saved_gives_the_same_tree(check, repo, form):
    repo.commit({"src/a.txt": CHANGED})
    answer = check(SAVED[form]).exits(0)
    assert (answer["tree"], statuses(answer)) == (repo.tree(), ["applies"])


@pytest.mark.parametrize(
    "flags", [["format-patch", "--stdout"], ["diff", "--binary"], ["diff", "--binary", "--no-prefix"]]
)
def test_all_that_git_can_say(check, repo, flags):
    repo.commit({"src/a.txt": CHANGED, "new/é.txt": "no newline", "blob": bytes(range(256)), "empty": ""})
    repo.git("mv", "b c.txt", "d e.txt")
    (repo.path / "dos.txt").chmod(0o755)
    repo.commit({"src/a.txt": CHANGED + "more\n", "dos.txt": "x\r\nz\r\n"})
    repo.commit({"new/é.txt": None})
    patch = subprocess.run(["git", *flags, repo.first], cwd=repo.path, capture_output=True, check=True).stdout
    assert check(patch).exits(0)["tree"] == repo.tree()
    assert statuses(check(patch, commit=repo.commit({}))) == ["already-upstream"]


def test_a_recursive_diff(check, repo, tmp_path):
    ignore = shutil.ignore_patterns(".git")
    shutil.copytree(repo.path, tmp_path / "old", ignore=ignore)
    repo.commit({"src/a.txt": CHANGED, "src/new.txt": "new\n", "b c.txt": None})
    shutil.copytree(repo.path, tmp_path / "new", ignore=ignore)
    assert (
        check(subprocess.run(["diff", "-ruN", "old", "new"], capture_output=True).stdout)["tree"]
        == repo.tree()
    )


def test_a_crlf_patch_to_a_crlf_file(check, repo):
    repo.commit({"dos.txt": "x\r\nz\r\n"})
    assert check(diff("dos.txt", "x\ny\n", "x\nz\n").replace("\n", "\r\n")).exits(0)["tree"] == repo.tree()


def test_a_conflict_names_patch_file_and_hunk_and_is_never_fuzzed(check):
    first, last = diff("b c.txt", "one\ntwo\n", "one\n"), diff("z", None, "z\n")
    answer = check(first, CLEAN.replace(" line 30\n", " other\n"), last).exits(4)
    assert (answer["tree"], statuses(answer)) == (None, ["applies", "conflicts", "not-tried"])
    assert "2.patch doesn't apply: hunk 2 of src/a.txt" in answer.error


def test_already_upstream(check, repo):
    merged = repo.commit({"src/a.txt": CHANGED})
    answer = check(CLEAN, commit=merged).exits(0)
    assert (answer["tree"], statuses(answer)) == (repo.tree(), ["already-upstream"])


def test_repeated_context_is_patched_once(check, repo):
    block = "a\nb\nc\nd\ne\nf\n"
    before, after = f"top\n{block * 3}end\n", "top\n" + block.replace("d", "new\nd") + f"{block * 2}end\n"
    patch = diff("r.txt", before, after)
    assert statuses(check(patch, commit=repo.commit({"r.txt": before}))) == ["applies"]
    assert statuses(check(patch, commit=repo.commit({"r.txt": after}))) == ["already-upstream"]
    assert statuses(check(diff("r.txt", after, before), commit=repo.commit({}))) == ["applies"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("<!DOCTYPE html>\n<html></html>", "HTML page"),
        ("just words\n", "no unified diff"),
        ("--- a/src/a.txt\n+++ b/src/a.txt\n@@ -5,0 +6 @@\n+new\n", "no context"),
        (f"{CLEAN}*** a/b.txt\n--- b/b.txt\n***************\n*** 1 ****\n! x\n--- 1 ----\n! y\n", "diff -u"),
        (f"Subject: a\n\n{CLEAN}Subject: b\nContent-Transfer-Encoding: base64\n\nLS0tCg==\n", "base64"),
        (f"Symbolic links a/link and b/link differ\n{CLEAN}", "content left out"),
        (f"Only in b/src: new.c\n{CLEAN}", "diff -ruN"),
        (CLEAN.replace("@@ -30,7 +30,7 @@\n", " more\n+lost\n@@ -30,7 +30,7 @@\n"), "longer than its header"),
        (diff("moved/a.txt", "x\n", None), "does not exist"),
        (CLEAN[: CLEAN.index("+thirty")], "cut off"),
        (CLEAN.replace("+five é\n", "+five\n+and more\n"), "longer than its header"),
        (CLEAN.replace("+five é", "+line 5").replace("+thirty-three", "+line 33"), "changes nothing"),
        (diff("../outside", None, "x\n"), "not inside the source tree"),
        (diff(".git/hooks/x", None, "x\n"), "not inside the source tree"),
        (CLEAN.replace("/src/", "/llama.cpp/src/"), "1.patch -p2"),
        (CLEAN.replace("src/a.txt", "lib/old.txt"), "lib/old.txt seems to have moved to src/a.txt"),
        (CLEAN.replace("src/a.txt", "dos.txt"), "the code that it changes in dos.txt is in src/a.txt"),
        (f"diff --git a/m b/m\nnew file mode 160000\n{diff('m', None, 'x')}\n", "the submodule m"),
        (diff("missing.txt", "a\n", "b\n"), "missing.txt does not exist"),
    ],
)
def test_refused(check, content, words):
    assert words in check(content).exits(4).error


def test_the_users_git_settings_change_nothing(check, repo, tmp_path, monkeypatch, fresh_home):
    repo.commit({"src/a.txt": CHANGED.replace("five é", "five é  ")})
    config = tmp_path / "gitconfig"
    config.write_text("[core]\nautocrlf = true\n[apply]\nwhitespace = fix\nignoreWhitespace = change\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config))
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "nowhere"))
    monkeypatch.setenv("GIT_OBJECT_DIRECTORY", str(tmp_path / "nowhere"))
    assert check(CLEAN.replace("five é", "five é  ")).exits(0)["tree"] == repo.tree()
    check(CLEAN.replace(" line 30", " line  30")).exits(4)


def test_a_folder_follows_its_series_file(cli, repo, tmp_path):
    folder = tmp_path / "set"
    folder.mkdir()
    for name in "abc":
        (folder / f"{name}.patch").write_text(diff(name, None, "x\n"))
    path = write_recipe(tmp_path / "r.yaml", source={"repo": repo.path, "commit": repo.first}, patches="set")
    assert [patch["name"][0] for patch in cli("patch", "check", path)["patches"]] == ["a", "b", "c"]
    (folder / "series").write_bytes("# order\r\nc.patch -p1\r\n\r\na.patch # why\r\n".encode("utf-8-sig"))
    assert "would not be applied: b.patch." in cli("patch", "check", path).exits(2).error
    with (folder / "series").open("a") as series:
        series.write("#b.patch\r\n")
    assert [patch["name"][0] for patch in cli("patch", "check", path)["patches"]] == ["c", "a"]


def test_a_moved_patch_beside_its_likeness_is_not_guessed_at(check, repo):
    body, synced = "a\nb\nc\nd\ne\nf\n", "a\nb\nc\nsync\nd\ne\nf\n"
    adding = diff("r.txt", f"one\n{synced}two\n{body}end\n", f"one\n{synced}two\n{synced}end\n")
    moved = repo.commit({"r.txt": "pad\n" * 9 + f"one\n{synced}two\n{body}end\n"})
    assert check(adding, commit=moved).exits(4).error_id == "patch-ambiguous"
    deleting = diff("r.txt", f"one\n{body}two\n{synced}end\n", f"one\n{body}two\n{body}end\n")
    changed = repo.commit({"r.txt": f"one\n{body}two\n{synced.replace('sync', 'sync(x)')}end\n"})
    check(deleting, commit=changed).exits(4)


def test_a_new_file_with_no_prefix_keeps_its_folder(check, repo):
    repo.commit({"src/new.txt": "x\n"})
    assert check(diff("src/new.txt", None, "x\n").replace("b/src", "src")).exits(0)["tree"] == repo.tree()


@pytest.fixture
def folder(cli, repo):
    """Writes files to a folder of patches, and checks it."""

    def call(files):
        for name, content in files.items():
            Path("set", name).parent.mkdir(parents=True, exist_ok=True)
            Path("set", name).write_text(content)
        write_recipe(Path("recipe.yaml"), source={"repo": repo.path, "commit": repo.first}, patches="set")
        return cli("patch", "check")

    return call


def test_a_patch_as_a_browser_saves_it_is_refused_by_name(folder):
    answer = folder({"0001-a.patch": CLEAN, "0002-b.patch.txt": diff("b", None, "x\n")})
    assert "would not be applied: 0002-b.patch.txt." in answer.exits(2).error


def test_one_more_leading_folder(cli, folder, repo):
    repo.commit({"src/new.txt": "x\n", "src/a.txt": CHANGED})
    assert "`1.patch -p2`" in folder({"1.patch": diff("top/src/new.txt", None, "x\n")}).exits(4).error
    answer = folder(
        {"2.patch": CLEAN.replace("/src/", "/top/src/"), "series": "1.patch -p2\n2.patch -p2 # why\n"}
    )
    assert (answer.exits(0)["tree"], "warning" in answer.said) == (repo.tree(), False)

    checkout = Repo.at(Path(cli("patch", "edit")["path"]))
    (checkout.path / "src/a.txt").write_text("amended\n")
    checkout.git("commit", "-qa", "--amend", "--no-edit")
    cli("patch", "save").exits(0)
    assert Path("set/series").read_text() == "1.patch -p2\n2.patch # why\n"
    assert cli("patch", "check")["tree"] == checkout.tree()


def test_numbers_of_unequal_width(folder):
    steps = {"1.patch": (None, "1\n"), "2.patch": ("1\n", "2\n"), "10.patch": ("2\n", "10\n")}
    answer = folder({name: diff("n", *texts) for name, texts in steps.items()})
    assert "order is the likely cause: by name it comes before 2.patch" in answer.exits(4).error


def test_a_url_is_no_patch(cli):
    path = write_recipe(Path("r.yaml"), extends="upstream", patches=["https://example.org/pull/1.patch"])
    assert "source.merge" in cli("patch", "check", path).exits(2).error


QUOTES = [
    diff("quoted", None, "x\n"),
    "diff --git a/q b/q\nnew file mode 100644\n" + diff("q", None, "x\n"),
    "---\nA rule, and half a hunk:\n@@ -1,9 +1,9 @@\n-old\n+new\n",
]


@pytest.mark.parametrize("quote", QUOTES)
def test_a_diff_quoted_in_a_message_is_not_applied(check, repo, quote):
    repo.commit({"src/a.txt": CHANGED}, f"First\n\nI also tried:\n\n{quote}\nIt was slower.")
    repo.commit({"second": "2\n"}, f"Second\n\n{quote}")
    assert check(repo.git("format-patch", "--stdout", repo.first)).exits(0)["tree"] == repo.tree()
    check(repo.git("format-patch", "--stdout", "--no-stat", repo.first)).exits(4)


def test_every_message_of_an_mbox_can_declare_a_proof(repo):
    repo.commit({"one": "Proof-Log: only code\n"}, "One\n\nProof-Log: first\nProof-Backend: cuda")
    repo.commit({"two": "2\n"}, f"Two\n\n{QUOTES[0]}\nProof-Log: second")
    mbox = Patch(Path("x.mbox"), repo.git("format-patch", "--stdout", repo.first).encode())
    assert [(proof.name, proof.log, proof.backend) for proof in proofs.read_patch_proofs([mbox])] == [
        ("x.mbox", "first", "cuda"),
        ("x.mbox, message 2", "second", "any"),
    ]


def test_a_mail_written_by_hand(check, repo):
    repo.commit({"src/a.txt": CHANGED})
    assert check(f"Subject: x\n\n{CLEAN}---\nA footer.\n").exits(0)["tree"] == repo.tree()
    assert check(f"Subject: x\n\n{QUOTES[0]}---\n{CLEAN}").exits(0)["tree"] == repo.tree()
    repo.commit({"q": "x\n"})
    assert check(f"Subject: x\n\n{CLEAN}\n{QUOTES[1]}").exits(0)["tree"] == repo.tree()


LIKE_A_DIFF = [
    "--",
    "-",
    "---",
    "-- a/x",
    "++ b/x",
    "@@ -1 +1 @@",
    "Subject: x",
    "1 file changed",
    "",
    "é",
    "a\r",
]


@pytest.mark.compile
@pytest.mark.parametrize("seed", range(6))
def test_a_random_history_gives_gits_tree_in_each_form(check, repo, seed):
    rng = random.Random(seed)
    for number in range(3):
        for _ in range(3):
            path = repo.path / rng.choice(["src/a.txt", "b c.txt", "src/é.txt", f"new/{number}"])
            path.parent.mkdir(exist_ok=True)
            lines = path.read_bytes().decode().split("\n") if path.exists() else []
            at = rng.randint(0, len(lines))
            lines[at : at + rng.randint(0, 2)] = [*rng.sample(LIKE_A_DIFF, 3), str(rng.random())]
            path.write_bytes("\n".join(lines).encode())
        rng.choice([path.unlink, lambda: path.chmod(0o755), lambda: path.rename(f"{path}.{number}")])()  # noqa: B023
        repo.commit({"count": str(number)}, f"Change {number}\n\nA message.")

    def export(*flags):
        return subprocess.run(["git", *flags], cwd=repo.path, capture_output=True, check=True).stdout

    forms = [
        [export("format-patch", "--stdout", repo.first)],
        [export("format-patch", "--stdout", "--no-stat", repo.first)],
        [export("format-patch", "--stdout", "-1", f"HEAD~{back}") for back in (2, 1, 0)],
        [export("log", "-p", "--reverse", f"{repo.first}..")],
        [export("diff", repo.first)],
        [export("diff", "--no-prefix", "--no-renames", repo.first)],
    ]
    assert [check(*form).exits(0)["tree"] for form in forms] == [repo.tree()] * len(forms)
