"""A secret in each place that takes one is in no output and in no file that a command writes."""

import gzip
import json
import threading
from pathlib import Path

import pytest
from github import TOKEN, GitHub
from support import free_port, sha256, write_recipe

from buildtool.privacy import redaction

PLACES = """
    key-flag key-variable key-file key-shell key-command-line hf-flag hf-variable hf-shell connect-code mcp
    variable variable-url variable-command-line variant variant-command-line sweep fork-flag cmake
    model-login model-query source-login mirror-login archive-login archive-query patch-login
    cache-login cache-password scheduler-token destination-login install-login install-query
"""
S = {place: f"s3cr3t{number:02}x" for number, place in enumerate(PLACES.split())} | {"github-token": TOKEN}
# The server repeats what it is given, and gives other bits if it has OTHER_TOKEN.
ECHO = 'for (char **each = environ; *each; each++) fprintf(stderr, "has %s\\n", *each);'
FLIP = 'const char *other = getenv("OTHER_TOKEN");\nif (other && state % 16 == 0)\nrow[best + 1] += 0.06f;'


def leaked(data):
    return [place for place, secret in S.items() if secret.encode() in data]


@pytest.mark.compile
def test_no_secret_is_shown_or_stored(
    cli, recipe, patches, mini, configure, web, fresh_home, tmp_path, monkeypatch, request
):
    def at(login, path):
        return f"{web.url.replace('//', f'//me:{S[login]}@')}/{path}"

    def said(code, *words):
        answer = cli(*words).exits(code)
        assert not leaked(f"{answer.said}{answer.data}".encode()), words
        return answer

    hub = GitHub()
    threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
    request.addfinalizer(hub.server_close)
    request.addfinalizer(hub.shutdown)
    shell = {"LLAMA_API_KEY": S["key-shell"], "HF_TOKEN": S["hf-shell"], "GITHUB_TOKEN": TOKEN}
    local = {"GITHUB_API_URL": hub.url, "GIT_ALLOW_PROTOCOL": "file:http", "no_proxy": "127.0.0.1"}
    for name, value in (shell | local).items():
        monkeypatch.setenv(name, value)
    web.files["/m.gguf"] = Path(cli("fixture", "dense")["path"]).read_bytes()
    (tmp_path / "keys").write_text(S["key-file"])
    down = f"127.0.0.1:{free_port()}"
    config = configure(
        cache={"remote": f"redis://{S['cache-login']}@{down}", "password": S["cache-password"]},
        distributed={"scheduler": f"http://{down}", "token": S["scheduler-token"]},
    )
    patches.insert("echo", "server/main.c", "/* before loading */", ECHO)
    patches.after_each_row("flip", FLIP)
    flags = f"--api-key -{S['key-flag']} --api-key-file keys --hf-token={S['hf-flag']}"
    env = {
        "LLAMA_API_KEY": S["key-variable"],
        "HF_TOKEN": S["hf-variable"],
        "LLAMA_ARG_CONNECT_CODE": S["connect-code"],
        "LLAMA_ARG_MCP_SERVERS_JSON": json.dumps({"env": S["mcp"]}),
        "MY_PASSWORD": S["variable"],
        "MY_PROXY": at("variable-url", ""),
    }
    demo = recipe(
        source={
            "repo": at("source-login", "a.git"),
            "commit": mini.first,
            "mirrors": [at("mirror-login", "b.git"), mini.path],
        },
        models={"m": {"url": at("model-login", f"m.gguf?sig={S['model-query']}")}},
        profiles={"p": {"target": "m", "args": flags, "env": env}},
        verify={"variants": [{"env": {"A_SECRET": S["variant"]}, "log": "has A_SECRET"}], "tokens": 8},
    )
    archive = {"archive": at("archive-login", f"a.tar?token={S['archive-query']}"), "sha256": sha256(demo)}
    others = [
        write_recipe(tmp_path / "archive.yaml", source=archive),
        write_recipe(tmp_path / "patch.yaml", extends=demo, patches=[at("patch-login", "1.patch")]),
        write_recipe(tmp_path / "cmake.yaml", extends=demo, build={"cmake": {"MY_TOKEN": S["cmake"]}}),
    ]

    said(0, "lock", demo)
    said(0, "plan", demo)
    said(3, "plan", others[0])
    said(2, "plan", others[1])
    said(0, "plan", others[2])
    assert not leaked(str(cli("doctor", demo)).encode())
    said(2, "publish", demo, "--to", at("destination-login", "site"))
    (artifact,) = said(0, "publish", demo, "--to", "site")["artifacts"]
    said(0, "publish", "--from", "site", "--to", "github:o/r")
    web.files |= {f"/{path.name}": path.read_bytes() for path in Path("site").iterdir() if path.is_file()}
    said(0, "install", at("install-login", ""), "--prefix", "opt")
    said(9, "install", at("install-login", f"none.tar.gz?token={S['install-query']}"), "--prefix", "opt")
    load = (
        "--rounds",
        1,
        "--tokens",
        2,
        "--raw",
        "--prompt",
        "realistic",
        "--against",
        "none",
        "--no-verify",
    )
    saved = [word for ending in ("json", "csv", "md", "html") for word in ("--save", f"bench.{ending}")]
    said(0, "bench", demo, *load, "--sweep", f"B_TOKEN={S['sweep']}", *saved)
    more = ("--env", f"C_TOKEN={S['variable-command-line']}", "--", "--api-key", S["key-command-line"])
    more += ("--fork-token", S["fork-flag"])
    said(0, "serve", demo, "--print", *more)
    said(6, "serve", demo, *more)
    said(6, "smoke", demo, "--target", "fixture:dense", *more)
    kinds = [word for kind in ("wsl", "llama-swap", "docker", "compose") for word in ("--kind", kind)]
    (environment_file,) = said(0, "deploy", demo, "--prefix", "opt", *kinds, *more)["secret_files"]
    private = [Path(environment_file)]
    said(7, "verify", demo, "--no-blame", "--variant", f"OTHER_TOKEN={S['variant-command-line']}")

    ours = {demo, config, *others, tmp_path / "keys", *private}
    written = [path for path in tmp_path.rglob("*") if path.is_file() and path.resolve() not in ours]
    contents = {str(path): path.read_bytes() for path in written} | hub.content()
    for name, data in contents.items():
        assert not leaked(gzip.decompress(data) if name.endswith(".gz") else data), name
    # The search saw what it should have, and the server did get its secrets.
    for pattern in ("evidence/*/difference-*", "references/*"):
        assert set(fresh_home.glob(pattern)) & set(written)
    assert any(b"has MY_PASSWORD=***\n" in data for data in contents.values())
    assert artifact["verified"]
    for path in private:
        assert {"key-command-line", "mcp", "variable-url", "fork-flag"} <= set(leaked(path.read_bytes()))
        assert path.stat().st_mode & 0o077 == 0


def test_credentials_in_any_form_of_url():
    for login in ("pw", ":pw", "me:pw", "me:p@w", "me:p/w#"):
        assert redaction.redact(f"see redis://{login}@host:1/0") == "see redis://***@host:1/0"
    for plain in ("http://host:80/a@b", "http://[::1]:80/a@b", "https://host/@me?author=x"):
        assert redaction.redact(plain) == plain
