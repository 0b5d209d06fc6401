"""Where each kind of pin moves to, and how a move is written into a recipe. Nothing is compiled."""

from pathlib import Path

import pytest
from editing import TEXT, changed
from support import Repo, diff

from buildtool.errors import UsageError
from buildtool.patching import moving
from buildtool.recipe import journal, loading
from buildtool.source import upstream
from buildtool.targets import recipe_moving
from buildtool.targets.project import Project


@pytest.fixture
def repo(tmp_path):
    repo = Repo(tmp_path / "upstream")
    repo.first = repo.commit({"file": TEXT})
    return repo


@pytest.fixture
def move(cli):
    """Moves ./recipe.yaml, checks that it then gives the tree that was tried, and returns its text."""

    def call(onto=None):
        project = Project(loading.load_recipe(None))
        source = upstream.newest_source(
            project.git, upstream.with_resolved_commits(project.recipe.source, project.base), onto
        )
        done = recipe_moving.move_recipe(project, source)
        tree = done.project.series.tree
        journal.write_files(moving.files_for_move(project.git, project.file, done.move))
        checked = cli("patch", "check", *["--locked"] * Path("recipe.lock").exists()).exits(0)
        assert (checked["commit"], checked["tree"]) == (source.commit, tree)
        assert cli("follow", *(("--onto", onto) if onto else ())).exits(0)["status"] == "current"
        return Path("recipe.yaml").read_bytes().decode()

    return call


def write(text):
    Path("recipe.yaml").write_bytes(text.encode())
    return text


def head(repo, number):
    return repo.git("rev-parse", f"refs/pull/{number}/head").strip()


@pytest.mark.compile
@pytest.mark.parametrize(("mark", "end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_comments_and_line_ends_stay(repo, move, mark, end):
    for number in (1, 2, 3):
        repo.pull(number, repo.first, [{f"pull-{number}": "first\n"}])
    old = head(repo, 2)
    gone = "    # Soon to merge.\n    - pr: 1\n"
    text = (
        f"# Mine.\nsource:\n  repo: upstream\n  commit: {repo.first[:9]}  # good\n  merge:\n{gone}"
        f"    - pr: 2  # the kernel\n      commit: {old}\n    - {{pr: '#3'}}\n# The end.\n"
    )
    write(mark + text.replace("\n", end))
    repo.pull(2, repo.first, [{"pull-2": "second\n"}])
    repo.git("merge", "-q", "--no-ff", "-m", "Merge", head(repo, 1))
    tip = repo.commit({})
    expected = text.replace(gone, "").replace(repo.first[:9], tip).replace(old, head(repo, 2))
    assert move() == expected.replace("\n", end)
    assert head(repo, 3) in Path("recipe.lock").read_text()


def test_a_branch_moves_in_the_lock_alone(cli, repo, move):
    text = write("source: {repo: upstream, branch: main}\n")
    cli("lock").exits(0)
    middle, tip = repo.commit({"new": "1"}), repo.commit({"new": "2"})
    for onto, commit in ((middle, middle), (None, tip)):
        assert move(onto) == text and commit in Path("recipe.lock").read_text()


def test_a_tag_moves_to_the_highest_of_its_form(repo, move):
    for tag in ("b9", "b100", "b20", "v200", "b300-rc"):
        repo.git("tag", tag, repo.commit({"tag": tag}))
    write("source:\n  repo: upstream\n  tag: b9\n")
    assert move() == "source:\n  repo: upstream\n  tag: b100\n"


def tag_with_hash(repo, form):
    commit = repo.commit({"file": form + repo.git("rev-parse", "HEAD")})
    repo.git("tag", "-a", "-m", "Release", tag := form.format(commit[:7]))
    return tag


@pytest.mark.parametrize(
    "forms",
    [
        ["fork-b140-{}", "fork-b141-{}", "fork-b142-{}"],
        ["fork-b140-{}", "fork-b150-{}", "fork-b1-{}"],
        ["master-{}"] * 4,
        ["v1.2-3-g{}", "v1.2-4-g{}"],
    ],
)
def test_tags_that_hold_a_hash_are_ordered_by_ancestry(repo, move, forms):
    repo.git("config", "uploadpack.allowFilter", "true")
    tags = [tag_with_hash(repo, form) for form in forms]
    tag_with_hash(repo, "other-{}")
    write(f"source:\n  repo: upstream\n  tag: {tags[0]}\n")
    assert move() == f"source:\n  repo: upstream\n  tag: {tags[-1]}\n"


@pytest.mark.parametrize(
    ("old_form", "new_form"), [("fork-b140-{}", "fork-b150-{}"), ("master-{}", "master-{}")]
)
def test_a_fork_that_was_rebased_is_not_called_current(cli, repo, old_form, new_form):
    write(f"source:\n  repo: upstream\n  tag: {tag_with_hash(repo, old_form)}\n")
    repo.git("reset", "-q", "--hard", repo.first)
    repo.commit({"upstream": "moved"})
    later = tag_with_hash(repo, new_form)
    error = cli("follow").exits(2).error
    assert later in error and "--onto" in error


@pytest.mark.parametrize(
    "text",
    [
        "source:\n\N{NO-BREAK SPACE} repo: upstream\n\N{NO-BREAK SPACE} commit: PIN  # good\nbuild:\n  arch: cpu\n",
        "source:\n  commit: PIN\n  repo: upstream\n".replace(" ", "\N{NO-BREAK SPACE}"),
        "source:\n  repo: upstream\n  commit: &pin PIN\n",
        "source: {\n  repo: upstream,  # ours\n  # Tested in May.\n  commit: PIN  # good\n}\n",
    ],
)
def test_only_the_pin_changes_however_the_recipe_is_written(cli, repo, move, text):
    write(text.replace("PIN", repo.first))
    tip = repo.commit({})
    assert move() == text.replace("PIN", tip)
    cli("patch", "rebase", "--onto", repo.first).exits(0)
    assert Path("recipe.yaml").read_text() == text.replace("PIN", repo.first)


@pytest.mark.parametrize("command", [("follow", "--write"), ("patch", "rebase", "--onto", "main")])
def test_a_pin_that_another_key_refers_to_is_not_rewritten(cli, repo, command):
    text = write(
        f"source:\n  repo: upstream\n  commit: &pin {repo.first}\nbuild:\n  cmake: {{LABEL: *pin}}\n"
    )
    repo.commit({})
    assert "Nothing was written" in cli(*command).exits(2).error
    assert Path("recipe.yaml").read_text() == text


@pytest.fixture
def two_patches(repo):
    Path("patches").mkdir()
    Path("patches/five.patch").write_text(diff("file", TEXT, changed(l5="five")))
    Path("patches/thirty.patch").write_text(diff("file", TEXT, changed(l30="thirty")))
    write(f"source: {{repo: upstream, commit: {repo.first}}}\npatches: [patches]\n")
    return {path: path.read_bytes() for path in Path("patches").iterdir()}


@pytest.mark.compile
@pytest.mark.parametrize("upstream_change", [{"l5": "five"}, {"l7": "seven"}], ids=["taken", "rebased"])
@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("stable.yaml", "patches"),
        ("recipes/old.yml", "../patches/five.patch"),
        ("../beside/r.yaml", "HERE/patches"),
    ],
)
def test_patches_that_another_recipe_uses_stay_as_they_are(
    repo, move, two_patches, name, entry, upstream_change
):
    Path(name).parent.mkdir(exist_ok=True)
    entry = entry.replace("HERE", str(Path.cwd()))
    Path(name).write_text(
        f"source: {{tag: b1}}\npatches: [{entry}]\nmodels: {{m: {{path: '${{UNSET}}/m.gguf'}}}}\n"
    )
    repo.commit({"file": changed(**upstream_change)})
    move()
    assert {path: path.read_bytes() for path in Path("patches").iterdir()} == two_patches


def test_a_recipe_anywhere_keeps_its_patches_once_it_has_been_used(cli, repo, move, two_patches):
    distant = Path(".hidden/far/away/r.yaml")
    distant.parent.mkdir(parents=True)
    (distant.parent / "link").symlink_to(Path("patches").absolute())
    distant.write_text(f"source: {{repo: {repo.path}, commit: {repo.first}}}\npatches: link\n")
    tree = cli("patch", "check", distant).exits(0)["tree"]
    repo.commit({"file": changed(l5="five")})
    move()
    assert cli("patch", "check", distant).exits(0)["tree"] == tree


@pytest.mark.compile
def test_a_recipe_that_inherits_the_patches_moves_along_or_stops_the_move(cli, repo, move, two_patches):
    Path("follower.yaml").write_text("extends: recipe.yaml\n")
    Path("stable.yaml").write_text(f"extends: recipe.yaml\nsource: {{commit: {repo.first}}}\n")
    repo.commit({"file": changed(l5="five")})
    with pytest.raises(UsageError, match=r"stable\.yaml has its own pin"):
        move()
    Path("stable.yaml").unlink()
    assert "patches: [patches]" in move()
    assert cli("patch", "check", "follower.yaml")["tree"] == cli("patch", "check")["tree"]


@pytest.mark.compile
def test_a_pinned_pull_request_is_carried_until_it_merges(cli, repo, move):
    repo.pull(5, repo.first, [{"pull": "first\n"}])
    text = write("source:\n  repo: upstream\n  pr: 5\n")
    cli("lock").exits(0)
    repo.pull(5, repo.first, [{"pull": "second\n"}])
    assert move() == text and head(repo, 5) in Path("recipe.lock").read_text()
    tip = repo.commit({"new": ""})
    assert move() == f"source:\n  repo: upstream\n  commit: {tip}\n  merge:\n    - {{pr: 5}}\n"
    tip = repo.commit({"pull": "second\n"}, "Squash (#5)")
    assert move() == f"source:\n  repo: upstream\n  commit: {tip}\n  merge: []\n"


def test_a_merged_branch_that_was_deleted(repo, move):
    repo.git("checkout", "-q", "-b", "topic")
    topic = repo.commit({"topic": "text\n"})
    repo.git("checkout", "-q", "main")
    write(f"source: {{repo: upstream, commit: {repo.first}, merge: [{{branch: topic, commit: {topic}}}]}}\n")
    repo.git("merge", "-q", "--no-ff", "-m", "Merge", "topic")
    repo.git("branch", "-q", "-D", "topic")
    assert "topic" not in move()


@pytest.mark.compile
def test_an_extended_recipe_and_its_patches_stay_as_they_are(repo, move):
    for number in (1, 2):
        repo.pull(number, repo.first, [{f"pull-{number}": "text\n"}])
    Path("base/patches").mkdir(parents=True)
    Path("base/patches/five.patch").write_text(diff("file", TEXT, changed(l5="five")))
    Path("base/base.yaml").write_text(
        f"source: {{repo: ../upstream, commit: {repo.first}, merge: [{{pr: 1}}, {{pr: 2, repo: ../upstream}}]}}\n"
        "patches: patches\n"
    )
    shared = {path: path.read_bytes() for path in Path("base").rglob("*.*")}
    write("extends: base/base.yaml\n")
    repo.commit({"file": changed(l7="seven"), "pull-1": "text\n"})
    assert "- {pr: 2, repo: upstream}" in move()
    assert {path: path.read_bytes() for path in Path("base").rglob("*.*")} == shared
    assert " seven" in Path("patches/five.patch").read_text()
