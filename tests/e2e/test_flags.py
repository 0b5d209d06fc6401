"""How the real server reads its flags and variables."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
import requests
import yaml
from support import BUILDTOOL, free_port, program, run, service

from buildtool.models import model_store
from buildtool.recipe import serveroptions
from buildtool.recipe.serverflags import ServerFlags
from buildtool.recipe.serveroptions import OptionKind
from buildtool.release.archives import release_manifests
from buildtool.release.installing.installed_service import InstalledService
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.release.services import deployment_templates, health, llama_swap, start_scripts
from buildtool.release.services.deployment_spec import Deployment, ServiceNames
from buildtool.server import launch
from buildtool.server.profile import ServerProfile
from buildtool.server.service import ServiceAddress, define_service
from buildtool.system import process

SMALL = ("-t", "1", "-c", "1024")
RELEASED = Path(__file__).parents[1] / "interface/released/51f2d25/manifest.json"


@pytest.fixture
def server(cli):
    return Path(cli("build", "upstream", "--arch", "cpu").exits(0)["builds"][0]["bin_dir"], "llama-server")


def tls():
    subject = ("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1")
    made = ("-newkey", "rsa:2048", "-nodes", "-keyout", "key", "-out", "cert")
    run(program("openssl"), "req", "-x509", *made, *subject)
    Path("keys").write_text("hunter2\n")
    return {
        "LLAMA_ARG_SSL_KEY_FILE": "key",
        "LLAMA_ARG_SSL_CERT_FILE": "cert",
        "LLAMA_ARG_API_KEY_FILE": "keys",
        "LLAMA_ARG_API_PREFIX": "/llm",
    }


def get(url, key=None, **more):
    with requests.Session() as session:
        session.trust_env = False
        retry = requests.adapters.Retry(status=60, status_forcelist=[503], backoff_factor=0.1, backoff_max=1)
        session.mount(url, requests.adapters.HTTPAdapter(max_retries=retry))
        return session.get(url, headers={"Authorization": f"Bearer {key}"} if key else {}, **more)


def test_the_table_of_options_is_the_pins(server):
    knows = launch.read_known_flags(server)
    for option in set(serveroptions.load_options().values()):
        if option.name == "--rpc":  # listed only by a build with that backend
            continue
        flag = knows[option.name]
        assert set(flag.names) == {name for name in option.names if name.startswith("-")}
        assert (flag.takes_value, flag.variable) == (option.kind != OptionKind.SWITCH, option.variable)


def test_kinds_of_speculation_add_up(server, tmp_path):
    words = [*SMALL, "-v", "--spec-type", "ngram-simple", "--spec-type", "none", "--spec-default"]
    given = ServerFlags.parse(words, {"LLAMA_ARG_SPEC_TYPE": "ngram-map-k"})
    args = ["-m", str(model_store.obtain_named_model("fixture:draft").header.path), *given.args]
    with launch.start_server(server, args, given.env, None, tmp_path / "log", 120):
        added = re.findall(r"adding speculative implementation '(\S+)'", (tmp_path / "log").read_text())
    assert set(added) == set(given.speculation_types) == {"ngram-simple", "ngram-mod", "ngram-map-k"}


def test_variables_and_paths_in_smoke_and_serve(cli, server):
    Path("kv").mkdir()
    Path("chatml").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    env = [word for name, value in tls().items() for word in ("--env", f"{name}={value}")]
    flags = (*SMALL, "--slot-save-path=./kv/", "--chat-template-file", "chatml", "--alias", "chatml")
    words = ("--binary", str(server), "--target", "fixture:draft", *env)
    cli("smoke", *words, "--timeout", 120, "--", *flags).exits(0)
    port = free_port()
    words = ("serve", *words, "--port", str(port))
    cli(*words, "--print", "--host", "0.0.0.0").exits(0)
    url = cli(*words, "--print").exits(0)["url"]
    with service([*BUILDTOOL, *words, "--", *flags], port):
        assert get(f"{url}/props", "hunter2", verify="cert").json()["model_alias"] == "chatml"
        assert get(f"{url}/health", verify="cert").status_code == 401  # only a bare /health is public


def test_the_entry_for_llama_swap_is_healthy_where_it_says(server):
    given = ServerFlags.parse(SMALL, tls()).with_absolute_paths(Path.cwd())
    profile = ServerProfile("p", model_store.obtain_named_model("fixture:draft")).with_flags(given)
    defined = define_service(server, profile, ServiceAddress(None, None, ()))
    wanted = Deployment(
        defined, release_manifests.parse_release_manifest(RELEASED.read_bytes(), "it"), [], []
    )
    installed = InstalledService(InstallPrefix(Path.cwd()), "llm")
    content = deployment_templates.render_deployment(
        installed, ServiceNames("llm", None, "x"), {"p": wanted}, ["llama-swap"], None, None
    )["llama-swap.yaml"].content
    port = free_port()
    entry = yaml.safe_load(content.replace("${PORT}", str(port)))["models"]["llm"]
    command = shlex.split(entry["cmd"])
    script = Path(command[0])
    script.parent.mkdir(parents=True)
    proxied = llama_swap.put_behind_proxy(wanted)
    script.write_text(start_scripts.render_start_script(proxied, script.parent, None, is_swap_entry=True))
    script.chmod(0o755)
    with service(command, port):
        assert get(entry["proxy"] + entry["checkEndpoint"]).status_code == 200
        assert get(f"{entry['proxy']}/props").status_code == 401


def test_an_update_finds_the_address_and_the_key_in_the_process(cli, server):
    words = [server, "-m", cli("fixture", "draft")["path"], *SMALL, "--port", free_port()]
    with process.spawn(words, output=subprocess.DEVNULL, env=tls()) as child:
        assert health.wait_until_healthy(server.parent, child.pid, 120) == health.HealthyServer(
            [child.pid], wants_gpu=True
        )


def test_a_swept_variable_reaches_the_server(cli, server, home):
    before = set(home.glob("logs/*-bench-*"))  # another test may be running servers of `verify`
    load = ("--rounds", 1, "--tokens", 2, "--prompt", "realistic", "--prompt-tokens", 64, "--raw")
    words = ("--binary", server, "--target", "fixture:draft", "--sweep", "LLAMA_ARG_UBATCH=32,64")
    cli("bench", *words, *load, "--", *SMALL, "-ub", "128", "-v").exits(0)
    said = "".join(path.read_text(errors="replace") for path in set(home.glob("logs/*-bench-*")) - before)
    assert set(re.findall(r"n_ubatch += (\d+)", said)) == {"32", "64"}
