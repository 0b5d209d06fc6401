import json
import re
import threading
import time
from pathlib import Path

import overlap
import pytest
import requests
from github import TOKEN, GitHub
from support import CHECKOUT

PLACE = "github:o/r@v1"
UPLOAD = r"POST /uploads.*tar\.gz"


@pytest.fixture
def hub(monkeypatch, retry_pauses):
    with GitHub() as server:
        server.waits = retry_pauses
        monkeypatch.setenv("GITHUB_API_URL", server.url)
        monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.compile
@pytest.mark.parametrize("digests", [True, False])
def test_publish_twice_and_install(cli, published, hub, monkeypatch, digests):
    hub.digests = digests
    one, two = published(PLACE, "one"), published(PLACE, "two")
    assert len(hub.content()) == 6
    assert [build["name"] for build in json.loads(hub.content()["index.json"])["builds"]] == [
        one["name"],
        two["name"],
    ]
    assert any("page=2" in line for line in hub.requests)
    hub.requests.clear()
    assert published(PLACE, "two") == two
    assert all(line.startswith("GET") for line in hub.requests)
    monkeypatch.delenv("GITHUB_TOKEN")
    assert cli("install", PLACE).exits(0)["current"] == two["name"]
    assert cli("install", f"{PLACE}/{one['name']}.tar.gz").exits(0)["current"] == one["name"]


@pytest.mark.compile
def test_other_bytes_are_never_replaced(cli, published, hub):
    published(PLACE)
    next(asset for asset in hub.assets.values() if asset["name"].endswith(".tar.gz"))["content"] = b"other"
    before = hub.content()
    assert (
        cli("publish", "--from", published()["path"], "--to", PLACE).exits(9).error_id
        == "published-with-other-bytes"
    )
    assert hub.content() == before


@pytest.mark.compile
@pytest.mark.parametrize(
    ("fault", "wait"),
    [
        ((UPLOAD, 502, {}, "starter"), 0.5),
        ((UPLOAD, None, {}, "uploaded"), 0.5),
        ((UPLOAD, 403, {"Retry-After": 7}, None), 7),
        ((UPLOAD, 429, {}, None), 60),
        (("POST /repos", 500, {}, "uploaded"), 0.5),
        (("GET .*/assets", 503, {}, None), 0.5),
    ],
)
def test_a_fault_on_the_way(published, hub, fault, wait):
    local = published()
    hub.faults.append(fault)
    published(PLACE)
    assert (hub.faults, hub.waits, len(hub.releases), len(hub.assets)) == ([], [wait], 1, 4)
    assert hub.content()[Path(local["path"]).name] == Path(local["path"]).read_bytes()


@pytest.mark.compile
def test_the_primary_rate_limit_is_waited_for_unless_that_is_long(cli, published, hub):
    def limited(seconds):
        return "GET", 403, {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": int(time.time()) + seconds}, None

    hub.faults.append(limited(300))
    published(PLACE)
    assert 200 < hub.waits[0] <= 300
    hub.faults.append(limited(3000))
    assert cli("install", PLACE).exits(9).error_id == "github-rate-limit"


@pytest.mark.compile
def test_a_run_that_stops_while_it_replaces_the_index_loses_nothing(cli, published, hub):
    one = published(PLACE, "one")
    published("out", "two")
    index = next(number for number, asset in hub.assets.items() if asset["name"] == "index.json")
    hub.faults.append((f"DELETE .*/{index}$", 400, {}, "uploaded"))
    cli("publish", "--from", "out", "--to", PLACE).exits(9)
    assert "index.json" not in hub.content()
    cli("install", PLACE, "--name", one["name"]).exits(0)
    published(PLACE, "three")
    assert len(json.loads(hub.content()["index.json"])["builds"]) == 3
    assert len(hub.assets) == 8


@pytest.mark.compile
def test_two_state_folders_that_publish_at_once_are_both_listed(published, hub, tmp_path):
    names = [published("one", "one")["name"], published("two", "two")["name"]]
    overlap.publish_overlapping(hub, PLACE, "POST .*name=index.json", tmp_path)
    assert [entry["name"] for entry in json.loads(hub.content()["index.json"])["builds"]] == names
    assert (len(hub.assets), len(hub.content()["SHA256SUMS"].splitlines())) == (6, 4)


@pytest.mark.compile
def test_the_lease_of_a_killed_run_is_taken_over(published, hub):
    published(PLACE, "one")
    hub.assets[999] = {"name": "buildtool-lease", "state": "uploaded", "content": b""}
    published(PLACE, "two")
    assert (sum(hub.waits), len(hub.assets)) == (30, 6)


@pytest.mark.compile
def test_with_keep_a_release_never_fills_up(cli, published, hub, monkeypatch):
    def carry(title, *words):
        return cli("publish", "--from", title, "--to", PLACE, *words)

    artifacts = {title: published(title, title) for title in ("one", "two", "three")}
    carry("one").exits(0), carry("two").exits(0)
    hub.assets[999] = {"name": "mine.tar.gz", "state": "uploaded", "content": b""}
    monkeypatch.setattr("buildtool.release.destinations.github._MAX_ASSETS", 10)
    assert "--keep" in carry("three").exits(9).error
    for title in ("three", "one", "two"):
        carry(title, "--keep", 1).exits(0)
        files = {Path(artifacts[title][key]).name for key in ("path", "manifest")}
        assert set(hub.content()) == files | {"index.json", "SHA256SUMS", "mine.tar.gz"}
        assert set(hub.content()["SHA256SUMS"].decode().split()[1::2]) == files
        assert len(json.loads(hub.content()["index.json"])["builds"]) == 1
    cli("install", PLACE).exits(0)


def test_access_is_checked_before_anything_is_built(cli, recipe, hub, monkeypatch):
    assert "repository's name" in cli("publish", recipe(), "--to", "github:o/other").exits(9).error
    monkeypatch.setenv("GITHUB_TOKEN", "hunter2")
    answer = cli("publish", recipe(), "--to", PLACE).exits(9)
    assert "valid token" in answer.error
    assert "hunter2" not in answer.said
    assert "Smoke" not in answer.said
    monkeypatch.delenv("GITHUB_TOKEN")
    assert cli("publish", recipe(), "--to", PLACE).exits(9).error_id == "github-token-missing"


@pytest.mark.compile
@pytest.mark.publishes_afresh
def test_an_immutable_release_is_filled_as_a_draft_and_then_refused_before_any_build(cli, published, hub):
    hub.immutable = True
    artifact = published(PLACE)
    assert (len(hub.assets), hub.releases[0]["immutable"]) == (4, True)
    assert artifact["path"] == f"{hub.url}/download/v1/{artifact['name']}.tar.gz"
    answer = cli("publish", "demo.yaml", "--to", PLACE).exits(9)
    assert "under a new tag" in answer.error and "Smoke" not in answer.said


@pytest.mark.compile
def test_a_draft_of_the_users_stays_one_and_takes_no_more_than_github_allows(
    cli, published, hub, monkeypatch
):
    requests.post(
        f"{hub.url}/repos/o/r/releases",
        json={"tag_name": "v1", "draft": True},
        headers={"Authorization": f"Bearer {TOKEN}"},
    )
    published(PLACE)
    assert (len(hub.assets), [release["draft"] for release in hub.releases]) == (4, [True])
    monkeypatch.setattr("github.PAGE", 100)
    hub.assets |= {-n: {"name": str(n), "state": "uploaded", "content": b""} for n in range(1, 995)}
    answer = cli("publish", "demo.yaml", "--to", PLACE).exits(9)
    assert "has 998 assets" in answer.error and "Smoke" not in answer.said


def test_no_workflow_uses_an_action_on_a_retired_runtime():
    first_on_node_24 = {
        "checkout": 5,
        "setup-python": 6,
        "cache": 5,
        "upload-artifact": 6,
        "download-artifact": 7,
        "attest": 3,
    }
    paths = [CHECKOUT / "buildtool/templates/workflow.yml.j2", *CHECKOUT.glob(".github/workflows/*")]
    used = [
        each for path in paths for each in re.findall(r"uses: actions/([\w-]+)\S*@v(\d+)", path.read_text())
    ]
    assert used and [each for each in used if int(each[1]) < first_on_node_24[each[0]]] == []


@pytest.mark.compile
def test_a_draft_that_is_refused_reports_what_was_uploaded(cli, published, hub):
    artifact = published("out")
    hub.faults.append((r"PATCH .*/releases/\d+$", 422, {}, None))
    answer = cli("publish", "--from", "out", "--to", PLACE).exits(9)
    assert answer.error_id == "github-draft-not-published"
    assert [uploaded["release"] for uploaded in answer["artifacts"]] == [artifact["release"]]
