"""Depths, resuming and reports, on the miniature server."""

import itertools
import zlib
from pathlib import Path

import pytest
from support import CHECKOUT

from buildtool.bench import benchmark_store, filler, report_files, runner
from buildtool.bench.context_depth import FillTimes
from buildtool.cli.options import BuildOptions
from buildtool.errors import SmokeError
from buildtool.server.client import ServerClient
from buildtool.targets.verify_request import VerifyRequest
from buildtool.workflows.bench import measure_before_and_after

BRIEF = ("--rounds", 1, "--tokens", 8, "--raw", "--no-verify", "--against", "none")


@pytest.fixture
def bench(cli, recipe):
    return lambda *words, profile="fixture", quiet=False: cli(
        "bench", recipe(), "--profile", profile, *BRIEF, *words, quiet=quiet
    )


@pytest.fixture
def sent(monkeypatch):
    """The body of each streamed request, with the server's timings for it."""
    seen, stream = [], ServerClient.stream

    def recording(self, path, body):
        for event in stream(self, path, body):
            seen.append(body | event["timings"])
            yield event

    monkeypatch.setattr(ServerClient, "stream", recording)
    return seen


def test_the_filler_is_varied_and_always_the_same():
    text, again, other = (
        " ".join(itertools.islice(filler.generate_passages(seed), 1000)) for seed in (0, 0, 1)
    )
    assert text == again != other
    words = text.split()
    runs = [tuple(words[n : n + 12]) for n in range(len(words) - 12)]
    assert len(set(runs)) > 0.995 * len(runs) > 50_000
    assert len(zlib.compress(text.encode())) > len(text) / 5


def test_fill_times_add_up_from_what_the_server_kept():
    times = FillTimes().with_request(0, 100, 1).with_request(100, 300, 4)
    assert (times.seconds_until(200), times.rate, times.last_rate) == (3, 60, 50)
    assert times.with_request(50, 400, 7.5).seconds_until(400) == 8
    assert times.with_request(0, 400, 2).rate == 200


@pytest.mark.compile
def test_each_depth_is_exact_and_filled_once(bench, sent):
    (group,) = bench("--depth", "1900,100,1k", "--prompt-tokens", 60).exits(0)["groups"]
    assert [row["depth"] for row in group["rows"]] == [100] * 4 + [1000] * 4 + [1900] * 4
    assert [len(each["prompt"]) for each in sent if each["n_predict"] == 8][-8:] == [1000] * 4 + [1900] * 4
    assert sum(each["prompt_n"] for each in sent if len(each["prompt"]) > 900) < 1900 + 4 * 60
    for sample in group["samples"]:
        assert sample["prompt_tokens"] == sample["depth"]
        assert (sample["cached_tokens"] > 0) == (sample["depth"] > 100)


@pytest.mark.compile
def test_a_depth_that_does_not_fit_keeps_the_others(bench):
    answer = bench("--depth", "500,3k").exits(6)
    assert "No arm reached a depth of 3,000 tokens. A slot's context of 2,048" in answer.error
    assert {row["depth"] for row in answer["groups"][0]["rows"]} == {500}
    assert bench("--depth", "1.5k").exits(2).error_id == "token-count-invalid"


@pytest.mark.compile
def test_ngram_speculation_gets_a_server_for_each_depth(bench, monkeypatch):
    runs, perform = [], runner.perform_run
    monkeypatch.setattr(
        runner, "perform_run", lambda run, *rest: runs.append(run.depths) or perform(run, *rest)
    )
    bench("--depth", "900,1k", "--sweep", "spec-type=none,ngram-mod").exits(0)
    assert runs == [(900, 1000), (900,), (1000,)]


@pytest.mark.compile
def test_the_profile_samples_as_it_is_served(bench, sent):
    answer = bench("--env", "LLAMA_ARG_TEMPERATURE=0.7", "--", "-ub", "32").exits(0)
    (arm,) = answer["groups"][0]["arms"]
    assert (answer["settings"]["temperature"], arm["args"].count("-ub"), arm["args"][-1]) == (0.7, 1, "32")
    assert not [each for each in sent if "temperature" in each]
    sent.clear()
    bench("--env", "LLAMA_ARG_TEMPERATURE=0.7", "--temperature", 0).exits(0)
    assert {each["temperature"] for each in sent} == {0}


@pytest.mark.compile
def test_a_server_that_drafts_only_with_the_prompt_cache(bench, patches):
    patches.replace(
        "old", "server/main.c", "generate(target, draft, slot, wanted)",
        'generate(target, strstr(request, "\\"cache_prompt\\": false") ? NULL : draft, slot, wanted)',
    )  # fmt: skip
    samples = bench(profile="fixture-draft").exits(0)["groups"][0]["samples"]
    assert [(each["drafted"] > 0, each["cached_tokens"]) for each in samples] == [(True, 0)] * 4


@pytest.mark.compile
def test_targets_and_settings_that_change_together_are_ranked(bench):
    sweeps = ("--sweep", "target=dense,fixture:draft & ub=16,32", "--sweep", "ctk+ctv=f16,q8_0")
    (group,) = bench(*sweeps).exits(0)["groups"]
    assert [(arm["target"][:5], *arm["args"][-5::2]) for arm in group["arms"]] == [
        (target, micro, kv, kv)
        for target, micro in (("dense", "16"), ("draft", "32"))
        for kv in ("f16", "q8_0")
    ]
    rates = [each["rate"] for each in group["ranking"]]
    assert (len(rates), rates) == (4, sorted(rates, reverse=True))
    assert "ub has 2, c has 1" in bench("--sweep", "ub=1,2 & c=3").exits(2).error


@pytest.mark.compile
def test_an_interrupted_benchmark_repeats_no_finished_run(bench, monkeypatch):
    runs, perform = [], runner.perform_run

    def interrupted(run, *rest):
        runs.append((run.round, run.arm.name))
        if len(runs) == 3:
            raise RuntimeError("the power fails")
        return perform(run, *rest)

    monkeypatch.setattr(runner, "perform_run", interrupted)
    words = ("--rounds", 2, "--sweep", "ub=8,16")
    bench(*words).exits(1)
    resumed = bench(*words).exits(0)
    assert runs == [(1, "ub=8"), (1, "ub=16"), (2, "ub=16"), (2, "ub=16"), (2, "ub=8")]
    assert (len(resumed["groups"][0]["samples"]), "after 2 of 4 runs" in resumed.said) == (16, True)
    bench(*words).exits(0)
    assert len(runs) == 9


@pytest.mark.compile
def test_the_report_and_the_history(cli, recipe, patches, mini):
    name = patches.after_each_row("rare", 'if (getenv("never")) {\nabort();\n}')
    words = ("--profile", "fixture", "--depth", "900,1500", "--save", "b.md", "--save", "b.html")
    answer = cli("bench", recipe(), *BRIEF[:-3], *words).exits(0)
    candidate, reference = answer["groups"][0]["arms"]
    assert [each["width"] for each in answer["groups"][0]["widths"]] == [1, 1, 2, 2, 4, 4, 8, 8]
    for page in map(Path.read_text, (Path("b.md"), Path("b.html"))):
        for part in (
            mini.first,
            name,
            candidate["target"],
            "Speed by depth",
            "Speed by batch width",
            "1,500",
        ):
            assert part in page
    assert "\n!abort();" in Path("b.md").read_text()
    assert 'class="missed"' in Path("b.html").read_text()
    assert "depth in tokens" in Path("b.html").read_text()
    kept = benchmark_store.find_last_benchmark(key=reference["key"])
    assert (
        kept
        == benchmark_store.find_last_benchmark(fingerprint=candidate["fingerprint"])
        == benchmark_store.list_benchmarks()[0]
    )
    speeds = benchmark_store.list_fresh_speeds(kept.report, key=reference["key"])
    assert {(each.arm, each.depth) for each in speeds} == {("reference", 900), ("reference", 1500)}
    assert benchmark_store.find_last_benchmark(key="another") is None


def test_a_released_result_is_still_read():
    report = benchmark_store.read_report(CHECKOUT / "tests/interface/released/51f2d25/bench.json")
    assert {each.depth for each in benchmark_store.list_fresh_speeds(report)} == {
        report.groups[0].rows[0].prompt_tokens.median
    }
    for name in ("b.md", "b.html", "b.csv"):
        report_files.save_report(report, Path(name))
        assert "candidate" in Path(name).read_text()


@pytest.mark.compile
def test_fresh_only_skips_the_repeat_and_a_passing_run_is_short(bench, sent):
    answer = bench("--fresh-only", quiet=True).exits(0)
    assert [sample["state"] for sample in answer["groups"][0]["samples"]] == ["fresh"] * 2
    assert len(sent) == 3  # with the warm-up
    assert answer.said.splitlines()[-1] == answer["summary"]
    assert "first token" not in answer.said
    detailed = bench("--fresh-only", "--verbose").exits(0)
    assert ("first token" in detailed.said, detailed.said.splitlines()[-1]) == (True, detailed["summary"])


@pytest.mark.compile
def test_any_profile_can_be_the_baseline(bench):
    (group,) = bench("--against-profile", "fixture-draft", "--fresh-only").exits(0)["groups"]
    assert [(arm["name"], bool(arm["draft"])) for arm in group["arms"]] == [
        ("candidate", False),
        ("profile fixture-draft", True),
    ]
    assert bench("--against-profile", "absent").exits(2).error_id == "profile-not-found"
    assert bench("--against", "untuned").exits(2).error_id == "bench-needs-tuned-profile"


@pytest.mark.compile
def test_a_build_is_measured_beside_the_present_server(cli, recipe, patches):
    def build_server(path):
        return Path(cli("build", path).exits(0)["builds"][0]["bin_dir"], "llama-server")

    def measure(path, present_binary):
        request = VerifyRequest.for_project(BuildOptions(str(path)).to_project(), 60, ["fixture"])
        return measure_before_and_after(request, present_binary)

    plain = recipe("plain", bench={"tokens": 4})
    present_binary = build_server(plain)
    assert measure(plain, None).why_no_before == "It is the same build."
    patches.insert("fails", "server/main.c", "/* before loading */", "return 1;")
    broken_binary = build_server(recipe("broken"))

    result = measure(plain, present_binary)
    assert result.depth == int(0.9 * (2048 - 4))
    assert min(result.before.decode, result.before.prefill, result.after.decode, result.after.prefill) > 0
    assert (result.decode.rounds, result.prefill.rounds, result.vram_mib) == (3, 3, None)

    lone = measure(plain, broken_binary)
    assert (lone.before, lone.decode, "did not load" in lone.why_no_before) == (None, None, True)
    with pytest.raises(SmokeError, match="The build could not be measured"):
        measure(recipe("broken"), present_binary)
