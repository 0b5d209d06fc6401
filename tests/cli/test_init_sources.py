"""`init --from` and `patch import` on checkouts and URLs, and what `init_project` tells its caller."""

import shutil
from pathlib import Path

import pytest
from support import Repo, diff, write_recipe

from buildtool.adopt.init_input import AdoptionRequest
from buildtool.adopt.server_launch import ServiceUnit
from buildtool.privacy import vault
from buildtool.recipe import loading, recipe_paths
from buildtool.targets.project_loading import open_project
from buildtool.workflows.init import init_project

pytestmark = pytest.mark.usefixtures("no_gpu")
LINES = "".join(f"line {number}\n" for number in range(20))


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    """A small repository that stands where the default pin's does, with shipped patches of its own."""
    repo = Repo(tmp_path / "upstream")
    repo.first = repo.commit({"CMakeLists.txt": "project(x)\n", "a.c": LINES, "b.c": LINES})
    repo.git("tag", "b4321")
    shipped = tmp_path / "shipped"
    monkeypatch.setattr(recipe_paths, "SHIPPED", shipped)
    source = {"repo": f"file://{repo.path}", "commit": repo.first}
    write_recipe(shipped / "recipes/upstream.yaml", source=source)
    write_recipe(
        shipped / "recipes/fastfork.yaml", source=source, patches=["../patches/one", "../patches/two"]
    )
    for name, content in {
        "one/1-plain.patch": diff("b.c", LINES, LINES.replace("line 1\n", "quicker\n")),
        "one/2-kernel.patch": diff("kernel.h", None, "kernel\n"),
        "one/3-dispatch.patch": diff("a.c", LINES, LINES.replace("line 2\n", '#include "kernel.h"\n')),
        "two/4-plain.patch": diff("b.c", LINES, LINES.replace("line 18\n", "leaner\n")),
    }.items():
        (shipped / "patches" / name).parent.mkdir(parents=True, exist_ok=True)
        (shipped / "patches" / name).write_text(content)
    return repo


@pytest.fixture
def fork(upstream, tmp_path):
    """A clone with two commits of its own on the branch my/work. Upstream has moved on since."""
    upstream.git("clone", "-q", "-o", "upstream", f"file://{upstream.path}", tmp_path / "fork")
    upstream.commit({"later.c": "later\n"})
    repo = Repo.at(tmp_path / "fork")
    repo.git("checkout", "-q", "-b", "my/work")
    repo.commit({"a.c": LINES.replace("line 2\n", "mine\n")}, "Change the second line\n\nIt is better so.")
    repo.commit({"table.bin": b"\0\1\2"}, "Add a table")
    return repo


def patch_names():
    return sorted(path.name for path in Path("project/patches").glob("*.patch"))


@pytest.mark.compile
def test_a_checkout_becomes_its_base_and_its_commits(cli, upstream, fork):
    (fork.path / "b.c").write_text("not committed\n")
    (fork.path / ".env").write_text("KEY=hunter2\n")
    cli("init", "project", "--from", "fork", "--from", "llama-server -m a.gguf --no-ui").exits(0)
    assert patch_names() == [
        "0001-change-the-second-line.patch",
        "0002-add-a-table.patch",
        "0003-uncommitted-work.patch",
    ]
    first_patch = Path("project/patches", patch_names()[0]).read_text()
    assert "It is better so." in first_patch and "From: test <test@localhost>" in first_patch
    source = loading.load_recipe("project").recipe.source
    assert (source.repo, source.commit, source.tag) == (f"file://{upstream.path}", upstream.first, "b4321")
    fork.git("commit", "-qam", "the rest")
    assert cli("patch", "check", "project").exits(0)["tree"] == fork.tree()


@pytest.mark.compile
@pytest.mark.parametrize("page", ["/tree/my/work", "/-/tree/my%2Fwork?ref_type=heads", "#my/work", ""])
def test_a_branch_becomes_its_base_and_its_commits(cli, upstream, fork, fresh_home, page):
    cli("init", "project", "--from", f"file://{fork.path}{page}").exits(0)
    assert len(patch_names()) == 2
    answer = cli("patch", "check", "project").exits(0)
    assert (answer["commit"], answer["tree"]) == (upstream.first, fork.tree())


@pytest.mark.compile
def test_a_base_that_cannot_be_told_is_asked_for(cli, upstream, tmp_path):
    stranger = Repo(tmp_path / "stranger")
    base = stranger.commit({"CMakeLists.txt": "other\n"})
    stranger.commit({"c.c": "new\n"})
    for number, source in enumerate(("stranger", f"file://{stranger.path}/tree/main")):
        assert cli("init", number, "--from", source).exits(2).error_id == "checkout-base-unknown"
        cli("init", number, "--from", source, "--base", base).exits(0)
        assert cli("patch", "check", number).exits(0)["tree"] == stranger.tree()


@pytest.mark.compile
def test_the_commits_of_a_checkout_are_imported_once(cli, upstream, fork):
    cli("init", "project").exits(0)
    answer = cli("patch", "import", "project", "fork").exits(0)
    assert (len(answer["patches"]), answer["tree"]) == (2, fork.tree())
    assert cli("patch", "import", "project", "fork").exits(4).error_id == "patch-already-applied"
    fork.commit({"a.c": LINES.replace("line 2\n", "mine again\n")}, "Change it again")
    assert len(cli("patch", "import", "project", "fork").exits(0)["patches"]) == 1
    fork.commit({"d.c": "new\n"})
    answer = cli("patch", "import", "project", "fork").exits(0)
    assert (len(patch_names()), answer["tree"]) == (4, fork.tree())


@pytest.mark.compile
def test_the_shipped_patches_are_added_where_they_apply(cli, upstream, fork):
    whole = cli("init", "whole", "--shipped-patches").exits(0)["shipped_patches"]
    assert (whole["entries"], whole["left_out"]) == (["one", "two"], {})

    answer = cli("init", "project", "--from", "fork", "--shipped-patches").exits(0)
    assert answer["shipped_patches"]["entries"] == ["one/1-plain.patch", "two"]
    assert answer["shipped_patches"]["left_out"].keys() == {"2-kernel.patch", "3-dispatch.patch"}
    assert "3-dispatch.patch doesn't apply" in answer.said
    assert [patch["name"] for patch in cli("patch", "check", "project").exits(0)["patches"]][2:] == [
        "1-plain.patch",
        "4-plain.patch",
    ]


@pytest.mark.compile
def test_the_build_gets_the_number_of_its_commit(cli, upstream):
    cli("init", "project", "--from", "llama-server -m a.gguf --no-ui", "--arch", "cpu").exits(0)
    project = open_project("project")
    assert project.make_job(project.series, project.arches[0]).number == 4321
    cli("patch", "rebase", "project", "--onto", upstream.commit({"later.c": "later\n"})).exits(0)
    project = open_project("project")
    assert project.make_job(project.series, project.arches[0]).number == 0


def test_two_sources_are_refused(cli):
    Path("build.sh").write_text("git clone https://example.org/llama.cpp; git checkout b100")
    refusal = cli("init", "--from", "build.sh", "--from", "https://example.org/a/llama.cpp/pull/7").exits(2)
    assert refusal.error_id == "adopt-sources-conflict"
    assert (
        cli("init", "--from", "https://me:hunter2@example.org/a").exits(2).error_id == "adopt-url-with-secret"
    )
    assert (
        cli("init", "--from", "https://example.org/a/blob/b/run.sh").exits(2).error_id
        == "adopt-url-not-understood"
    )


def test_servers_are_chosen_by_name(cli):
    swap_file = Path(__file__).parent / "launch_files/swap-two-builds/swap.yaml"
    assert "sage, imp, giant" in cli("init", "--from", swap_file, "--profile", "elf").exits(2).error
    cli("init", "--from", swap_file, "--profile", "giant").exits(0)
    recipe = loading.load_recipe(".").recipe
    assert (list(recipe.profiles), list(recipe.models)) == (["giant"], ["giant"])


@pytest.mark.parametrize("has_chat_page", [True, False])
def test_the_present_server_is_described(tmp_path, monkeypatch, has_chat_page):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("LLAMA_API_KEY", raising=False)
    binary = tmp_path / "bin/llama-server"
    binary.parent.mkdir()
    shutil.copy("/bin/true", binary)
    (tmp_path / "bin/libllama-server-impl.so").write_text(
        "gzip is not supported by this browser" * has_chat_page
    )
    Path("start.sh").write_text(
        "touch ran\nexec ~/bin/llama-server -m $HOME/a.gguf --host 0.0.0.0 --port 81 --api-key hunter2 --no-mmap"
    )
    units = tmp_path / ".config/systemd/user"
    units.mkdir(parents=True)
    (units / "chat.service").write_text(
        "[Service]\nEnvironment=LD_LIBRARY_PATH=%h/lib\nExecStart=%h/start.sh\n"
    )

    project = init_project(tmp_path / "project", AdoptionRequest(["chat.service"]), only_needed_kernels=True)

    server = project.present_servers["default"]
    assert (server.binary, server.unit) == (binary, ServiceUnit("chat.service", is_user_unit=True))
    assert server.other_variables == {"LD_LIBRARY_PATH": f"{tmp_path}/lib"}
    assert (server.flags.value("-m"), server.flags.args[-1]) == (f"{tmp_path}/a.gguf", "--no-mmap")
    assert server.listen_address().url == "http://0.0.0.0:81"
    assert [vault.unmask(key) for key in server.api_keys()] == ["hunter2"]
    assert vault.unmask_env(project.secrets) == {"LLAMA_API_KEY": "hunter2"}
    assert "hunter2" not in repr(project) and not list(tmp_path.rglob("ran"))
    build = loading.load_recipe(project.recipe_path).recipe.build
    assert (build.web_ui, build.kernels) == (has_chat_page, "models")

    again = init_project(tmp_path / "project", AdoptionRequest(["chat.service"]), only_needed_kernels=True)
    assert (again.written_paths, again.present_servers) == ([], project.present_servers)


def test_a_recipe_that_differs_is_not_replaced(cli):
    cli("init", "--from", "-m a.gguf -c 1").exits(0)
    assert cli("init", "--from", "-m a.gguf -c 2").exits(2).error_id == "init-file-exists"
    assert "-c 1" in Path("recipe.yaml").read_text()


def test_a_model_is_taken_from_the_cache_of_the_server(cli, tmp_path):
    snapshot = tmp_path / "cache/models--acme--Owl-GGUF/snapshots/abc"
    snapshot.mkdir(parents=True)
    for name in ("Owl-BF16.gguf", "Owl-F16.gguf", "mmproj-F16.gguf"):
        (snapshot / name).touch()
    cli("init", "--from", "LLAMA_CACHE=cache llama-server -hf acme/Owl-GGUF:f16").exits(0)
    recipe = loading.load_recipe(".").recipe
    paths = [recipe.models[name].path for name in recipe.profiles["default"].model_names.values()]
    assert paths == [snapshot / "Owl-F16.gguf", snapshot / "mmproj-F16.gguf"]


def test_a_router_offers_the_models_of_its_folder(cli, tmp_path):
    for name in (
        "ant.gguf",
        "mmproj-stray.gguf",
        "bee/bee-00001-of-00002.gguf",
        "bee/bee-00002-of-00002.gguf",
        "bee/mtp-bee.gguf",
    ):
        Path("shelf", name).parent.mkdir(parents=True, exist_ok=True)
        Path("shelf", name).touch()
    cli("init", "--from", "llama-server --models-dir shelf -c 7").exits(0)
    profiles = loading.load_recipe(".").recipe.profiles
    assert {name: profile.model_names for name, profile in profiles.items()} == {
        "ant": {"target": "ant"},
        "bee": {"target": "bee-00001-of-00002", "draft": "mtp-bee"},
    }
    assert profiles["bee"].args == ("-c", "7", "--alias", "bee")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Dockerfile", "FROM a\nENV A=xx\n" + "ENV A=$A$A\n" * 40),
        (
            "swap.yaml",
            "macros:\n  m0: xx\n"
            + "".join(f"  m{n + 1}: ${{m{n}}}${{m{n}}}\n" for n in range(40))
            + "models: {a: {cmd: '${m40}'}}",
        ),
        ("compose.yaml", "services: {a: {image: '" + "${A:-" * 40 + "}" * 40 + "'}}"),
        ("again.sh", "./again.sh"),
    ],
)
def test_input_that_grows_without_end_is_refused(cli, name, text):
    Path(name).write_text(text)
    refusal = cli("init", "--from", name).exits(2)
    assert "limit" in refusal.error


@pytest.mark.parametrize(
    ("content", "keeps_page"),
    [
        (b"\x7fELF", False),
        (b"\x7fELF Cross-Origin-Embedder-Policy", True),
        (b"\x7fELF libllama-server-impl.so", True),
        (b"#!/usr/bin/python3", True),
    ],
)
def test_the_chat_page_is_left_out_only_if_the_binary_is_known_to_lack_it(cli, content, keeps_page):
    Path("bin").mkdir()
    Path("bin/llama-server").write_bytes(content)
    said = cli("init", "--from", "bin/llama-server -m a.gguf").exits(0).said
    assert loading.load_recipe(".").recipe.build.web_ui == keeps_page
    assert ("no chat page" in said) != keeps_page


def test_a_remote_that_this_machine_redirects_keeps_its_public_address(cli, upstream, fork):
    address = "https://example.org/llama.cpp"
    fork.git("remote", "set-url", "upstream", address)
    fork.git("config", f"url.{upstream.path}.insteadOf", address)
    cli("init", "mine", "--from", fork.path).exits(0)
    assert f"repo: {address}\n" in Path("mine/recipe.yaml").read_text()

    fork.git("remote", "set-url", "upstream", upstream.path)
    assert "upstream is" in cli("init", "local", "--from", fork.path).exits(0)["assumed"][0]
    assert loading.load_recipe("local").recipe.source.repo == f"file://{upstream.path}"
