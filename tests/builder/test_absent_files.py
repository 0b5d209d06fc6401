"""A build that would do without a submodule or an LFS file, and so be other code, is refused."""

import tarfile

import pytest
from support import MINI, Repo, sha256

pytestmark = pytest.mark.compile

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 9\n"
FALLING_BACK = "if (EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/vendor/fast/CMakeLists.txt)\nendif()\n"


@pytest.fixture
def build(cli, recipe, tmp_path):
    """Builds the miniature project with a submodule, an LFS file, and lines added to one of its files."""

    def call(name, lines, *, as_archive=False):
        repo = Repo(tmp_path / "repo", MINI)
        files = {
            ".gitattributes": "*.bin filter=lfs\n",
            ".gitmodules": '[submodule "x"]\n\tpath = vendor/fast\n',
        }
        repo.commit(files | {"table.bin": POINTER, name: (MINI / name).read_text() + lines})
        repo.git("update-index", "--add", "--cacheinfo", f"160000,{repo.first},vendor/fast")
        repo.git("commit", "-qm", "Add a submodule")
        source = {"repo": repo.path, "branch": "main"}
        if as_archive:
            with tarfile.open(tmp_path / "source.tar", "w") as tar:
                tar.add(repo.path, "source")
            source = {"archive": tmp_path / "source.tar", "sha256": sha256(tmp_path / "source.tar")}
        return cli("build", recipe(source=source))

    return call


@pytest.mark.parametrize(
    ("name", "lines", "as_archive", "refused"),
    [
        ("CMakeLists.txt", FALLING_BACK, False, "the submodule vendor/fast"),
        ("CMakeLists.txt", "add_subdirectory(vendor/fast)\n", True, "the submodule vendor/fast"),
        ("CMakeLists.txt", "file(READ table.bin TABLE HEX)\n", False, "the LFS file table.bin"),
        ("src/llama.c", "#if __has_include(<fast/sum.h>)\n#endif\n", False, "the submodule vendor/fast"),
    ],
    ids=["fallback", "tarball", "pointer", "probe"],
)
def test_a_build_that_uses_one_is_refused(build, name, lines, as_archive, refused):
    answer = build(name, lines, as_archive=as_archive).exits(3)
    assert answer.error_id == "build-uses-absent-file"
    assert refused in answer.error


def test_one_for_a_back_end_that_is_off_is_no_obstacle(build):
    build("CMakeLists.txt", f"if (GGML_FAST)\n{FALLING_BACK}endif()\n").exits(0)
