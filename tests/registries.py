"""A real container registry on loopback, base images made of this machine's files, and running an image."""

import base64
import http.client
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from support import free_port, program, run, service, write_recipe

USER, PASSWORD, REFRESH_TOKEN = "me", "hunter2:ü", "refresh-hunter2"
_ROOTLESS = ["--rootless"] if os.geteuid() else []


@dataclass(frozen=True)
class Registry:
    host: str
    storage: Path

    def blob(self, digest):
        """The file in which the registry keeps a blob."""
        sha256 = digest.removeprefix("sha256:")
        return self.storage / "docker/registry/v2/blobs/sha256" / sha256[:2] / sha256 / "data"


@contextmanager
def registry(folder, *, tls=None, **config):
    port = free_port()
    listener = {"addr": f"127.0.0.1:{port}", **({"tls": tls} if tls else {})}
    storage = {"filesystem": {"rootdirectory": folder / "storage"}}
    path = write_recipe(folder / "registry.yaml", version=0.1, storage=storage, http=listener, **config)
    with service([program("docker-registry"), "serve", path], port):
        yield Registry(listener["addr"], folder / "storage")


@dataclass
class Fault:
    """What a proxy does to the requests whose "METHOD PATH" matches. With no status, it drops the connection."""

    pattern: str
    status: int | None
    code: str = "UNKNOWN"
    retry_after: int | None = None
    # Whether the registry gets the request all the same.
    arrives: bool = False
    # The number of matching requests that pass first.
    after: int = 0
    # How long the fault lasts by `time.monotonic`. With 0, it strikes one request.
    seconds: float = 0
    began: float | None = None

    def strikes(self, line):
        if not re.search(self.pattern, line):
            return False
        self.after -= 1
        if self.after == -1:
            self.began = time.monotonic()
            return True
        return self.began is not None and time.monotonic() < self.began + self.seconds


@contextmanager
def proxy_before(registry):
    """A proxy that lists its `requests`, injects its `faults`, and calls `before` with each request's line."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Proxy) as server:
        server.host, server.behind = f"127.0.0.1:{server.server_port}", registry.host
        server.requests, server.faults, server.before = [], [], lambda line: None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Proxy(BaseHTTPRequestHandler):
    def respond(self):
        line = f"{self.command} {self.path}"
        self.server.requests.append(line)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.before(line)
        fault = next((fault for fault in self.server.faults if fault.strikes(line)), None)
        if fault is None or fault.arrives:
            # The Host header stays, so the registry's own URLs lead back to the proxy.
            with closing(http.client.HTTPConnection(self.server.behind)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                answer = connection.getresponse()
                status, headers, content = answer.status, answer.getheaders(), answer.read()
        if fault:
            status, content = fault.status, json.dumps({"errors": [{"code": fault.code}]}).encode()
            headers = [("Retry-After", fault.retry_after)] if fault.retry_after else []
        if status is None:
            return
        self.send_response_only(status)
        for name, value in headers:
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = respond


def skopeo(verb, *words):
    plain = (
        ["--src-tls-verify=false", "--dest-tls-verify=false"] if verb == "copy" else ["--tls-verify=false"]
    )
    return run(program("skopeo"), "--insecure-policy", verb, *plain, *words)


def by_digest(image):
    """skopeo takes a tag or a digest, and not both."""
    return "docker://" + re.sub(r":[\w.-]+@", "@", image)


def inspect(image, *options):
    return json.loads(skopeo("inspect", *options, by_digest(image)))


class Base:
    """An image that holds sh, bash and grep with their libraries, and /lib as a link into /usr, as Debian has it."""

    def __init__(self, folder):
        self.image, root = f"{folder}/layout:base", folder / "root"
        for name in ("bin", "lib", "lib64"):
            (root / "usr" / name).mkdir(parents=True)
            (root / name).symlink_to(f"usr/{name}")
        for path in ("/bin/sh", "/bin/bash", "/bin/grep"):
            for each in (path, *re.findall(r"/\S+", run("ldd", path))):
                _copy(each, root)
        self.libc = next(root.glob("usr/lib/**/libc.so.6")).relative_to(root)
        for name in ("libm.so.6", "libdl.so.2", "librt.so.1", "libpthread.so.0"):
            _copy(f"/{self.libc.with_name(name)}", root)
        run(program("umoci"), "init", "--layout", folder / "layout")
        run("umoci", "new", "--image", self.image)
        self.insert(root, "/")

    def insert(self, *words):
        """Add a layer."""
        run("umoci", "insert", *_ROOTLESS, "--image", self.image, *words)
        return self

    def push(self, name, *options):
        """Returns the name with its digest."""
        skopeo("copy", *options, f"oci:{self.image}", f"docker://{name}")
        return f"{name}@{inspect(name)['Digest']}"


def _copy(path, root):
    copy = root / path.lstrip("/")
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(path, copy)


class Container:
    """An image as skopeo pulls it and umoci unpacks it."""

    def __init__(self, image, folder):
        folder.mkdir()
        skopeo("copy", by_digest(image), f"oci:{folder}/layout:it")
        run(program("umoci"), "unpack", *_ROOTLESS, "--image", f"{folder}/layout:it", folder / "bundle")
        self.root = folder / "bundle/rootfs"
        self.process = json.loads((folder / "bundle/config.json").read_text())["process"]
        self.config = inspect(image, "--config", "--raw")["config"]

    def command(self, *words, models=None, entrypoint=None, **env):
        """The command that runs it as `docker run -v MODELS:/models:ro -e ... IMAGE WORDS` would.

        It has none of the host's other files or variables.
        """
        env = dict(each.split("=", 1) for each in self.process["env"]) | env
        variables = [word for each in env.items() for word in ("--setenv", *each)]
        user = ["--uid", self.process["user"]["uid"], "--gid", self.process["user"]["gid"]]
        mounts = ["--bind", self.root, "/", "--proc", "/proc", "--dev", "/dev"]
        mounts += ["--ro-bind", models, "/models"] if models else ["--dir", "/models"]
        apart = [
            "--unshare-all",
            "--share-net",
            "--die-with-parent",
            "--clearenv",
            "--chdir",
            self.process["cwd"],
        ]
        start = [program("bwrap"), *apart, *user, *variables, *mounts, "--remount-ro", "/"]
        arguments = [*(entrypoint or self.config["Entrypoint"]), *(words or self.config["Cmd"])]
        return [str(word) for word in (*start, *arguments)]

    def serve(self, body, *, models=None, host="127.0.0.1"):
        """Start it with no flag, in a network of its own. Give the answer to a completion at port 8080.

        The image's health check must fail before the start, and the request is sent as soon as it passes.
        """
        kind, check_program, *check_words = self.config["Healthcheck"]["Test"]
        assert kind == "CMD"
        commands = [self.command(models=models), self.command(*check_words, entrypoint=[check_program])]
        network = [program("bwrap"), "--unshare-net", "--die-with-parent", "--dev-bind", "/", "/"]
        return json.loads(run(*network, sys.executable, "-c", _SERVE, json.dumps([*commands, host, body])))


_SERVE = """
import http.client, json, subprocess, sys, time
start, check, host, body = json.loads(sys.argv[1])
assert subprocess.call(check) == 1
with subprocess.Popen(start, stdout=sys.stderr) as server:
    try:
        deadline = time.monotonic() + 60
        while subprocess.call(check):
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(0.02)
        connection = http.client.HTTPConnection(host, 8080)
        connection.request("POST", "/completion", json.dumps(body))
        print(connection.getresponse().read().decode())
    finally:
        server.kill()
"""


def certificate(folder):
    made = {"key": folder / "key.pem", "certificate": folder / "certificate.pem"}
    subject = ("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1")
    files = ("-keyout", made["key"], "-out", made["certificate"])
    run(program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files)
    return made


@contextmanager
def with_tokens(folder):
    """A registry that takes signed tokens, as the public ones do. Anybody may pull, and USER may push."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Tokens) as server:
        server.signer = certificate(Path(tempfile.mkdtemp(dir=folder)))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        names = {"service": "registry", "issuer": "test", "rootcertbundle": server.signer["certificate"]}
        realm = f"http://127.0.0.1:{server.server_port}/token"
        try:
            with registry(folder, auth={"token": {"realm": realm, **names}}) as started:
                yield started
        finally:
            server.shutdown()


def basic(password=PASSWORD):
    return base64.b64encode(f"{USER}:{password}".encode()).decode()


class _Tokens(BaseHTTPRequestHandler):
    def do_GET(self):
        given = self.headers.get("Authorization")
        if given not in (None, f"Basic {basic()}"):
            return self.send_error(401)
        return self._grant("token", parse_qs(urlsplit(self.path).query), may_push=bool(given))

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        if (form["grant_type"], form["refresh_token"]) != (["refresh_token"], [REFRESH_TOKEN]):
            return self.send_error(401)
        return self._grant("access_token", form, may_push=True)

    def _grant(self, key, asked, may_push):
        scopes = [scope.split(":") for scope in " ".join(asked["scope"]).split()]
        access = [
            {"type": kind, "name": name, "actions": actions.split(",") if may_push else ["pull"]}
            for kind, name, actions in scopes
        ]
        claims = {"iss": "test", "aud": asked["service"][0], "exp": int(time.time()) + 600, "access": access}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({key: _signed(claims, self.server.signer)}).encode())

    def log_message(self, *args):
        pass


def _signed(claims, signer):
    """A JSON Web Token."""

    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    chain = ["".join(signer["certificate"].read_text().splitlines()[1:-1])]
    body = b".".join(encoded(json.dumps(each).encode()) for each in ({"alg": "RS256", "x5c": chain}, claims))
    signature = subprocess.check_output(["openssl", "dgst", "-sha256", "-sign", signer["key"]], input=body)
    return (body + b"." + encoded(signature)).decode()
