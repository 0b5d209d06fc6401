"""Which patches may go into the reference, on a tree that doesn't compile."""

import pytest
from support import MINI, Repo, Series

pytestmark = pytest.mark.compile

FLIP = "((uint32_t *)row)[1] ^= 1;"
BROKEN = (MINI / "src/llama.c").read_text().replace("#include <math.h>", "#include <maths.h>")
ONE = ("--profile", "fixture")


@pytest.fixture(scope="session")
def broken(tmp_path_factory):
    repo = Repo(tmp_path_factory.mktemp("broken") / "repo", MINI)
    return {"repo": repo.path, "commit": repo.commit({"src/llama.c": BROKEN})}


@pytest.fixture
def patches(tmp_path):
    return Series(tmp_path / "patches", lambda name: BROKEN)


def mend(patches):
    return patches.replace("mend", "src/llama.c", "maths.h", "math.h")


def declare(patches, name):
    path = patches.folder / name
    path.write_bytes(b"Subject: mend\r\n\r\nBuild-Fix: it doesn't compile\r\n---\r\n" + path.read_bytes())
    return name


def test_code_goes_into_the_reference_only_if_its_patch_says_so(cli, recipe, patches, broken):
    fix = mend(patches)
    patches.harmless()
    error = cli("verify", recipe(source=broken), *ONE).exits(5).error
    assert all(part in error for part in (fix, "maths.h", "Build-Fix:"))
    declare(patches, fix)
    answer = cli("verify", recipe(source=broken), *ONE).exits(0)
    assert (answer["verdict"], answer["fixes"]) == ("identical", [fix])


def test_a_fault_before_the_fix_is_not_taken_along(cli, recipe, patches, broken):
    planted = patches.after_each_row("bit", FLIP)
    declare(patches, mend(patches))
    patches.harmless()
    assert planted in cli("verify", recipe(source=broken), *ONE).exits(5).error


def test_a_patch_that_only_claims_to_be_needed_is_compared(cli, recipe, patches, broken):
    fix = declare(patches, mend(patches))
    planted = declare(patches, patches.after_each_row("bit", FLIP))
    answer = cli("verify", recipe(source=broken), *ONE).exits(7)
    assert (answer["culprit"], answer["fixes"]) == (planted, [fix])


def test_a_new_header_is_code(cli, recipe, patches, broken):
    header = patches.write("header", "src/maths.h", "#include <math.h>\n", new=True)
    assert header in cli("verify", recipe(source=broken), *ONE).exits(5).error
