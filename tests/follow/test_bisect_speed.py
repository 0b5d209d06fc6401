"""`bisect --slower` and `--with-patches`."""

import pytest

SERVER, REQUEST = "server/main.c", "/* before each request */"


def marks(answer):
    return {tested["commit"]: tested["mark"] for tested in answer["tested"]}


@pytest.fixture
def bisect(cli):
    return lambda *words: cli("bisect", "--bad", "main", *words)


@pytest.mark.compile
def test_the_commit_that_lost_most_of_the_speed(bisect, recipe, upstream):
    recipe()
    small, large = upstream.edit(SERVER, "cost = 1", "cost = 1.1"), upstream.edit(SERVER, "= 1.1", "= 4.4")
    upstream.idle()
    answer = bisect("--slower").exits(0)
    assert (answer["first_bad"], marks(answer)[small]) == (large, "good")
    assert answer["slowdown"]["step"]["delta"] == pytest.approx(-0.75, abs=0.001)


@pytest.mark.compile
def test_a_loss_that_shows_only_at_depth(bisect, recipe, upstream):
    recipe(bench={"tokens": 2})
    bad = upstream.edit(SERVER, REQUEST, "if (length == 1500) cost = 2;")
    answer = bisect("--slower").exits(8)
    assert answer["first_bad"] is None and "can't tell that it is slower" in answer.error
    assert bisect("--slower", "--depth", 1500).exits(0)["first_bad"] == bad


@pytest.mark.compile
def test_a_commit_too_noisy_to_mark_is_not_guessed_at(bisect, recipe, upstream):
    recipe()
    noise = upstream.by_turns(1, 4)
    noisy, slow = upstream.edit(SERVER, REQUEST, noise), upstream.edit(SERVER, noise, "cost = 4;")
    answer = bisect("--slower").exits(8)
    assert (answer["first_bad"], sorted(answer["candidates"])) == (None, sorted([noisy, slow]))
    assert "can't tell" in answer["tested"][1]["reason"]


@pytest.mark.compile
def test_a_loss_that_does_not_repeat_names_no_commit(bisect, recipe, upstream, tmp_path):
    recipe()
    starts = f'FILE *log = fopen("{tmp_path}/starts", "a"); fputc(0, log); mine = ftell(log); fclose(log);'
    upstream.edit(SERVER, REQUEST, f"static long mine; if (!mine) {{ {starts} }} if (mine <= 3) cost = 4;")
    answer = bisect("--slower").exits(8)
    assert answer["first_bad"] is None and answer.error_id == "slowdown-not-confirmed"


@pytest.mark.compile
def test_a_commit_that_harms_only_the_patched_build(bisect, recipe, upstream, patches):
    patches.after_each_row("knob", "((uint32_t *)row)[1] ^= KNOB;")
    upstream.pull(3, upstream.first, [{"pull": "text\n"}])
    recipe({"pr": 3})
    clash = upstream.commit({"pull": "other\n"})
    upstream.commit({"pull": None})
    bad = upstream.knob("#define KNOB 1")
    assert bisect("--good", upstream.first).exits(8).error_id == "bisect-end-not-bad"
    answer = bisect("--with-patches").exits(0)
    assert answer["first_bad"] == bad
    assert "doesn't merge" in bisect("--with-patches", "--bad", clash).exits(8).error


@pytest.mark.parametrize(
    "words", [("--slower", "--load-only"), ("--rounds", 5), ("--slower", "--depth", "1k,2k")]
)
def test_options_that_do_not_go_together(bisect, recipe, words):
    recipe()
    assert words[-2] in bisect(*words).exits(2).error
