import csv
from pathlib import Path

import pytest

from buildtool.bench import sweep_parsing
from buildtool.errors import UsageError

LOAD = (
    "--target",
    "fixture:dense",
    "--rounds",
    1,
    "--tokens",
    2,
    "--raw",
    "--no-verify",
    "--against",
    "none",
)


@pytest.fixture
def bench(cli, recipe):
    return lambda *words: cli("bench", recipe(), *LOAD, *words)


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ("ub=1, 2,1", ["1", "2"]),
        ("ts=1,1|3,1", ["1,1", "3,1"]),
        ("ot=ffn_(up|down)=CPU,attn_q=CPU", ["ffn_(up|down)=CPU", "attn_q=CPU"]),
        (r"ot=blk\.\d{1,2}\.[a|b]=CPU,q=CPU|k\(=CPU", [r"blk\.\d{1,2}\.[a|b]=CPU,q=CPU", r"k\(=CPU"]),
        ('ot="up|down=CPU,q=CPU"', ["up|down=CPU,q=CPU"]),
        ('chat-template-kwargs={"a":1,"b":"}"},{}', ['{"a":1,"b":"}"}', "{}"]),
    ],
)
def test_a_sweep_is_split_only_between_values(given, values):
    assert list(sweep_parsing.parse_axis(given)[0].values) == values


@pytest.mark.compile
def test_a_doubtful_split_is_named(bench):
    with pytest.raises(UsageError, match="split into 2 values, and 'up' is not"):
        sweep_parsing.parse_axis("ot=up|down=CPU")
    assert "split at its commas into 2" in bench("--sweep", "ot=a=CPU,b=CPU").said


@pytest.mark.compile
def test_a_swept_variable_displaces_its_flag(bench):
    Path("=1+1").write_text("a prompt")
    words = ("--sweep", "LLAMA_ARG_UBATCH=16,32", "--variant", "LLAMA_ARG_CTX_SIZE=99", "--prompt", "=1+1")
    (group,) = bench(*words, "--save", "b.csv", "--", "-ub", "128", "-c", "9").exits(0)["groups"]
    assert [(arm["args"], arm["env"]["LLAMA_ARG_UBATCH"]) for arm in group["arms"]] == [
        *((["-c", "9"], "16"), ([], "16")),
        *((["-c", "9"], "32"), ([], "32")),
    ]
    assert {row["prompt"] for row in csv.DictReader(Path("b.csv").read_text().splitlines())} == {"'=1+1"}


@pytest.mark.compile
@pytest.mark.parametrize(
    "words",
    [
        ("--sweep", "LLAMA_ARG_UBATCH=1,2", "--sweep", "ub=3,4"),
        ("--sweep", "ub=3,4", "--variant", "LLAMA_ARG_UBATCH=1"),
        ("--sweep", "port=1,2"),
    ],
)
def test_a_sweep_that_could_not_hold_is_refused(bench, words):
    assert bench(*words).exits(2).error_id == "setting-overruled"


@pytest.mark.compile
@pytest.mark.parametrize("name", ["missing", ".", "demo.yaml", "missing.tar.gz"])
def test_a_reference_that_is_no_program(cli, recipe, fresh_home, name):
    cli("bench", recipe(), "--reference", name).exits(2)
    assert not list(fresh_home.glob("builds/*"))
