"""Each format's own rules for words and variables. Those of Compose were compared with `docker compose config`."""

from pathlib import Path

import pytest

from buildtool.adopt import variables
from buildtool.adopt.init_input import AdoptionRequest
from buildtool.recipe import loading
from buildtool.workflows.init import init_project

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
        (
            "-m a.gguf # it's (mine)\n-ot .ffn_(up|down)=CPU -a 'x (y) z'",
            ["-ot", ".ffn_(up|down)=CPU", "-a", "x (y) z"],
            "",
        ),
        ("```sh\n$ llama-server -m a.gguf -c 1\n```\n", ["-c", "1"], ""),
        ("N=1; ((N++)); llama-server -m a.gguf -c $N -b 2", ["-b", "2"], "-c, whose value"),
        ("N=1; printf -v N %d 2; llama-server -m a.gguf -c $N", [], "-c, whose value"),
        ("llama-server -m a.gguf -c ${1:-5}", ["-c", "5"], "launch is run with no arguments"),
        ("llama-server -m a.gguf -c ${UNSET_C:-5}", ["-c", "5"], "the defaults in launch hold for UNSET_C"),
        ("llama-server -m /none/*.gguf", [], "which file -m /none/*.gguf is"),
        ("CXXFLAGS=-O1 cmake -B b; llama-server -m a.gguf", [], "CXXFLAGS"),
        (
            "docker run -dp 127.0.0.1:81:8080 -v/w:/m llama.cpp:server -m /m/a.gguf",
            ["--port", "81", "--host", "127.0.0.1"],
            "",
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
        ("import os\nos.system('llama-server')", "adopt-format-not-supported", "Python"),
        ("[program:a]\ncommand=llama-server -m a.gguf", "adopt-format-not-supported", "supervisord"),
        ("#!/usr/bin/fish\nset A 1", "adopt-format-not-supported", "unlike bash"),
        (
            "llama-server -m a.gguf \N{EN DASH}api-key hunter2",
            "adopt-typographic-punctuation",
            "plain hyphens",
        ),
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
    assert "${MY_CONTEXT} is exported" in " ".join(answer["assumed"])


@pytest.mark.parametrize(
    ("commands", "source"),
    [
        (
            "git fetch origin pull/7/head:x; git checkout b5; git merge x",
            {"tag": "b5", "merge": ({"pr": 7},)},
        ),
        ("git pull origin pull/7/head", {"branch": "master", "merge": ({"pr": 7},)}),
        ("git fetch origin pull/7/head; git checkout -b x FETCH_HEAD", {"pr": 7}),
        ("git fetch origin pull/7/head:x; git checkout b5", {"tag": "b5"}),
        ("git fetch origin pull/7/head; git checkout abcdef12", {"pr": 7, "commit": "abcdef12"}),
        (
            "git remote add k https://k.example/f; git checkout k/x",
            {"repo": "https://k.example/f", "branch": "x"},
        ),
        ("git checkout b5; git checkout -b x; git checkout src/a.cpp", {"tag": "b5"}),
        (
            "git checkout b5; git clone https://k.example/ui; cd ui; git checkout v1; cmake -DUI=1",
            {"tag": "b5"},
        ),
    ],
)
def test_git_commands_give_the_source(init, commands, source):
    init(f"git clone https://a.example/llama.cpp; cd llama.cpp; {commands}").exits(0)
    recipe = loading.load_recipe(".").recipe
    written = recipe.source.model_dump(exclude_defaults=True)
    for merge in written.get("merge", ()):
        assert merge.pop("repo", recipe.source.repo) == recipe.source.repo
    assert (written, recipe.build.cmake) == ({"repo": "https://a.example/llama.cpp", **source}, {})


@pytest.mark.parametrize(
    "command", ["N=7 docker compose up --pull never", "docker compose --env-file mine up"]
)
def test_compose_gets_the_variables_of_its_command(init, command):
    Path("compose.yaml").write_text(SERVICE + "-c ${N:-1}")
    Path("mine").write_text("N=7")
    init(command).exits(0)
    assert loading.load_recipe(".").recipe.profiles["a"].args == ("-c", "7")


def test_a_script_is_given_with_its_arguments(cli):
    Path("start.sh").write_text("llama-server -m a.gguf -c ${1:-5}")
    assert "no arguments" not in cli("init", "--from", "./start.sh 9").exits(0).said
    assert loading.load_recipe(".").recipe.profiles["default"].args == ("-c", "9")


def test_nothing_is_assumed_of_a_server_that_is_left_out(cli):
    Path("compose.yaml").write_text(
        "services:\n  open: {image: llama.cpp:server, command: -m /a.gguf, ports: ['81:8080']}\n"
        "  closed: {image: llama.cpp:server, command: -m /b.gguf}"
    )
    assert (
        "for the profile closed, the server listens on 127" in cli("init", "1", "--from", "compose.yaml").said
    )
    said = cli("init", "2", "--from", "compose.yaml", "--profile", "open").exits(0).said
    assert "127.0.0.1" not in said and "b.gguf" not in said


def test_a_unit_with_a_user_is_the_systems():
    Path("a.service").write_text(
        "[Service]\nUser=kim\nExecStart=/x/llama-server -m /a\n[Install]\nWantedBy=default.target"
    )
    project = init_project(Path("project"), AdoptionRequest(["a.service"]))
    assert not project.present_servers["default"].unit.is_user_unit
