import shutil

import pytest

pytestmark = pytest.mark.compile


def test_the_hint_for_a_missing_library_works(cli, recipe, tmp_path, monkeypatch):
    built = cli("build", recipe()).exits(0)["builds"][0]["bin_dir"]
    elsewhere, folder = shutil.copytree(built, tmp_path / "elsewhere", symlinks=True), tmp_path / "bin"
    folder.mkdir()
    words = (
        "smoke",
        "--binary",
        shutil.move(elsewhere / "llama-server", folder),
        "--target",
        "fixture:dense",
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(elsewhere))
    assert "into the binary's own folder, and export that folder" in cli(*words).exits(6).error
    for library in elsewhere.glob("lib*"):
        (folder / library.name).symlink_to(library)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    cli(*words).exits(0)
