import os
import shutil

import psutil
import pytest
from support import free_port, program, service


@pytest.fixture
def secret(engine):
    return "hunter2-plain" if engine == "ccache" else "hunter2/with:odd@signs"


def stats(answer):
    cache = answer.exits(0)["builds"][0]["cache"]
    return cache["hits"], cache["misses"]


def leaks(home, *answers):
    files = (path for path in home.rglob("*") if path.is_file())
    return [path for path in files if b"hunter2" in path.read_bytes()] + [
        a for a in answers if "hunter2" in a.said
    ]


@pytest.mark.compile
def test_objects_are_shared_across_workspaces_and_pins(cli, recipe, patches, fresh_home, engine):
    first = cli("build", recipe())
    assert (first["builds"][0]["cache"]["engine"], stats(first)) == (engine, (0, 3))
    assert f"{engine}: 0 hits, 3 compiled" in first.said
    patches.harmless()
    assert stats(cli("build", recipe(build={"cmake": {"MINI_LOUD": "OFF"}}))) == (2, 1)
    assert len(list(fresh_home.glob("workspaces/*"))) == 2
    assert not psutil.Process().children(recursive=True)


@pytest.mark.compile
def test_the_engine_changes_neither_the_key_nor_the_bytes(cli, recipe, configure, fresh_home, engine):
    def build():
        built = cli("build", recipe()).exits(0)["builds"][0]
        content = (fresh_home / "builds" / built["key"] / "bin/libllama.so").read_bytes()
        shutil.rmtree(fresh_home)
        return built["key"], content

    cached = build()
    configure(cache={"engine": "none"})
    assert build() == cached


@pytest.mark.compile
def test_a_launcher_that_fails_is_not_used(cli, recipe, tmp_path, monkeypatch, fresh_home):
    broken = tmp_path / "bin/ccache"
    broken.parent.mkdir()
    broken.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && echo 4.9 && exit\necho "fatal: out of order"; exit 1\n'
    )
    broken.chmod(0o755)
    monkeypatch.setenv("PATH", f"{broken.parent}:{os.environ['PATH']}")
    assert "compiled without it: fatal: out of order" in cli("build", recipe()).exits(0).said


@pytest.fixture
def share(cli, recipe, configure, engine, secret, tmp_path, monkeypatch):
    """Builds in two empty state folders. The second must compile nothing, and neither may keep the secret."""

    def twice(**cache):
        monkeypatch.setenv("CACHE_PASSWORD", secret)
        configure(cache={"engine": engine, **cache})
        for name, expected in (("one", (0, 3)), ("another/two", (3, 0))):
            monkeypatch.setenv("BUILDTOOL_HOME", str(tmp_path / name))
            answer = cli("build", recipe())
            assert stats(answer) == expected, answer.said
            assert not leaks(tmp_path / name, answer)

    return twice


@pytest.fixture
def redis(tmp_path, secret):
    port = free_port()
    flags = ["--bind", "127.0.0.1", "--port", port, "--requirepass", secret, "--save", "", "--dir", tmp_path]
    with service([program("redis-server"), *flags], port):
        yield f"redis://127.0.0.1:{port}"


@pytest.mark.services
def test_a_shared_cache_in_redis(share, redis):
    share(remote=redis, password="${CACHE_PASSWORD}")


@pytest.mark.services
def test_a_wrong_password_is_said_and_costs_no_build(cli, recipe, configure, redis, engine, fresh_home):
    configure(cache={"engine": engine, "remote": redis.replace("//", "//:hunter2-wrong@")})
    answer = cli("build", recipe()).exits(0)
    assert "warning" in answer.said
    assert not leaks(fresh_home, answer)


@pytest.fixture
def rclone(tmp_path):
    def serve(protocol, *flags):
        port = free_port()
        (tmp_path / "served/bucket").mkdir(parents=True)
        command = [
            program("rclone"),
            "serve",
            protocol,
            tmp_path / "served",
            "--addr",
            f"127.0.0.1:{port}",
            *flags,
        ]
        return service(command, port), port

    return serve


@pytest.mark.services
def test_a_shared_cache_over_http(share, rclone, secret):
    server, port = rclone("webdav", "--user", "me", "--pass", secret)
    with server:
        share(remote=f"http://me@127.0.0.1:{port}/bucket", password="${CACHE_PASSWORD}")


@pytest.mark.services
@pytest.mark.parametrize("engine", ["sccache"], indirect=True)
def test_a_shared_cache_in_s3(share, rclone, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "builder")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server, port = rclone("s3", "--auth-key", "builder,hunter2")
    with server:
        share(remote="s3://bucket/objects", endpoint=f"http://127.0.0.1:{port}")


@pytest.mark.compile
@pytest.mark.parametrize("engine", ["ccache"], indirect=True)
@pytest.mark.parametrize("login", [":hunter2-wrong", "hunter2-wrong"])
def test_a_password_with_no_user(cli, recipe, configure, engine, web, fresh_home, login):
    configure(cache={"engine": engine, "remote": web.url.replace("//", f"//{login}@")})
    answer = cli("build", recipe()).exits(0)
    assert not leaks(fresh_home, answer)


@pytest.mark.compile
def test_a_remote_that_is_down(cli, recipe, configure, engine, fresh_home):
    configure(cache={"engine": engine, "remote": f"redis://:hunter2@127.0.0.1:{free_port()}"})
    answer = cli("build", recipe())
    assert stats(answer) == (0, 3)
    assert "without the shared cache: redis://***@127.0.0.1" in answer.said


@pytest.mark.compile
@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"cache": {"remote": "ftp://me:hunter2@host"}}, "config.yaml:2: cache.remote: expected a URL"),
        ({"cache": {"size": "lots"}}, "not a size"),
        ({"distributed": {"sheduler": "http://127.0.0.1", "token": "hunter2"}}, "Did you mean 'scheduler'?"),
    ],
)
def test_a_bad_configuration(cli, recipe, configure, fresh_home, keys, words):
    configure(**keys)
    answer = cli("build", recipe(), "--debug")
    assert (answer.code, words in answer.error, "hunter2" in answer.said) == (2, True, False)
