from pathlib import Path

import pytest
from support import CHECKOUT, diff

from buildtool.errors import UsageError
from buildtool.formats import text_encoding
from buildtool.recipe import yaml_reader
from buildtool.source import diff as reader
from buildtool.source import proofs
from buildtool.source.patches import Patch
from buildtool.verify.cases import user_prompts

SAMPLES = [
    "one\ntwo",
    "0001-é.patch\n",
    "Café",
    "# ©\n",
    "µs ± 5°\n",
    "# naïve \N{EN DASH} “quoted” €5\n",
    "# coding: cp1252\nGröße\n",
    "path: /models/模型.gguf\n",
    "# ──── ✓ 🙂\nextends: upstream\n",
    "# José\n" + (CHECKOUT / "recipes/fastfork.yaml").read_text(),
]
CODE_PAGES = [("模型", "gbk"), ("модель", "cp1251"), ("Größe", "cp1252"), ("モデル", "shift_jis")]
PATCH = diff("file", "old\n", "é\n")


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_as_editors_save_it(encoding, ending):
    for sample in SAMPLES:
        assert text_encoding.decode_text(sample.replace("\n", ending).encode(encoding), "file") == sample


@pytest.mark.parametrize("sample", ["", "é", "你好", "Я", "~{ab~}", "+AGE-"])
def test_the_shortest_utf_8_is_not_taken_for_anything_else(sample):
    assert text_encoding.decode_text(sample.encode(), "file") == sample


def test_a_prompt_in_utf_32():
    Path("prompt.txt").write_text("Привет, 世界\n", "utf-32")
    assert user_prompts.read_prompt(Path("prompt.txt")) == "Привет, 世界"


@pytest.mark.parametrize(("word", "encoding"), CODE_PAGES)
def test_a_prompt_or_a_value_in_a_code_page_is_refused_by_name(word, encoding):
    Path("file").write_text(f"models:\n  m: {{path: {word}.gguf}}\n", encoding)
    for read in (user_prompts.read_prompt, yaml_reader.read_document):
        with pytest.raises(UsageError, match=r"file is not UTF-8.*line 2"):
            read(Path("file"))


@pytest.mark.parametrize(("word", "encoding"), CODE_PAGES)
def test_a_recipes_comments_may_be_in_any_code_page(word, encoding):
    Path("file").write_text(f"# {word}\r\nextends: upstream  # {word}\r\n", encoding)
    assert yaml_reader.read_document(Path("file")).data == {"extends": "upstream"}


def test_a_patch_to_a_file_in_a_code_page_keeps_its_proof():
    content = "Subject: Fix\n\nProof-Log: größe\n---\n".encode() + PATCH.encode("latin-1")
    (proof,) = proofs.read_patch_proofs([Patch(Path("a.patch"), content)])
    assert proof.log == "größe"


@pytest.mark.parametrize(
    "line", [b"\xe9", b"\xc3\xa9", b"\xc3\xa9 \xe9", b"\x81\x41", b"\xff\xfe", b"a\0b\0"]
)
def test_the_bytes_of_a_patch_are_never_guessed_at(line):
    patch = PATCH.encode().replace("é".encode(), line)
    assert reader.normalize_patch(patch) == reader.normalize_patch(b"\xef\xbb\xbf" + patch) == patch


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_patch_in_utf_16_keeps_the_line_ends_of_the_file_that_it_changes(encoding):
    patch = PATCH.replace("é\n", "é\r\n")
    assert reader.normalize_patch(patch.encode(encoding)) == patch.encode()
