"""Whatever the input, each reader gives a result or one of our errors. The seeds are fixed."""

import struct
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import CHECKOUT, Repo, diff

from buildtool.errors import BuildtoolError
from buildtool.models import gguf_header
from buildtool.models.model_store import ModelFile
from buildtool.recipe import loading
from buildtool.recipe.schema import Pin
from buildtool.server import kernel_needs
from buildtool.server.profile import ServerProfile
from buildtool.source import diff as reader
from buildtool.source import diff_paths, fetch, series
from buildtool.source.gitstore import GitStore
from buildtool.source.merge import SourceBase
from buildtool.source.patches import Patch
from buildtool.verify.plan import preflight


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def damaged(sample, pieces):
    return with_insertions(sample, st.sampled_from(pieces) | st.binary(max_size=4))


@st.composite
def with_insertions(draw, sample, insertions):
    data = sample
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(data)))
        new = draw(insertions)
        data = data[:at] + new + data[at + draw(st.sampled_from([0, len(new), 9, len(data)])) :]
    return data


def text(value):
    return struct.pack("<Q", len(value)) + value


VALUES = [
    struct.pack("<II", 4, 64),
    struct.pack("<II", 4, 0),
    struct.pack("<If", 6, float("nan")),
    struct.pack("<I", 8) + text(b"dflash"),
    struct.pack("<IIQii", 9, 5, 2, 1, -9),
    struct.pack("<IIQ", 9, 8, 2) + text(b"a") + text(b"b"),
]
KEYS = [
    *(b"general.alignment", b"split.count", b"split.no", b"tokenizer.ggml.tokens", b"tokenizer.ggml.model"),
    *(b"dflash." + key for key in (b"target_layers", b"block_count", b"block_size", b"embedding_length")),
    *(
        b"dflash.attention." + key
        for key in (b"head_count", b"head_count_kv", b"key_length", b"kv_lora_rank")
    ),
]


def gguf(metadata):
    pairs = b"".join(
        text(key) + value for key, value in {b"general.architecture": VALUES[3], **metadata}.items()
    )
    tensor = text(b"fc.weight") + struct.pack("<IQQIQ", 2, 4, 2, 0, 0)
    return b"GGUF" + struct.pack("<IQQ", 3, 1, len(metadata) + 1) + pairs + tensor + bytes(96)


@seeded(600)
@given(
    st.dictionaries(st.sampled_from(KEYS), st.sampled_from(VALUES)).map(gguf)
    | damaged(
        gguf(dict(zip(KEYS[3:], VALUES[::-1], strict=False))),
        [b"\xff" * 8, bytes(8), b"\x09\0\0\0", b"\xff\xff\x3f"],
    )
)
def test_the_gguf_reader(data):
    Path("m.gguf").write_bytes(data)
    with suppress(BuildtoolError):
        model = ModelFile(gguf_header.read_header(Path("m.gguf")), "m.gguf")
        setup = ServerProfile("p", model, model, ("--spec-draft-n-max", "4"))
        assert kernel_needs.find_needed_kernels(setup).attention
        assert all(found.message for found in preflight.inspect_profile(setup, None))


LINES = "".join(f"line {n}\n" for n in range(20))
PATCH = (
    "diff --git a/f b/f\nindex 1234567..89abcde 100644\n"
    + diff("f", LINES, LINES.replace("line 2\n", "two\n").replace("line 17\n", ""))
    + diff("new", None, "x\n")
    + "diff --git a/g b/h\nsimilarity index 100%\nrename from g\nrename to h\n"
).encode()
PIECES = [
    b"\n",
    b"\r\n",
    b"@@ -1 +1 @@\n",
    b"--- ",
    b"+++ ",
    b'"',
    b"\\",
    b"../",
    b"/dev/null",
    b"\xff\xfe",
    b"\0",
    b"GIT binary patch\n",
]


@seeded(1000)
@given(damaged(PATCH, PIECES))
def test_the_patch_reader(data):
    with suppress(reader.DiffError):
        diffs = reader.parse_diffs(data)
        paths = diff_paths.locate_in_tree(diffs, {"f", "g"})
        assert not any(
            ".." in path.split("/") or path.startswith("/") for pair in paths for path in pair if path
        )
        assert diff_paths.render_for_git(diffs, paths).count(b"\ndiff --git") >= len(diffs) - 1


@pytest.fixture
def base(tmp_path):
    repo = Repo(tmp_path / "repo")
    commit = fetch.fetch_pin(
        GitStore(), Pin(repo=str(repo.path), commit=repo.commit({"f": LINES, "g": "g\n"})), None
    )
    return SourceBase(commit, commit)


@seeded(120)
@given(damaged(PATCH, PIECES))
def test_applying_a_damaged_patch(base, data):
    with suppress(BuildtoolError):
        applied = series.apply_series(GitStore(), base, [Patch(Path("p.patch"), data)])
        assert (applied.tree == applied.base_tree) == (applied.steps[0].status == "already-upstream")


RECIPE = (CHECKOUT / "recipes/ornith-4090.yaml").read_bytes()
WORDS = """
    schema extends source repo commit tag branch pr merge mirrors archive sha256 patches build arch cmake
    programs models path url hf fixture profiles target draft args env expect loader verify reference
    recipe binary variants log upstream 86 native ~ ~nobody ${X} ' -x / .. <<
""".split()  # noqa: SIM905
ANYTHING = st.recursive(
    st.none() | st.sampled_from(WORDS) | st.text(max_size=4) | st.just("x" * 5000),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2),
    max_leaves=5,
)
PLACES = """
    extends source source.repo source.merge source.mirrors source.archive patches build.arch build.cmake
    models models.m models.m.path profiles.p profiles.p.args profiles.p.env profiles.p.expect
    verify.reference verify.variants
""".split()  # noqa: SIM905


def planted(place, value):
    data = inner = {
        "source": {"branch": "main"},
        "models": {"m": {"fixture": "dense"}},
        "profiles": {"p": {"target": "m"}},
    }
    *above, key = place.split(".")
    for name in above:
        inner = inner.setdefault(name, {})
    inner[key] = value
    return yaml.safe_dump(data).encode()


@seeded(700)
@given(
    st.builds(planted, st.sampled_from(PLACES), ANYTHING)
    | damaged(
        RECIPE,
        [
            b"\t",
            b"\n",
            b": ",
            b"*draft",
            b"&a ",
            b"!!binary ",
            b"{",
            b"? ",
            b"<<: ",
            b"---\n",
            b"\xff\xfe",
            b"\xc2\x85",
        ],
    )
)
def test_the_recipe_loader(data):
    Path("r.yaml").write_bytes(data)
    with suppress(BuildtoolError):
        recipe = loading.load_recipe("r.yaml").recipe
        assert all(profile.target in recipe.models for profile in recipe.profiles.values())
