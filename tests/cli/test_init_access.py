"""`init --from` writes no secret, and no profile that is more open than the user's server."""

import json
from pathlib import Path

import pytest

from buildtool.errors import UsageError
from buildtool.privacy import vault
from buildtool.recipe import loading

pytestmark = pytest.mark.usefixtures("no_gpu")


@pytest.fixture
def adopt(cli, monkeypatch):
    for name in ("KEY", "LLAMA_API_KEY"):
        monkeypatch.delenv(name, raising=False)

    def run(text):
        Path("given").write_text(text)
        answer = cli("init", "project", "--from", "given").exits(0)
        assert "hunter2" not in answer.said + json.dumps(answer.data) + Path(answer["recipe"]).read_text()

    return run


def profiles():
    return loading.load_recipe("project").recipe.profiles


def keys_of(profile):
    return ",".join(map(vault.unmask, profile.flags.values("--api-key")))


@pytest.mark.parametrize(
    ("script", "variable"),
    [
        ('llama-server -m a.gguf --api-key "$KEY" --host 0.0.0.0', "KEY"),
        ('llama-server -m a.gguf ${KEY:+--api-key "$KEY"} --host 0.0.0.0', "KEY"),
        ('KEY=hunter2; llama-server -m a.gguf --api-key "$KEY" --host 0.0.0.0', "LLAMA_API_KEY"),
        ('llama-server -m a.gguf --api-key="$(cat key)" --host 0.0.0.0', "LLAMA_API_KEY"),
        ('KEY=""; read -s KEY; LLAMA_API_KEY=$KEY llama-server -m a.gguf --host 0.0.0.0', "KEY"),
        ("docker run -e LLAMA_API_KEY -p 80:80 llama.cpp:server -m a.gguf --host 0.0.0.0", "LLAMA_API_KEY"),
    ],
)
def test_a_key_stays_as_a_reference(adopt, monkeypatch, script, variable):
    adopt(script)
    assert profiles()["default"].flags.value("--host") == "0.0.0.0"
    monkeypatch.setenv(variable, "exported")
    assert keys_of(profiles()["default"]) == "exported"


@pytest.mark.compile
def test_only_a_lasting_server_needs_the_variable_of_its_key(cli, recipe, monkeypatch):
    monkeypatch.delenv("KEY", raising=False)
    path = recipe(
        models={"m": {"fixture": "draft"}}, profiles={"p": {"target": "m", "args": "--api-key ${KEY}"}}
    )
    cli("smoke", path).exits(0)
    assert "Export KEY" in cli("serve", path, "--print").exits(2).error


def test_the_keys_of_llama_swap(adopt, monkeypatch):
    adopt("""
apiKeys: [hunter2, "${env.KEY}"]
models:
  a: {cmd: "llama-server -m a.gguf --port ${PORT} --host 0.0.0.0"}
  b: {cmd: "llama-server -m b.gguf --port ${PORT}"}
""")
    monkeypatch.setenv("LLAMA_API_KEY", "one")
    monkeypatch.setenv("KEY", "two")
    assert [keys_of(profile) for profile in profiles().values()] == ["one,two", "one,two"]
    assert profiles()["b"].keys_checked_by == "llama-swap"


def test_llama_swap_has_no_shell_to_cut_a_command_before_its_key(adopt):
    adopt("""
models:
  a:
    cmd: docker run -p 127.0.0.1:${PORT}:8080 llama.cpp:server -m a.gguf -ot (up|down)=CPU --api-key hunter2
""")
    profile = profiles()["a"]
    assert (profile.args, keys_of(profile)) == (
        ("-ot", "(up|down)=CPU", "--host", "127.0.0.1"),
        "${LLAMA_API_KEY}",
    )


def test_servers_with_different_keys_keep_them_apart(adopt, monkeypatch):
    adopt("llama-server -m a.gguf --api-key hunter2a &\nllama-server -m b.gguf --api-key hunter2b")
    monkeypatch.setenv("LLAMA_API_KEY", "one")
    monkeypatch.setenv("LLAMA_API_KEY_2", "two")
    assert [keys_of(profile) for profile in profiles().values()] == ["one", "two"]


@pytest.mark.parametrize(
    ("options", "address"),
    [
        ("-p 127.0.0.1:9000:8080", ("127.0.0.1", 9000)),
        ("-p 81:81 --publish=[::1]:9000:8080/tcp", ("::1", 9000)),
        ("-p $PORTS", ("127.0.0.1", 8080)),
        ("", ("127.0.0.1", 8080)),
        ("-p 9000:8080", ("0.0.0.0", 9000)),
        ("--network host", ("0.0.0.0", 8080)),
    ],
)
def test_a_container_is_as_open_as_its_published_port(adopt, options, address):
    adopt(f"docker run {options} llama.cpp:server -m a.gguf --host 0.0.0.0 --port 8080")
    listener = profiles()["default"].flags.listen_address()
    assert (listener.host, listener.port) == address


def test_a_tls_file_that_a_command_finds_is_not_dropped(adopt):
    adopt("llama-server -m a.gguf --ssl-key-file $(ls *.key) --ssl-cert-file c.pem")
    with pytest.raises(UsageError, match="LLAMA_ARG_SSL_KEY_FILE"):
        profiles()


def test_secrets_inside_other_values(cli, adopt):
    adopt("""
        cmake -B build -DGGML_MIRROR=https://me:hunter2@example.org/a
        llama-server -m a.gguf --ui-config '{"apiKey": "hunter2"}' --admin-key hunter2
    """)
    assert "hunter2" not in cli("init", "other", "--from", "./server --api-key hunter2").exits(2).error
