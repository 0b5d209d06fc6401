import pytest
from support import MINI, Repo

pytestmark = pytest.mark.compile

FAULTS = {
    "bits": ("src/llama.c", "/* after each row */", "((uint32_t *)row)[1] ^= 1;"),
    "load": ("server/main.c", "/* before loading */", 'fputs("error loading model\\n", stderr); return 1;'),
    "deep bits": ("src/llama.c", "/* after each row */", "if (pos > 1500) ((uint32_t *)row)[1] ^= 1;"),
    "deep abort": ("server/main.c", "/* before each request */", "if (length > 1500) abort();"),
    "no cache": ("server/main.c", "/* before reusing a prefix */", "kept = 0;"),
    "break": ("src/broken.c", None, "not C"),
    "mend": ("src/broken.c", None, None),
    "idle": ("notes", None, "text"),
}


@pytest.fixture
def bisect(cli, recipe, tmp_path):
    def call(history, *words, quick=True):
        repo, commits = Repo(tmp_path / "upstream", MINI), []
        for step in history:
            name, marker, text = FAULTS[step]
            commits.append(
                repo.commit({name: (MINI / name).read_text().replace(marker, text) if marker else text}, step)
            )
        path = recipe(source={"repo": repo.path, "commit": repo.first}, verify={"quick": quick})
        return cli("bisect", path, "--bad", "main", "--profile", "fixture", *words), commits

    return call


def test_the_first_commit_that_changes_the_bits(bisect):
    answer, commits = bisect(["idle", "break", "idle", "mend", "bits", "load"])
    assert (answer.exits(0)["first_bad"], answer["subject"]) == (commits[4], "bits")
    assert "skip" in [tested["mark"] for tested in answer["tested"]]


@pytest.mark.parametrize(
    ("fault", "case"), [("deep bits", "depth"), ("deep abort", "depth"), ("no cache", "second turn")]
)
def test_the_first_commit_that_fails_a_scenario(bisect, fault, case):
    answer, commits = bisect(["idle", fault, "idle"], quick=False)
    assert (answer.exits(0)["first_bad"], f"'{case}'" in answer["reason"]) == (commits[1], True)


def test_the_first_commit_that_stops_loading(bisect):
    answer, commits = bisect(["bits", "load", "idle"], "--load-only")
    assert answer.exits(0)["first_bad"] == commits[1]
    assert "error loading model" in answer["reason"]


def test_a_change_hidden_among_commits_that_dont_build(bisect):
    answer, commits = bisect(["break", "bits", "mend"])
    assert (answer.exits(8)["first_bad"], sorted(answer["candidates"])) == (None, sorted(commits))


def test_a_bad_commit_that_is_good(bisect):
    assert bisect(["idle"])[0].exits(8).error_id == "bisect-end-not-bad"
