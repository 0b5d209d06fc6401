"""Busy servers, private certificate authorities and proxies, for every kind of download."""

import os
import select
import socket
import socketserver
import ssl
import subprocess
import threading
import time
from email.utils import formatdate

import pytest
import truststore
from support import BUILDTOOL, Web, free_port, program, run

from buildtool.errors import PublishError
from buildtool.net import download
from buildtool.release.destinations import github_api
from buildtool.release.destinations import web as web_place
from buildtool.release.oci.address import ImageAddress
from buildtool.release.oci.registry_session import RegistrySession


@pytest.fixture(autouse=True)
def plain_machine(fresh_home, monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_CA_BUNDLE")) or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)


@pytest.fixture
def private(tmp_path):
    """An HTTPS server whose certificate is in ca.pem."""
    names = ("-subj", "/CN=private", "-addext", "subjectAltName=IP:127.0.0.1")
    key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "key.pem")
    run(program("openssl"), "req", "-x509", *key, *names, "-out", "ca.pem", cwd=tmp_path)
    truststore.extract_from_ssl()  # its contexts are for clients
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    with Web() as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.url, server.files = server.url.replace("http", "https"), {"/f": b"content"}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def socks(web, monkeypatch):
    """A SOCKS5 proxy that leads to `web` alone. It lists the names that it was asked for."""
    asked = []

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            client = self.request
            client.recv(257)
            client.sendall(b"\5\0")
            asked.append(client.recv(262)[5:-2].decode())
            client.sendall(b"\5\0\0\1" + bytes(6))
            with socket.create_connection(web.server_address) as server:
                while data := (ready := select.select([client, server], [], [])[0][0]).recv(2**16):
                    (server if ready is client else client).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        monkeypatch.setenv("all_proxy", f"socks5h://127.0.0.1:{proxy.server_address[1]}")
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        yield asked
        proxy.shutdown()


def from_the_hub(recipe, tmp_path, endpoint):
    path = recipe(models={"m": {"hf": "me/model/m.gguf"}}, profiles={"p": {"target": "m"}})
    env = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    return subprocess.run([*BUILDTOOL, "smoke", path], env=os.environ | env, capture_output=True, text=True)


def test_a_busy_server_is_asked_again_when_it_says(web, retry_pauses):
    web.files, web.busy = {"/f": b"content"}, [(503, None), (502, "soon"), (429, "30"), (524, None)]
    assert download.fetch_file(f"{web.url}/f", None).read_bytes() == b"content"
    assert retry_pauses == [0.5, 1, 30, 60]


def test_a_pause_may_be_asked_for_by_a_date(web, retry_pauses):
    web.files, web.busy = {"/f": b"content"}, [(503, formatdate(time.time() + 500, usegmt=True))]
    assert web_place.WebSource(web.url).read("f") == b"content"
    assert 400 < retry_pauses[0] <= 500


def test_a_pause_of_hours_is_not_waited_for(web, retry_pauses):
    web.busy = [(429, "7200")]
    with pytest.raises(download.DownloadError, match="asks for a pause of 7,200 s"):
        download.fetch_file(f"{web.url}/f", None)
    assert retry_pauses == []


READERS = {
    "download": lambda url: web_place.download_file(f"{url}/f", None).read_bytes(),
    "web": lambda url: web_place.WebSource(url).read("f"),
    "github": lambda url: github_api.GitHubApi().request("GET", f"{url}/f").content,
    "registry": lambda url: RegistrySession(ImageAddress(url[7:], "a")).request("GET", f"{url}/f").content,
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_every_client_follows_the_same_policy(web, retry_pauses, read):
    web.files, web.cuts = {"/f": b"content"}, [3]
    assert (read(web.url), retry_pauses) == (b"content", [0.5])

    retry_pauses.clear()
    with pytest.raises(PublishError):
        read(f"http://127.0.0.1:{free_port()}")
    assert retry_pauses == [0.5, 1, 2]

    retry_pauses.clear()
    with pytest.raises(PublishError, match="503"):
        web.busy = [(503, None)] * 9
        read(f"{web.url}/other" if read is READERS["download"] else web.url)
    assert retry_pauses == [0.5, 1, 2, 4, 8, 16]


@pytest.mark.parametrize("status", [429, 503])
def test_a_server_that_stays_busy_is_named(web, status):
    web.busy = [(status, None)] * 14
    with pytest.raises(download.DownloadError, match=f"the server answered {status}"):
        download.fetch_file(f"{web.url}/f", None)
    with pytest.raises(PublishError, match=f"the server answered {status}"):
        web_place.WebSource(web.url).read("f")


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_a_private_authority(private, tmp_path, monkeypatch, variable):
    with pytest.raises(download.DownloadError, match=r"certificate was refused: self.signed.*SSL_CERT_FILE"):
        download.fetch_file(f"{private.url}/f", None)
    monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
    assert download.fetch_file(f"{private.url}/f", None).read_bytes() == b"content"
    assert web_place.WebSource(private.url).read("f") == b"content"
    assert github_api.GitHubApi().request_once("GET", f"{private.url}/f").content == b"content"


def test_a_bundle_that_is_not_there(cli, recipe, private, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", "/no/such.pem")
    path = recipe(models={"m": {"url": f"{private.url}/f"}}, profiles={"p": {"target": "m"}})
    assert "/no/such.pem; check REQUESTS_CA_BUNDLE" in cli("smoke", path).exits(6).error
    assert "/no/such.pem; check REQUESTS_CA_BUNDLE" in cli("install", private.url).exits(9).error


@pytest.mark.compile
def test_a_socks_proxy(web, socks, recipe, tmp_path):
    web.files = {"/f": b"content", "/me/model/resolve/main/m.gguf": b"<html>"}
    assert download.fetch_file("http://models.invalid/f", None).read_bytes() == b"content"
    assert "is an HTML page" in from_the_hub(recipe, tmp_path, "http://hub.invalid").stderr
    assert set(socks) == {"models.invalid", "hub.invalid"}


@pytest.mark.parametrize(
    ("scheme", "words"),
    [
        ("http", "through the proxy 127.0.0.1:.*refused"),
        ("socks5", "through the proxy 127.0.0.1:.*refused"),
        ("socks", "SOCKS version"),
    ],
)
def test_a_proxy_that_fails_is_named_without_its_password(web, monkeypatch, scheme, words):
    monkeypatch.setenv("all_proxy", f"{scheme}://me:hunter2@127.0.0.1:{free_port()}")
    with pytest.raises(download.DownloadError, match=words) as failure:
        download.fetch_file(f"{web.url}/f?token=hunter2", None)
    assert "hunter2" not in str(failure.value)
