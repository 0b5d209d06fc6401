"""`init --from` takes or drops no branch of a script in silence."""

from pathlib import Path

import pytest

from buildtool.recipe import loading

pytestmark = pytest.mark.usefixtures("no_gpu")
START = "git checkout b1\nCTX=1\n"
LAUNCH = "\nexec llama-server -m a.gguf -c $CTX\n"


@pytest.fixture
def init(cli):
    def run(middle, *words):
        Path("fix.patch").touch()
        Path("start.sh").write_text(START + middle + LAUNCH)
        return cli("init", "project", "--from", "start.sh", *words)

    return run


def written():
    recipe = loading.load_recipe("project").recipe
    contexts = [profile.flags.value("-c") for profile in recipe.profiles.values()]
    return recipe.source.tag, [path.name for path in recipe.patches[:-1]], contexts


@pytest.mark.parametrize(
    ("middle", "answer", "expected"),
    [
        ('if [ -n "$FAST" ]; then git apply fix.patch; fi', "1", ("b1", ["fix.patch"], ["1"])),
        ("if a; then CTX=2; elif b; then CTX=3; else CTX=4; fi", "2", ("b1", [], ["3"])),
        ('case "$1" in\n --old|-o) git checkout b0;;\n *) CTX=2\nesac', "1", ("b0", [], ["1"])),
        ("[[ -n $A && -n $B ]] && git checkout b2 && CTX=2", "1", ("b2", [], ["2"])),
        ("git checkout b2 || git checkout b3", "none", ("b2", [], ["1"])),
        ("git apply --check fix.patch &&\n git apply fix.patch", "none", ("b1", [], ["1"])),
        ("old() { git checkout b0; }", "none", ("b1", [], ["1"])),
        ("big() { CTX=$1; }\nif a; then b && big 9; fi", "2", ("b1", [], ["9"])),
        ("if a; then exec llama-server -m a.gguf -c 5; fi", "1", ("b1", [], ["5"])),
        ("for p in fix.patch; do a && continue; git apply $p; done", "1", ("b1", [], ["1"])),
        ("while a; do CTX=2; done", "1", ("b1", [], ["2"])),
        ("a && N=2\nb && CTX=${N:-1}", "1,2", ("b1", [], ["2"])),
    ],
)
def test_a_branch_that_changes_the_recipe_is_asked_about(init, middle, answer, expected):
    question = init(middle).exits(2)
    assert "--branches" in question.error
    assert question["branches"][0]["line"] >= 3
    assert not Path("project").exists()
    init(middle, "--branches", answer).exits(0)
    assert written() == expected


def test_what_is_certain_or_changes_nothing_needs_no_answer(init):
    answer = init("""
        die() { echo "$1" >&2; exit 1; }
        function apply { git apply "$1"; }
        cd . || exit
        [ -f a.gguf ] || die "no model"
        if ! command -v cmake >/dev/null; then sudo apt install cmake; exit 1; fi
        (cd elsewhere && cmake --build .)
        git fetch && git checkout b2 && CTX=2
        for patch in fix.patch; do apply "$patch"; done
    """).exits(0)
    assert written() == ("b2", ["fix.patch"], ["2"])
    assert "the command apt" in answer["not_carried"]


def test_answers_and_scripts_that_are_refused(init):
    choice = 'if [ "$A" ]; then CTX=2; else CTX=3; fi'
    assert init(choice, "--branches", "1,2").exits(2).error_id == "script-branches-exclusive"
    assert "no branch 3" in init(choice, "--branches", "3").exits(2).error
    assert "give numbers" in init(choice, "--branches", "first").exits(2).error
    for endless in (
        "f() { f; }; f",
        "(" * 500,
        "A=" + "${B:-" * 900 + "}" * 900,
        "a || b\n" * 500,
        "A=xx\n" + "A=$A$A\n" * 40,
    ):
        assert "limit" in init(endless).exits(2).error
