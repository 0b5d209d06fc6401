"""The chat page, built by real npm in a miniature project that embeds it as llama.cpp does."""

import json
from pathlib import Path

import pytest
from support import MINI, Repo, Series, program

APP = "ui/apps/chat"
BUILD = """\
const fs = require('fs');
const title = fs.readFileSync('../../lib/title.txt', 'utf8').trim();
if (title === 'broken') throw new Error('no such title');
fs.mkdirSync('dist');
fs.writeFileSync('dist/index.html', '');
fs.writeFileSync(`dist/page-${title}-${process.env.GITHUB_TOKEN}.js`, '');
"""
EMBED = """\
file(GLOB assets RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/dist dist/*)
file(CONFIGURE OUTPUT page.c CONTENT "const char *page = \\"${assets}\\";")
target_sources(llama-server PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/page.c)
"""
FILES = {
    "CMakeLists.txt": (MINI / "CMakeLists.txt").read_text() + f"add_subdirectory({APP})\n",
    f"{APP}/CMakeLists.txt": EMBED,
    f"{APP}/build.js": BUILD,
    f"{APP}/package.json": json.dumps({"name": "chat", "scripts": {"build": "node build.js"}}, indent=1)
    + "\n",
    f"{APP}/package-lock.json": '{"name": "chat", "lockfileVersion": 3, "packages": {"": {"name": "chat"}}}\n',
    f"{APP}/.npmrc": "offline=true\nupdate-notifier=false\n",
    "ui/lib/title.txt": "hello\n",
}


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    repo = Repo(tmp_path_factory.mktemp("page") / "repo", MINI)
    return {"repo": repo.path, "commit": repo.commit(FILES)}


@pytest.fixture
def patches(tmp_path):
    return Series(tmp_path / "patches", lambda name: FILES.get(name) or (MINI / name).read_text())


@pytest.fixture
def with_page(recipe, source):
    program("npm")
    return lambda **keys: recipe(source=source, build={"web_ui": True}, **keys)


def server_of(answer):
    return Path(answer["builds"][0]["bin_dir"], "llama-server").read_bytes()


@pytest.mark.services
def test_the_page_is_built_once_and_is_part_of_the_key(cli, recipe, with_page, source, patches, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "secret")
    plain = cli("build", recipe(source=source)).exits(0)
    assert "web_ui: true" in cli("serve", recipe(source=source), "--print").exits(0).said
    planned = cli("plan", with_page()).exits(0)
    assert f"npm from {APP}" in planned.said
    first = cli("build", with_page()).exits(0)
    assert planned["builds"][0]["key"] == first["builds"][0]["key"] != plain["builds"][0]["key"]
    assert b"page-hello-undefined.js" in server_of(first)
    assert b"page-hello" not in server_of(plain)
    assert "chat page" not in cli("serve", with_page(), "--print").exits(0).said

    patches.harmless()
    patched = cli("build", with_page()).exits(0)
    assert b"page-hello" in server_of(patched)
    assert "Build the chat page" not in patched.said
    assert b"page-hello" not in server_of(cli("build", recipe(source=source)).exits(0))


@pytest.mark.services
def test_a_patch_to_the_page_takes_effect_and_ships(cli, with_page, patches, tmp_path):
    patches.replace("title", "ui/lib/title.txt", "hello", "other")
    answer = cli("verify", with_page(), "--profile", "fixture").exits(0)
    assert (answer["verdict"], answer["no_effect"]) == ("identical", {"cpu": []})
    cli("publish", with_page(), "--to", "out").exits(0)
    cli("install", "out", "--prefix", "opt").exits(0)
    assert b"page-other" in (tmp_path / "opt/current/llama-server").read_bytes()
    assert "chat page" not in cli("serve", "--prefix", "opt", "--print").exits(0).said


@pytest.mark.services
@pytest.mark.parametrize(
    ("name", "old", "new", "error_id"),
    [
        ("ui/lib/title.txt", "hello", "broken", "web-ui-build-failed"),
        (f"{APP}/package.json", '"name": "chat"', '"dependencies": {"a": "file:a"}', "web-ui-install-failed"),
        (f"{APP}/CMakeLists.txt", "dist dist/*", "dist other/*", "web-ui-not-embedded"),
    ],
)
def test_no_build_goes_without_its_page(cli, with_page, patches, name, old, new, error_id):
    patches.replace("fault", name, old, new)
    assert cli("build", with_page()).exits(5).error_id == error_id


@pytest.mark.services
def test_a_node_that_is_too_old(cli, with_page, patches, monkeypatch):
    monkeypatch.setattr("buildtool.builder.managed_tools._find_conda", lambda: None)
    patches.replace(
        "engine", f"{APP}/package.json", '"name": "chat"', '"name": "chat", "engines": {"node": ">=999"}'
    )
    assert ">=999" in cli("build", with_page()).exits(5).error


def test_a_tree_with_no_page(cli, recipe):
    answer = cli("build", recipe(build={"web_ui": True})).exits(5)
    assert answer.error_id == "web-ui-sources-not-found"
    assert "has none" in answer.error


@pytest.mark.compile
def test_a_finished_page_of_the_tree_needs_no_npm(cli, recipe, patches):
    patches.write("page", "server/public/index.html", "<html>\n", new=True)
    plain = cli("plan", recipe()).exits(0)["builds"][0]["key"]
    assert cli("plan", recipe(build={"web_ui": True})).exits(0)["builds"][0]["key"] == plain
