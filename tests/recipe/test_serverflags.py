from pathlib import Path

import pytest

from buildtool.errors import UsageError
from buildtool.privacy import vault
from buildtool.recipe import loading
from buildtool.recipe.serverflags import ServerFlags

HEAD = "source: {branch: main}\nmodels: {m: {fixture: dense}}\nprofiles:\n  p:\n    target: m\n"


def loaded(lines, name="r.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(HEAD + lines)
    return loading.load_recipe(name).recipe


def read(words="", **env):
    return ServerFlags.parse(words.split(), env)


@pytest.mark.parametrize(
    "args",
    [
        "--ctx-size=9 --jinja --temp=0.5",
        "|\n      --ctx-size 9 \\\n      --jinja \\  \n      --temp 0.5 \\",
        ">-\n      --ctx-size 9 \\\n      --jinja\\\n      --temp 0.5 # it's mild",
        "--ctx-size 9 \\\n      --jinja \\\n      --temp 0.5",
        "|\n      # it's\n      --ctx-size 9 # -c 8 \\\n      #--mlock\n      --jinja \\ # on\n      --temp 0.5",
        "|\n      --ctx-size 9 `# small` \\\n      --jinja --temp 0.5",
        "\n      - --ctx-size=9 \\\n      - --jinja \\\n      - --temp 0.5",
    ],
)
def test_args_as_they_are_pasted_from_a_shell(args):
    assert loaded(f"    args: {args}\n").profiles["p"].args == ("--ctx-size", "9", "--jinja", "--temp", "0.5")


def test_what_only_looks_like_a_comment_or_a_continuation():
    line = r"""-r ### --alias a\ b --tags 'c #d \ e' -ot a#b=CPU --grammar --x=y --override-kv=k=str:v"""
    assert loaded(f"    args: |\n      {line}\n").profiles["p"].args == (
        *("-r", "###", "--alias", "a b", "--tags", r"c #d \ e", "-ot", "a#b=CPU"),
        *("--grammar", "--x=y", "--override-kv", "k=str:v"),
    )


def test_a_comment_among_lines_that_yaml_joins_is_refused():
    with pytest.raises(UsageError, match=r"r\.yaml:6: ") as refusal:
        loaded("    args: >-\n      -c 9 # small\n      -fa on\n")
    assert refusal.value.id == "comment-in-folded-args"
    assert "args: |" in refusal.value.hint


@pytest.mark.parametrize(
    ("flags", "error_id", "words"),
    [
        (read("--jinja=true"), "switch-with-value", "Write --jinja alone."),
        (read("--warmup=0"), "switch-with-value", "--no-warmup"),
        (read("-c 9 --api-key"), "flag-without-value", "--api-key"),
        (read("--api-key one two"), "secret-flag-with-several-values", "--api-key"),
        (read(LLAMA_ARG_SPEC_DRAFT_MODEL="d.gguf"), "model-in-server-flags", "LLAMA_ARG_SPEC_DRAFT_MODEL"),
        (read("--model=m.gguf"), "model-in-server-flags", "--model"),
    ],
)
def test_what_no_server_reads_as_meant(flags, error_id, words):
    with pytest.raises(UsageError) as refusal:
        flags.validate()
    assert refusal.value.id == error_id
    assert words in f"{refusal.value.message} {refusal.value.hint}"


@pytest.mark.parametrize(
    ("flags", "kinds"),
    [
        (read("--spec-type draft-mtp --spec_type ngram-mod,draft-mtp"), "draft-mtp ngram-mod"),
        (read("--spec-type draft-mtp --spec-type none"), "draft-mtp"),
        (read("--spec-type draft-mtp,none"), ""),
        (read("--spec-default"), "ngram-mod"),
        (read("--spec-default", LLAMA_ARG_SPEC_TYPE="draft-mtp"), "draft-mtp ngram-mod"),
        (read("--alias --spec-default"), ""),
    ],
)
def test_kinds_of_speculation_add_up(flags, kinds):
    assert " ".join(flags.speculation_types) == kinds


def test_a_variable_counts_as_its_flag_and_the_last_flag_wins():
    assert read(LLAMA_ARG_UBATCH="8").value("-ub") == "8"
    both = read("-ub 1 -c 9 --ubatch_size 2", LLAMA_ARG_UBATCH="8", OTHER="1")
    assert both.value("--ubatch-size") == "2"
    assert (both.without("-ub").args, both.without("-ub").env) == (("-c", "9"), {"OTHER": "1"})
    assert both.with_variant({"LLAMA_ARG_UBATCH": "4"}).value("-ub") == "4"


def test_where_a_server_listens():
    tls = read("--ssl-key-file k --port=9", LLAMA_ARG_SSL_CERT_FILE="c", LLAMA_ARG_API_PREFIX="/llm")
    assert tls.listen_address().url == "https://127.0.0.1:9/llm"
    assert read("--host ::1 --ssl-key-file k").listen_address().url == "http://[::1]:8080"
    assert read("--host localhost,/run/a.sock").listen_address().is_local
    assert not read(LLAMA_ARG_HOST="127.0.0.1, 0.0.0.0").listen_address().is_local


def test_a_path_is_known_by_its_setting(tmp_path):
    base = tmp_path / "a, b"
    base.mkdir()
    for name in ("m.gguf", "fork.bin"):
        (base / name).touch()
    recipe = loaded(
        "    args: --slot-save-path ./kv/ --chat-template-file chatml --alias m.gguf --lora=~/l,m.gguf\n"
        "      --lora-scaled s:0.5 --api-prefix /v --host s.sock --of-a-fork fork.bin\n"
        "    env: {LLAMA_ARG_MMPROJ: eyes, LLAMA_ARG_ALIAS: m.gguf, NOTE: m.gguf}\n"
        "verify: {variants: [{LLAMA_ARG_MMPROJ: v}, {env: {LLAMA_ARG_MMPROJ: w}, log: ./m.gguf}]}",
        "a, b/r.yaml",
    )
    flags = recipe.profiles["p"].flags
    named = ("eyes", "kv", "chatml", Path.home() / "l", "m.gguf", "s", "s.sock")
    assert [each.path for each in flags.named_paths] == [base / name for name in (*named, "fork.bin")]
    assert [each.path.name for each in flags.named_paths if each.is_written] == ["kv", "s.sock"]
    assert flags.value("--lora-scaled") == f'"{base}/s:0.5"'
    assert (*flags.values("--alias"), flags.env["NOTE"]) == ("m.gguf",) * 3
    first, second = recipe.verify.variants
    assert [*first.env.values(), *second.env.values(), second.log] == [f"{base}/v", f"{base}/w", "./m.gguf"]


def test_secrets_are_sealed_and_stay_distinct():
    words = "--api-key -Xyz --hf-token=hf_1 --fork-token abc --mmproj-url http://me:pw@host/p?token=t0 -c 9"
    flags = read(words, MY_PASSWORD="pw", LLAMA_ARG_API_KEY_FILE="keys")
    assert not any(secret in repr(flags) for secret in ("Xyz", "hf_1", "abc", "pw", "t0"))
    assert vault.unmask(" ".join(flags.args)) == words.replace("token=hf", "token hf")
    assert flags.env["LLAMA_ARG_API_KEY_FILE"] == "keys"
    assert ServerFlags.parse(flags.args, flags.env) == flags
    assert read(MY_KEY="1") != read(MY_KEY="2")


@pytest.mark.parametrize(
    ("args", "env", "is_on"),
    [
        ("", {}, None),
        ("-no-kvu -kvu", {"LLAMA_ARG_NO_KV_UNIFIED": "1"}, True),
        ("-kvu -no-kvu", {}, False),
        ("", {"LLAMA_ARG_KV_UNIFIED": "on"}, True),
        ("", {"LLAMA_ARG_KV_UNIFIED": "0"}, False),
        ("", {"LLAMA_ARG_NO_KV_UNIFIED": "0", "LLAMA_ARG_KV_UNIFIED": "1"}, False),
    ],
)
def test_a_switch_is_read_as_the_server_reads_it(args, env, is_on):
    assert read(args, **env).is_switched_on("--kv-unified") is is_on
