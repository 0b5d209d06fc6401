"""The tree's own unit tests, on a function of the miniature project that its server never calls."""

import pytest
from support import MINI, Repo, Series

pytestmark = pytest.mark.compile

CODE, TEST = "src/llama-sampler.c", "tests/test-sampling.cpp"
FILES = {
    CODE: "int twice(int x) {\n    return 2 * x;\n}\n",
    TEST: 'extern "C" int twice(int);\nint main() { return twice(3) != 6; }\n',
}


@pytest.fixture(scope="session")
def upstream(tmp_path_factory):
    repo = Repo(tmp_path_factory.mktemp("tested") / "repo", MINI)
    return repo.path, repo.commit(FILES), repo.commit({TEST: "int main() { return 1; }\n"})


@pytest.fixture
def patches(tmp_path):
    return Series(tmp_path / "patches", lambda name: FILES.get(name) or (MINI / name).read_text())


@pytest.fixture
def verify(cli, recipe, upstream):
    def run(commit=upstream[1]):
        keys = {"models": {"m": {"fixture": "draft"}}, "profiles": {"p": {"target": "m"}}}
        keys["verify"] = {"quick": False, "depth": 64}
        return cli("verify", recipe(source={"repo": upstream[0], "commit": commit}, **keys))

    return run


def entry(answer):
    return next((case for case in answer["cases"] if case["name"] == "unit tests"), None)


def test_a_test_that_only_the_candidate_fails_is_a_difference_and_is_blamed(verify, patches):
    planted = patches.replace("planted", CODE, "2 * x", "3 * x")
    patches.harmless()
    answer = verify().exits(7)
    assert (answer["culprit"], "test-sampling exited with code 1" in answer.error) == (planted, True)


def test_a_test_that_passes_adds_no_reach(verify, patches):
    patches.replace("unseen", CODE, "2 * x", "x + 3")
    assert entry(verify().exits(8))["verdict"] == "passed"


def test_a_test_that_the_series_changes_is_left_out(verify, patches):
    patches.replace("meant", CODE, "2 * x", "3 * x")
    patches.replace("expected", TEST, "!= 6", "!= 9")
    assert entry(verify().exits(8)) is None


def test_a_test_that_the_reference_fails_shows_nothing(verify, patches, upstream):
    patches.replace("planted", CODE, "2 * x", "3 * x")
    found = entry(verify(upstream[2]).exits(8))
    assert (found["verdict"], "the reference fails it too" in found["reason"]) == ("not-run", True)
