"""Faults that only a scenario shows, and what the settings do to the scenarios."""

import pytest

FLIP = "((uint32_t *)row)[1] ^= 1;"
REQUEST = "/* before each request */"
DRAFTING = {"target": "m", "draft": "m", "args": "-ub 128 -np 3 --spec-type draft-simple"}
WITHOUT_DRAFT = {"target": "m", "args": "-ub 128 -np 3"}
OVERLAPS = ["joining", "hang-ups", "deep slots"]
NO_OVERLAPS = "overlapping requests on served, since the tap can't hold this server"


@pytest.fixture
def served(recipe):
    """Writes a recipe with one profile, which has three slots and a draft."""

    def write(**keys):
        keys.setdefault("profiles", {"served": DRAFTING})
        keys["verify"] = {"quick": False, **keys.get("verify", {})}
        return recipe(models={"m": {"fixture": "draft"}}, **keys)

    return write


@pytest.fixture
def on_both_sides(served, recipe, patches):
    """Writes a recipe whose reference has the patches so far, and whose candidate has a harmless one more."""

    def write(profiles=None, **verify):
        reference = recipe("reference", patches=sorted(patches.folder.iterdir()))
        patches.harmless()
        return served(
            profiles=profiles or {"served": DRAFTING}, verify={"reference": {"recipe": reference}, **verify}
        )

    return write


def cases(answer):
    return {case["name"]: case for case in answer["cases"]}


def with_verdict(answer, verdict):
    return [case["name"] for case in answer["cases"] if case["verdict"] == verdict]


@pytest.mark.compile
def test_a_reference_that_turns_out_not_to_be_held_fails_nothing(cli, served, patches, monkeypatch):
    monkeypatch.setattr("buildtool.server.overlap.can_follow_requests", lambda server, capture: True)
    patches.harmless()
    answer = cli("verify", served(profiles={"served": WITHOUT_DRAFT})).exits(0)
    assert {cases(answer)[name]["outcome"] for name in OVERLAPS} == {"not applicable"}
    assert "in a way that the tap can't see" in cases(answer)["joining"]["reason"]
    assert cases(answer)["depth"]["outcome"] == "identical"
    assert NO_OVERLAPS in answer["left_out"]


@pytest.mark.compile
def test_a_harmless_patch_passes_every_scenario_that_the_server_can_do(cli, served, patches):
    patches.harmless()
    answer = cli("verify", served()).exits(0)
    assert with_verdict(answer, "identical") == [
        *("basic", "drafts", "sampling", "second turn", "edited turn", "slots", "widths", "depth")
    ]
    # The miniature server knows no grammar, and forgets a conversation when another takes its slot.
    # It also serves one request at a time.
    assert with_verdict(answer, "not-run") == ["grammar", "resumed turn", *OVERLAPS]
    assert NO_OVERLAPS in answer["left_out"]
    assert "does not follow the grammar" in cases(answer)["grammar"]["reason"]
    assert "does not follow the grammar" in answer.said
    assert "13 of 13 cases, 5 of them not applicable" in answer["reached"]
    assert (cases(answer)["depth"]["depth"], cases(answer)["depth"]["profile"]) == (2024, "served")
    (result,) = answer["results"]
    assert (
        answer["rows_compared"] == result["rows_compared"] == sum(c["rows_compared"] for c in answer["cases"])
    )


@pytest.mark.compile
@pytest.mark.parametrize(
    ("name", "file", "marker", "code"),
    [
        ("depth", "src/llama.c", "/* after each row */", f"if (pos > 1800) {FLIP}"),
        ("slots", "src/llama.c", "/* after each row */", f"if (batch.seq_id[i][0] == 2) {FLIP}"),
        ("widths", "src/llama.c", "/* after each row */", f"if (batch.n_tokens == 128 + 7) {FLIP}"),
        ("second turn", "server/main.c", "/* before reusing a prefix */", "if (kept > 50) kept++;"),
        (
            "edited turn",
            "server/main.c",
            "/* before reusing a prefix */",
            "if (kept > 50 && kept < slot->known) kept += 2;",
        ),
        ("sampling", "server/main.c", REQUEST, 'if (!strstr(request, "temperature")) tokens[0] ^= 1;'),
    ],
)
def test_a_fault_that_only_one_scenario_shows(cli, served, patches, name, file, marker, code):
    planted = patches.insert("fault", file, marker, f"rand();\n{code}")  # so that a whole line of it runs
    patches.harmless()
    path = served(
        profiles={"served": WITHOUT_DRAFT}
    )  # or `drafts`, which goes first, would show some of them
    cli("verify", path, "--quick").exits(0)
    answer = cli("verify", path).exits(7)
    assert (with_verdict(answer, "differs"), answer["culprit"]) == ([name], planted)
    assert answer["results"][0]["first_row"]["request"] == name
    assert name in answer.error
    names = list(cases(answer))
    for later in names[names.index(name) + 1 :]:
        assert (cases(answer)[later]["verdict"], cases(answer)[later]["depth"]) == ("not-run", 0)


@pytest.mark.compile
def test_quick_is_the_basic_case_alone(cli, served, patches):
    patches.harmless()
    assert list(cases(cli("verify", served(), "--quick").exits(0))) == ["basic"]
    assert list(cases(cli("verify", served(verify={"quick": True})).exits(0))) == ["basic"]
    assert "depth" in cases(cli("verify", served(verify={"quick": True}), "--depth", "600").exits(0))
    assert "--quick" in cli("verify", served(), "--quick", "--depth", "600").exits(2).error


@pytest.mark.compile
def test_no_scenario_runs_once_any_profile_has_differed(cli, served, patches):
    patches.after_each_row("draft", f"if (context->is_draft)\n{FLIP}")
    path = served(profiles={"plain": {"target": "m"}, "served": DRAFTING})
    answer = cli("verify", path).exits(7)
    assert [case["name"] for case in answer["cases"] if case["verdict"] != "not-run"] == ["basic", "basic"]
    assert "as deployed" not in answer.said
    # That pass of the basic case is no pass of the profile.
    alone = cli("verify", path, "--profile", "plain").exits(7)
    assert "Run the candidate on plain as deployed" in alone.said
    assert alone["profile_verdicts"] == {"plain": "identical", "served": "differs"}


@pytest.mark.compile
def test_a_variant_is_run_in_the_scenarios_too(cli, served, patches):
    patches.after_each_row("deep", f'if (pos > 1000 && getenv("SWITCH")) {FLIP}')
    answer = cli("verify", served(), "--variant", "SWITCH=1", "--no-blame").exits(7)
    assert [result["verdict"] for result in answer["results"]] == ["identical", "differs"]


@pytest.mark.compile
def test_depth_is_as_asked_for_and_the_context_allows(cli, served, patches):
    patches.after_each_row("deep", f"if (pos > 1900)\n{FLIP}")
    assert cases(cli("verify", served(), "--depth", "1k").exits(0))["depth"]["depth"] == 1000
    cli("verify", served(verify={"depth": 1950}), "--no-blame").exits(7)
    patches.replace("mended", "src/llama.c", "pos > 1900", "pos > 9000")
    deepest = cases(cli("verify", served(), "--depth", "5000").exits(0))["depth"]
    assert (deepest["depth"], deepest["reason"]) == (
        2024,
        "depth 2,024 of 5,000 tokens, since the context holds 2,048",
    )


@pytest.mark.compile
def test_a_fault_that_only_the_users_prompt_shows(cli, served, patches, tmp_path):
    patches.insert("word", "server/main.c", REQUEST, 'if (strstr(request, "zebra"))\ntokens[0] ^= 1;')
    (tmp_path / "mine.txt").write_text("A horse\r\n", encoding="utf-16")
    path = served(verify={"prompts": "mine.txt", "quick": True})
    cli("publish", path).exits(0)
    (tmp_path / "mine.txt").write_text("A zebra\r\n", encoding="utf-16")
    assert "prompt 1: mine.txt" in cli("publish", path).exits(9).error


@pytest.mark.parametrize(("content", "error_id"), [(None, "prompt-unreadable"), (" \n", "prompt-empty")])
def test_a_bad_prompt_is_refused_before_the_build(cli, served, tmp_path, content, error_id):
    if content:
        (tmp_path / "mine.txt").write_text(content)
    answer = cli("verify", served(), "--prompt", "mine.txt").exits(2)
    assert answer.error_id == error_id
    assert "Smoke" not in answer.said


@pytest.mark.compile
def test_a_prompt_that_does_not_fit_is_named(cli, served, patches, tmp_path):
    patches.harmless()
    (tmp_path / "long.txt").write_text("word " * 400)
    answer = cli("verify", served(verify={"tokens": 64}), "--quick", "--prompt", "long.txt").exits(0)
    assert with_verdict(answer, "not-run") == ["prompt 1: long.txt"]
    assert "don't fit a context of 2,048" in answer.said


@pytest.mark.compile
@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("if (slot->id == 2 && length > 50) abort();", "the reference did not run"),
        ("if (slot->id == 2 && length > 50) tokens[length - 1] = getpid();", "disagrees with itself"),
    ],
)
def test_a_reference_that_fails_on_the_users_profile_verifies_nothing(
    cli, patches, on_both_sides, code, words
):
    patches.insert("fault", "server/main.c", REQUEST, code)
    answer = cli("verify", on_both_sides(profiles={"served": WITHOUT_DRAFT})).exits(8)
    assert cases(answer)["slots"]["verdict"] == answer["verdict"] == "inconclusive"
    assert words in cases(answer)["slots"]["reason"]
    assert words in answer.error
    assert {"sampling", "widths", "depth"} <= set(with_verdict(answer, "identical"))


@pytest.mark.compile
def test_a_candidate_that_crashes_in_a_scenario_fails(cli, served, patches):
    patches.insert("crash", "server/main.c", REQUEST, "if (length > 1000) abort();")
    assert "depth" in cli("verify", served()).exits(6).error
    cli("publish", served()).exits(9)
    assert "an earlier check" in cli("publish", served(), "--quick").exits(9).error


@pytest.mark.compile
def test_a_milder_difference_does_not_replace_one_at_depth(cli, served, patches):
    patches.after_each_row("both", f"{FLIP} if (pos > 1800) row[7] = 9;")
    path = served(verify={"require": "tokens"})
    assert cli("verify", path, "--no-blame").exits(7)["results"][0]["class"] == "diverged"
    assert "an earlier check" in cli("publish", path, "--quick").exits(9).error


@pytest.mark.compile
def test_a_difference_outlives_a_later_scenario_that_the_reference_cannot_show(cli, patches, on_both_sides):
    patches.insert(
        "unsteady",
        "server/main.c",
        REQUEST,
        "if (slot->id == 2 && length > 50) tokens[length - 1] = getpid();",
    )
    path = on_both_sides(profiles={"served": WITHOUT_DRAFT}, require="tokens")
    patches.insert("fault", "server/main.c", "/* before reusing a prefix */", "if (kept > 50) kept++;")
    answer = cli("verify", path, "--no-blame").exits(7)
    assert (cases(answer)["second turn"]["verdict"], "Not compared" in answer.said) == ("differs", False)


@pytest.mark.compile
def test_a_race_at_depth_is_not_cleared_by_a_run_that_stops_short(cli, served, patches, tmp_path):
    racing = tmp_path / "racing"
    patches.harmless()
    patches.after_each_row(
        "race", f'if (pos > 1500 && !access("{racing}", 0))\nrow[1] += getpid() % 4096 / 8192.0f;'
    )
    path = served(verify={"require": "near-tie"})
    racing.touch()
    assert cli("verify", path, "--no-blame").exits(7)["results"][0]["steady"] is False
    racing.unlink()
    assert cli("verify", path, "--depth", 600).exits(7).error_id == "build-known-to-differ"
    cli("publish", path).exits(9)
    cli("verify", path).exits(0)
    cli("publish", path).exits(0)


@pytest.mark.compile
def test_a_weaker_requirement_runs_on_past_a_difference_that_it_allows(cli, served, patches):
    patches.after_each_row("bit", FLIP)
    answer = cli("verify", served(), "--require", "tokens", "--no-blame").exits(0)
    assert (cases(answer)["depth"]["depth"], answer["results"][0]["class"]) == (2024, "logits only")
    patches.after_each_row("deep", "if (pos > 1800) row[best + 1] += 3;")
    answer = cli("verify", served(), "--require", "tokens", "--no-blame").exits(7)
    assert (answer["results"][0]["class"], answer["results"][0]["flips"][0]["request"]) == (
        "diverged",
        "depth",
    )


@pytest.mark.compile
def test_a_draft_that_is_never_accepted_is_accepted_at_random(cli, patches, on_both_sides):
    patches.replace("flag", "server/main.c", '"--vocab N', '"--spec-synth-len L\\n--vocab N')
    patches.insert("on", "server/main.c", "has_draft |=", 'if (strstr(flag, "synth"))\nputenv("SYNTH=1");')
    patches.replace("wrong", "src/llama.c", "state % 3 == 0", '(state % 3 == 0 || !getenv("SYNTH"))')
    patches.replace(
        "header", "server/generate.h", "#include <llama.h>", "#include <llama.h>\n#include <stdlib.h>"
    )
    patches.replace(
        "never",
        "server/generate.c",
        "= sample(draft, 0);",
        '= sample(draft, 0);\ntokens[last + i + 1] *= getenv("SYNTH") != 0;',
    )
    path = on_both_sides()
    assert cli("verify", path, "--quick").exits(0)["results"][0]["accepted"] == 0
    assert cases(cli("verify", path).exits(0))["drafts"]["verdict"] == "identical"
    patches.insert(
        "fault", "server/generate.c", "if (!agreed) break;", "if (agreed) tokens[last] ^= column == 1;"
    )
    assert with_verdict(cli("verify", path, "--no-blame").exits(7), "differs") == ["drafts"]


@pytest.mark.compile
def test_attach_takes_no_lighter_workload_than_the_recipes(cli, served, patches, tmp_path):
    patches.harmless()
    (tmp_path / "mine.txt").write_text("A prompt of my own")
    (artifact,) = cli("publish", served(verify={"prompts": "mine.txt", "depth": 900})).exits(0)["artifacts"]
    reference = cli("build", served(patches=[])).exits(0)["builds"][0]["bin_dir"] + "/llama-server"
    attach = ("verify", artifact["path"], "--attach", "--reference", reference)
    for lighter in ((), ("--quick",), ("--depth", "800")):
        own = ("--prompt", "mine.txt") if lighter else ()
        assert cli(*attach, *lighter, *own).exits(2).error_id == "attach-fewer-scenarios"
    deeper = cli(*attach, "--prompt", "mine.txt", "--depth", "1000").exits(0)
    assert deeper["attached"]
    assert [case["depth"] for case in deeper["cases"] if case["name"] == "depth"] == [1000, 900]


@pytest.mark.compile
def test_a_recipe_with_no_profile_is_also_checked_on_a_hybrid(cli, recipe, patches):
    patches.insert(
        "hybrid", "server/main.c", "has_draft |=", 'if (strstr(argv[i], "/hybrid-"))\nputenv("H=1");'
    )
    planted = patches.after_each_row("fault", f'if (getenv("H"))\n{FLIP}')
    path = recipe(verify={"quick": False})
    cli("verify", path, "--quick").exits(0)
    answer = cli("publish", path).exits(9)
    assert "fixture-hybrid" in answer.error
    assert planted in answer.error
    cli("verify", path, "--profile", "fixture-hybrid", "--no-blame").exits(7)


@pytest.mark.compile
def test_the_hybrid_is_left_out_where_the_reference_cannot_load_it(cli, recipe, patches):
    patches.insert("old", "server/main.c", "has_draft |=", 'if (strstr(argv[i], "/hybrid-"))\nreturn 1;')
    old = recipe("reference", patches=sorted(patches.folder.iterdir()))
    assert "fixture-hybrid" in cli("verify", recipe(verify={"quick": False})).exits(6).said
    patches.harmless()
    answer = cli("verify", recipe(verify={"quick": False, "reference": {"recipe": old}})).exits(0)
    assert [result["profile"] for result in answer["results"]] == ["fixture", "fixture-draft"]
    assert "fixture-hybrid is left out" in answer.said
