"""Every patch in a folder is applied, was set aside on purpose, or is refused by name."""

import gzip
import re

import pytest
from support import diff

from buildtool.errors import UsageError
from buildtool.recipe import loading
from buildtool.source import patches

FIRST = diff("a", None, "x\n").encode()
SECOND = diff("b", None, "x\n").encode()


@pytest.fixture
def applied(tmp_path):
    """Writes files beside a.patch, and returns the names of the patches that the entries give."""

    def read(files, entries=("",)):
        for name, content in {"a.patch": FIRST, **files}.items():
            (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "set" / name).write_bytes(content)
        return [patch.name for patch in patches.read_patches([tmp_path / "set" / entry for entry in entries])]

    return read


STRAYS = {
    "b.patch.txt": SECOND,
    "a.patch.1": SECOND,
    "a (1).patch": SECOND,
    "a - Copy.patch": SECOND,
    "b": SECOND,
    "b.path": SECOND.replace(b"\n", b"\r\n"),
    "from PowerShell.txt": SECOND.decode().encode("utf-16"),
    "b.patch.gz": gzip.compress(SECOND),
    "b.patch.html": b"<html></html>",
    "cuda/b.patch": SECOND,
    "0002-print-the-cover-letter.patch": SECOND,
    "series.txt": b"a.patch\n",
}


@pytest.mark.parametrize("name", STRAYS)
def test_a_stray_is_refused_by_name(applied, name):
    with pytest.raises(UsageError, match=re.escape(name)):
        applied({name: STRAYS[name]})


def test_a_patch_behind_a_linked_folder_is_refused(applied, tmp_path):
    applied({"../elsewhere/b.patch": SECOND})
    (tmp_path / "set/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/loop").symlink_to(tmp_path / "set")
    with pytest.raises(UsageError, match=r"applied: more/b\.patch\.$"):
        applied({})


def test_what_is_no_patch_or_is_set_aside_is_passed_over(applied):
    set_aside = ["a.patch~", "a.patch.orig", "b.patch.disabled", "._a.patch", "old.disabled/b.patch"]
    files = dict.fromkeys(set_aside, SECOND) | {
        "README.md": b"An example:\n" + SECOND,
        "a.patch.1": FIRST,
        "a.patch:Zone.Identifier": b"[ZoneTransfer]\r\nZoneId=3\r\n",
        "0000-cover-letter.patch": b"Subject: [PATCH 0/2] Two changes\n",
        "B.PATCH": SECOND,
    }
    assert applied(files) == ["B.PATCH", "a.patch"]


def test_the_recipe_or_a_series_file_settles_it(applied):
    assert applied({"cuda/b c.txt": SECOND}, entries=["", "cuda/b c.txt"]) == ["a.patch", "b c.txt"]
    assert applied({"series": b"a.patch\ncuda/b c.txt\n"}) == ["a.patch", "b c.txt"]
    assert applied({"series": b"a.patch\n# cuda/b c.txt is too slow\n"}) == ["a.patch"]
    assert applied({"series": b"a.patch\n#cuda/\n"}) == ["a.patch"]
    with pytest.raises(UsageError, match=r"cuda/b c\.txt"):
        applied({"series": b"a.patch\n# cuda/other.patch\n"})


def test_a_misnamed_recipe_does_not_give_way_to_the_default(tmp_path):
    (tmp_path / "recipe.yml").write_text("extends: upstream\n")
    with pytest.raises(UsageError, match=r"recipe\.yml"):
        loading.load_recipe(None)
    assert loading.load_recipe("recipe.yml").recipe.patches == ()
