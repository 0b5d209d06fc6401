import shlex
import subprocess
from pathlib import Path

import pytest

from buildtool.adopt.launch_files import LaunchFile, LaunchFiles
from buildtool.adopt.shell_interpreter import ScriptRoute, ScriptStart, list_commands
from buildtool.recipe import loading
from buildtool.recipe.serverflags import ServerFlags

pytestmark = pytest.mark.usefixtures("no_gpu")


@pytest.fixture
def adopt(cli, monkeypatch):
    monkeypatch.setattr("buildtool.models.hub.list_files", lambda repo: None)

    def run(text, encoding="utf-8"):
        Path("given").write_text(text, encoding)
        answer = cli("init", "project", "--from", "given").exits(0)
        return loading.load_recipe(answer["recipe"]).recipe, "\n".join(answer["not_carried"])

    return run


@pytest.mark.compile
@pytest.mark.parametrize(
    "script",
    [
        """A='x  y'; B="$A z"; show $A "$B" '$A' a"b c"d \\$A "\\$A \\d" "" pre${A}post""",
        'A=(one "two three" # remark\n four)\nA+=(five)\nshow "${A[@]}" ${A[@]} "$@"',
        "N=${UNSET:-4}; E=; N+=2; show -c $N $E \"${E:-a b}\" \\\n  `# remark` \\\n -ot 'a|b=(C);' # end",
        "cat >/dev/null <<'END'\nit's show time\nEND\nexport X=1 Y; true && show a#b $X 2>&1",
        'A=1; f() { local A=2; shift; B="$A $1"; }; f x y; (A=3); E=; show $A "$B" "$E" ${A:+-c $A} ${E:+no}',
        'for n in 1 2; do A+=($n); done; set -- "${A[@]}" 3; go() { show "$@"; return; show no; }; go "$@"',
        """N=$(echo "a (b" | sed 's/\\(x\\)/)/'); M=$((($(echo 1) + 1) / 2)); show "c \\`d\\`" == e""",
        'cd /usr; D=$(cd "$(dirname bin/x)" >/dev/null && pwd); show "$D" $(basename "$D") $PWD $\'a\\tb\' "5$\'"',
        'K=4; F=/m/a.b.gguf; show $((K*1024)) "$(( ($K + 3) / 2 ))" $((1<<K)) ${F##*/} ${F%.*} ${F%%.*} ${F#/x}',
        ': ${A:=1}; E=(); F=("a b"); (( 1 < 2 )); '
        'show $A ${E[@]+"${E[@]}"} ${F[@]+"${F[@]}"} ${X:-${Y:-${Z:-z}}} a\\\nb',
    ],
)
def test_words_are_those_that_bash_makes(script):
    shown = subprocess.run(
        ["bash", "-c", f"show() {{ printf '%s\\0' \"$@\"; }}\n{script}"], capture_output=True
    )
    commands = list_commands(
        LaunchFile("script", script), ScriptStart(Path.cwd(), {}, "bash"), ScriptRoute(), LaunchFiles([])
    )
    (command,) = (command for command in commands if command.words[0] == "show")
    assert list(command.words[1:]) == shown.stdout.decode().split("\0")[:-1]


@pytest.mark.compile
@pytest.mark.parametrize("name", ["qwen-3090", "ornith-3090", "ornith-4090", "bonsai-5080"])
def test_a_deployment_pasted_as_a_script(cli, adopt, mini, name):
    profile = next(iter(loading.load_recipe(name).recipe.profiles.values()))
    flags = [shlex.join([each.name, *each.values]) for each in profile.flags.settings]
    lines = [
        "#!/bin/bash",
        f"git clone -b main {mini.path}",
        'MODELS="${MODELS:-$HOME/my models}"  # mine',
        f'FIRST="{flags[0]}"',
        'exec ./build/bin/llama-server -m "$MODELS/t.gguf" \\',
        "  # -c 1 \\",
        '  -md "${MODELS}/d.gguf" $FIRST \\  # the draft',
        *(f"  {flag} \\" for flag in flags[1:]),
        '  "$@" > log 2>&1',
    ]
    # Like the miniature project, the user's binary has no chat page.
    Path("build/bin").mkdir(parents=True)
    Path("build/bin/llama-server").write_bytes(b"\x7fELF")
    recipe, left = adopt("\r\n".join(lines), "utf-8-sig")
    found = recipe.profiles["default"]
    assert (found.args, left) == (profile.args, "")
    assert recipe.models[found.draft].path == Path.home() / "my models/d.gguf"
    cli("plan", "project").exits(0)


def test_a_build_and_a_launch(adopt, tmp_path):
    Path("fix.patch").touch()
    recipe, left = adopt("""
        git clone --depth 1 https://example.org/fork/llama.cpp && cd llama.cpp
        git fetch origin pull/27342/head:dflash; git checkout dflash; git -C "$@"
        patch -p1 < ../fix.patch; git apply lost.diff
        cmake -B build -DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES="86;89" -D LLAMA_CURL=OFF \\
          -DCMAKE_BUILD_TYPE=Release -DCMAKE_CUDA_COMPILER=/opt/nvcc -DGGML_CUDA_GRAPHS=OFF
        cmake --build build -j$(nproc) --target llama-server
        touch ran; pkill llama-server
        export GGML_X=1 EDITOR=vi
        CUDA_VISIBLE_DEVICES=1 build/bin/llama-server -m m.gguf -t $(touch ran) --api-key hunter22 \\
          --chat-template-file chat.jinja --alias 'no: #x' --jinja
    """)
    assert (recipe.source.repo, recipe.source.pr) == ("https://example.org/fork/llama.cpp", 27342)
    assert recipe.patches[0] == tmp_path / "fix.patch"
    build, profile = recipe.build, recipe.profiles["default"]
    assert (build.arch, build.cmake, build.cuda_graphs) == (("86+89",), {"LLAMA_CURL": "OFF"}, False)
    assert recipe.models[profile.target].path == tmp_path / "llama.cpp/m.gguf"
    template = str(tmp_path / "llama.cpp/chat.jinja")
    assert profile.args == ("--chat-template-file", template, "--alias", "no: #x", "--jinja")
    assert profile.env.keys() == {"GGML_X", "CUDA_VISIBLE_DEVICES", "LLAMA_API_KEY"}
    for word in ("lost.diff", "CMAKE_CUDA_COMPILER", "touch", "pkill", "EDITOR", "-t,", "--api-key"):
        assert word in left
    assert "hunter22" not in left + Path("project/recipe.yaml").read_text()
    assert not list(tmp_path.rglob("ran"))


def test_restoring_files_moves_no_pin(adopt):
    recipe, left = adopt("git checkout b9222; git reset --hard HEAD; git checkout .; git checkout -- src")
    assert (recipe.source.tag, recipe.source.branch, "git reset" in left) == ("b9222", None, True)


def test_a_llama_swap_file(adopt):
    recipe, left = adopt("""
macros:
  server: /opt/llama-server --port ${PORT}
  common: ${server} -fa on
models:
  "qwen:27b":
    cmd: |
      ${common}
      # a remark
      -m /m/a.gguf
      --alias ${MODEL_ID}
    env: ["CUDA_VISIBLE_DEVICES=0,1"]
    ttl: 60
  small: {cmd: "${common} -hf a/b:Q4_0 -md /m/a.gguf"}
  other: {cmd: "vllm serve x"}
""")
    first = recipe.profiles["qwen-27b"]
    assert first.flags == ServerFlags.parse(
        ["-fa", "on", "--alias", "qwen:27b"], {"CUDA_VISIBLE_DEVICES": "0,1"}
    )
    assert recipe.profiles["small"].draft == first.target
    assert all(word in left for word in ("ttl", "the model other", "-hf a/b:Q4_0"))


@pytest.mark.parametrize("end", ["", "/files#diff-1", ".patch"])
def test_a_pull_request(cli, end):
    answer = cli("init", "--from", f"https://github.com/a/llama.cpp/pull/12{end}").exits(0)
    source = loading.load_recipe(answer["recipe"]).recipe.source
    assert (source.repo, source.pr, source.commit) == ("https://github.com/a/llama.cpp", 12, None)


def test_a_command_line_and_mistakes(cli):
    Path("large").write_text("#" * 2**21)
    Path("empty").write_text("echo llama-server -m a")
    Path("unclosed").write_text("llama-server -m a.gguf \\\n --alias 'a --api-key hunter2")
    Path("brackets").write_text("\nllama-server -m a.gguf -ot .ffn_(up|down)=CPU -c 9")
    for given, error_id, words in (
        ("none", "adopt-input-not-found", "none"),
        ("large", "adopt-input-too-large", "1 MiB"),
        ("empty", "nothing-to-adopt", "empty"),
        ("unclosed", "script-syntax-error", "line 2"),
        ("brackets", "script-syntax-error", "line 2"),
        (".", "not-a-git-checkout", "Name the files"),
    ):
        refusal = cli("init", "--from", given).exits(2)
        assert refusal.error_id == error_id
        assert words in refusal.error
    assert not Path("recipe.yaml").exists()
    answer = cli("init", "--from", "llama-server -m ${DIR}/a.gguf -c 9").exits(0)
    assert "${DIR}" in answer["not_carried"][0]
