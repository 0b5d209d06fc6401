"""Each format's own rules for words and variables. Those of Compose were compared with `docker compose config`."""

from pathlib import Path

import pytest

from buildtool.adopt import variables
from buildtool.recipe import loading

pytestmark = pytest.mark.usefixtures("no_gpu")
SERVICE = (
    "services:\n  a:\n    image: llama.cpp:server\n    network_mode: host\n    command: |\n      -m /a.gguf "
)
IMAGE = "FROM llama.cpp:server\nCOPY a.gguf /a.gguf\n"


@pytest.fixture
def init(cli):
    def run(text):
        Path("launch").write_text(text)
        return cli("init", "--from", "launch")

    return run


@pytest.mark.parametrize(
    ("text", "args", "told"),
    [
        (
            SERVICE + r"""-ot b\.1=CPU -a x\ y --tags 'c\d' -r "x\y$$z" """,
            ["-ot", "b.1=CPU", "-a", "x y", "--tags", r"c\d", "-r", "xy$z"],
            "",
        ),
        (SERVICE + "-c 1 | tee log", ["-c", "1"], "what follows |"),
        (SERVICE + "-c ${UNSET_A-1}${UNSET_B:+2}", ["-c", "1"], ""),
        (
            "[Service]\nEnvironment=A='1 -t 2'\nExecStart=@/x/llama-server name -m /a -c $A -a x$A",
            ["-c", "1", "-t", "2", "-a", "x$A"],
            "",
        ),
        ("[Service]\nExecStart=/bin/sh -c 'exec llama-server -m /a -a \"$$0\\x41\"'", ["-a", "shA"], ""),
        (
            "[Service]\nExecStart=/x/llama-server -m /a -c 1\n  --jinja",
            ["-c", "1"],
            "--jinja (the line before",
        ),
        (IMAGE + 'ENV N=1\nCMD ["-m", "/a.gguf", "-a", "$N"]', ["-a", "$N"], ""),
        (IMAGE + 'CMD ["-c", "1"]\nENTRYPOINT ["/app/llama-server", "-m", "/a.gguf"]', ["-c", "1"], ""),
        (
            IMAGE
            + 'ARG N=1\nENV M=$N\nENV M=2 O=$M\nCMD ["-t", "9"]\nENTRYPOINT llama-server -m /a.gguf -c $M -b $O',
            ["-c", "2", "-b", "1"],
            "",
        ),
        ("tmux new -d -s llama-server 'llama-server -m a.gguf -c 1'", ["-c", "1"], ""),
        ("taskset -c 0-3 ./fast -m a.gguf -c 1", ["-c", "1"], "./fast is llama-server"),
        (
            "llama-server --version\nllama-cli -m b.gguf -c 2\nllama serve -m a.gguf -c 1",
            ["-c", "1"],
            "llama-cli",
        ),
        (
            "docker run --rm --name llama-server llama.cpp:full --server -m /a.gguf -c 1",
            ["-c", "1"],
            "where /a.gguf",
        ),
        ("LLAMA_ARG_MODEL=a.gguf\nLLAMA_ARG_CTX_SIZE=1", [], ""),
    ],
)
def test_words_are_split_by_the_rules_of_the_format(init, text, args, told):
    assert told in init(text).exits(0).said
    (profile,) = loading.load_recipe(".").recipe.profiles.values()
    assert list(profile.args) == args


@pytest.mark.parametrize(
    ("text", "error_id", "words"),
    [
        (SERVICE + "-ot .ffn_(up|down)=CPU", "invalid-compose-file", "bare ("),
        ("services:\n\ta: {environment: [KEY=hunter2]}", "invalid-compose-file", "line 2"),
        (
            '[Service]\nWorkingDirectory="/a"\nExecStart=/x/llama-server -m a',
            "invalid-systemd-unit",
            "no quotes",
        ),
        ("[Service]\nExecStart=/x/llama-server -m 'a", "invalid-systemd-unit", "quote"),
        ('[a]\nmodel = "/a.gguf"', "invalid-presets-file", "quotes"),
        ("[a]\nModel = /a.gguf", "invalid-presets-file", "lower case"),
        ("[a]\nmodel = /a.gguf\nmmap = False", "invalid-presets-file", "lower case"),
        ("apiVersion: apps/v1\nkind: Deployment", "adopt-format-not-supported", "Kubernetes"),
    ],
)
def test_what_the_format_forbids_is_refused(init, text, error_id, words):
    refusal = init(text).exits(2)
    assert refusal.error_id == error_id
    assert words in refusal.error and "hunter2" not in refusal.error


def test_each_tool_reads_a_file_of_variables_in_its_own_way():
    text = "A=1 # one\nB=\"x $A\"\n# C=3\nexport D='$A'\n"
    assert variables.parse_compose_env_file(text, {}) == {"A": "1", "B": "x 1", "D": "$A"}
    assert variables.parse_systemd_env_file(text) == {"A": "1 # one", "B": "x $A"}
    assert variables.parse_docker_env_file(text) == {"A": "1 # one", "B": '"x $A"'}


def test_a_dockerfile_is_read_once_as_the_image_of_a_run(cli):
    Path("Dockerfile").write_text('FROM debian\nENV GGML_A=1\nENTRYPOINT ["llama-server", "-c", "1"]')
    Path("run.sh").write_text(
        "docker run --gpus device=1,3 -e CUDA_VISIBLE_DEVICES=1 -v /w:/m mine -m /m/a.gguf"
    )
    cli("init", "--from", "Dockerfile", "--from", "run.sh").exits(0)
    recipe = loading.load_recipe(".").recipe
    (profile,) = recipe.profiles.values()
    assert (profile.args, recipe.models[profile.target].path) == (("-c", "1"), Path("/w/a.gguf"))
    assert (profile.env["GGML_A"], profile.env["CUDA_VISIBLE_DEVICES"]) == ("1", "3")


def test_branches_are_numbered_across_scripts(cli):
    Path("build.sh").write_text("if a; then git checkout b1; fi")
    Path("run.sh").write_text("if b; then ./inner.sh 2; else ./inner.sh 3; fi")
    Path("inner.sh").write_text("c && T=4\nllama-server -m a.gguf -c $1 -t ${T:-5}")
    words = ("init", "--from", "build.sh", "--from", "run.sh")
    branches = cli(*words).exits(2)["branches"]
    assert [branch["file"] for branch in branches] == ["build.sh", "run.sh", "run.sh", "inner.sh"]
    cli(*words, "--branches", "1,3,4").exits(0)
    recipe = loading.load_recipe(".").recipe
    assert (recipe.source.tag, recipe.profiles["default"].args) == ("b1", ("-c", "3", "-t", "4"))


def test_the_shell_overrules_a_default_of_a_script(init, monkeypatch):
    monkeypatch.setenv("MY_CONTEXT", "7")
    answer = init("llama-server -m a.gguf -c ${MY_CONTEXT:-1} -b ${MY_BATCH:-2}").exits(0)
    assert loading.load_recipe(".").recipe.profiles["default"].args == ("-c", "7", "-b", "2")
    assert "${MY_CONTEXT} is exported" in answer["assumed"][0]
