"""A secret in a patch, in a log or in a CMake option reaches nothing that is shared."""

from pathlib import Path

import pytest
from support import MINI, Repo

from buildtool.privacy import vault

SECRET = "hunter2-9f3a"


@pytest.mark.compile
def test_a_report_masks_the_diff(cli, recipe, patches):
    patches.harmless()
    patches.write("env", ".env", f"LLAMA_API_KEY={SECRET}\n", new=True)
    patches.write("start", "start.sh", f"llama-server -c 4096 --api-key {SECRET}\n", new=True)
    cli("verify", recipe(), "--profile", "fixture", *(f"--save=r.{end}" for end in ("md", "html", "json")))
    for report in map(Path, ("r.md", "r.html", "r.json")):
        assert SECRET not in report.read_text()
        assert "+llama-server -c 4096 --api-key ***" in report.read_text()


@pytest.mark.parametrize(
    ("path", "lines"),
    [
        ("api-keys.txt", SECRET),
        (".env.local", f"export ANYTHING={SECRET}"),
        ("run.sh", f'KEY="${{KEY:-{SECRET}}}"'),
        ("run.sh", f"llama-server --api-key \\\n  '{SECRET}'"),
        ("run.sh", f'curl -H "Authorization: Bearer {SECRET}" https://me:{SECRET}@host/?token={SECRET}'),
        ("run.py", f'run(["llama-server", "--api-key", "{SECRET}"]); client(api_key="{SECRET}")'),
        ("swap.yaml", f'apiKeys: ["{SECRET}"]\nenv: ["HF_TOKEN={SECRET}"]'),
        ("swap.yaml", f'apiKeys:\n  - first\n  - "{SECRET}"'),
        ("a.cpp", f'const char * api_key = "{SECRET}";\n#define MY_TOKEN "{SECRET}"'),
        ("CMakeLists.txt", f"set(MY_TOKEN {SECRET})"),
        ("notes.md", "-----BEGIN PRIVATE KEY-----\nhunter2AAAA/bbbb\n-----END PRIVATE KEY-----"),
        ("notes.md", "hf_hunter2" + "a" * 27),
    ],
)
def test_the_forms_that_a_secret_takes(path, lines):
    from buildtool.privacy.masking import mask_diff

    diff = "@@ -0,0 +1 @@\n" + "".join(f"+{line}\n" for line in lines.split("\n"))
    masked = mask_diff(path, diff)
    assert "hunter2" not in masked
    assert [line[:1] for line in masked.split("\n")] == [line[:1] for line in diff.split("\n")]


def test_code_about_tokens_and_keys_stays_as_it_is():
    from buildtool.privacy.masking import mask_diff

    diff = """\
+    const llama_token token = batch.token[i];  // see src/a/b.cpp
+    case LLAMA_TOKEN_TYPE_NORMAL: return "normal";
+    std::string bos_token = "<s>", key = "general.name";
+#define LLAMA_TOKEN_NULL -1
+    params.api_keys = keys;
"""
    assert mask_diff("src/llama.cpp", diff) == diff


def test_a_short_secret_is_hidden_after_its_name():
    vault.mask("qzx")
    assert (
        vault.hide_echoed_secrets("has MY_KEY=qzx; api key: 'qzx'; qzx.gguf")
        == "has MY_KEY=***; api key: '***'; qzx.gguf"
    )


@pytest.mark.compile
def test_a_secret_cmake_option_is_neither_logged_nor_published(cli, recipe, home, tmp_path):
    lines = 'set(MY_TOKEN "" CACHE STRING "")\nmessage(STATUS "Using ${MY_TOKEN}")\n'
    lines += 'target_compile_definitions(llama-server PRIVATE LOGIN="${MY_TOKEN}")\n'
    repo = Repo(tmp_path / "repo", MINI)
    main = (MINI / "server/main.c").read_text().replace("/* before loading */", "puts(LOGIN);")
    commit = repo.commit(
        {"CMakeLists.txt": (MINI / "CMakeLists.txt").read_text() + lines, "server/main.c": main}
    )
    path = recipe(source={"repo": repo.path, "commit": commit}, build={"cmake": {"MY_TOKEN": SECRET}})
    cli("build", path).exits(0)
    logs = "".join(log.read_text(errors="replace") for log in home.glob("logs/*") if log.is_file())
    assert "Using ***" in logs
    assert SECRET not in logs
    assert "holds the value of the CMake option MY_TOKEN" in cli("publish", path).exits(9).error
