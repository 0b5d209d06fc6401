"""The manual matches the code, and its links lead somewhere."""

import importlib.util
import re
import shlex
import shutil
from urllib.parse import unquote

import click
import pytest
import transcripts
from support import CHECKOUT

from buildtool.cli import main

DOCS = CHECKOUT / "docs"
PAGES = [*sorted(CHECKOUT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def generator():
    spec = importlib.util.spec_from_file_location("generate_docs", CHECKOUT / "scripts/generate_docs.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def list_anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_links(page):
    """Return the file and the anchor of each link of a page that stays inside the project."""
    links = []
    for address in re.findall(r"\]\(([^)\s]+)\)", read_prose(page)):
        if "://" not in address:
            path, _, anchor = unquote(address).partition("#")
            links.append(((page.parent / path).resolve() if path else page, anchor))
    return links


def find_broken_links(page):
    broken_links = []
    for path, anchor in list_links(page):
        if not path.exists() or (anchor and anchor not in list_anchors(path)):
            broken_links.append(f"{path.name}#{anchor}")
    return broken_links


def test_the_generated_parts_are_up_to_date(generator):
    assert [path.name for path in generator.find_stale_files()] == [], "Run `./run docs`."


def test_each_generated_section_is_on_one_page(generator):
    names = []
    for page in DOCS.glob("*.md"):
        names += generator.GENERATED_SECTION.findall(page.read_text())
    assert sorted(names) == sorted(generator.RENDERERS)


def test_a_change_to_the_code_makes_its_page_stale(generator, tmp_path, monkeypatch):
    for name in ("troubleshooting.md", "recipe.schema.json"):
        shutil.copy(DOCS / name, tmp_path)
    monkeypatch.setattr(generator.arms, "MAX_POINTS", 4321)
    assert "| 4321 combinations |" in generator.find_stale_files(tmp_path)[tmp_path / "troubleshooting.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_links_and_anchors_exist(page):
    assert find_broken_links(page) == []


def test_a_missing_page_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# What `it` doesn't do\n[a](#what-it-doesnt-do) [b](#comment) [c](gone.md)\n```\n# comment\n```\n"
    )
    assert find_broken_links(page) == ["page.md#comment", "gone.md#"]


def parse_command_line(line):
    """Parse a line of an example as buildtool does, without running the command."""
    words = shlex.split(line.split(" | ")[0], comments=True)[1:]
    own_words, _ = main._split_off_server_flags(words)
    arguments = [word for word in own_words if word not in ("--json", "--verbose", "--debug")]
    command = main._root
    while isinstance(command, click.Group):
        command = command.get_command(click.Context(command), arguments[0])
        assert command, line
        arguments = arguments[1:]
    command.make_context(line, arguments)


def test_the_examples_use_only_commands_and_options_that_exist():
    lines = []
    for page in (transcripts.README, *DOCS.rglob("*.md")):
        for block in CODE_BLOCK.findall(page.read_text().replace("\\\n", "")):
            prompt = r"\$ " if block.startswith("```console") else ""
            lines += re.findall(rf"^{prompt}(buildtool .*)", block, re.MULTILINE)
    assert lines
    for line in lines:
        parse_command_line(line)
    with pytest.raises(click.NoSuchOption):
        parse_command_line("buildtool patch rebase --unto master")


def test_a_shown_session_may_differ_in_its_figures_but_not_in_its_words_or_order():
    shown_lines = ["identical: 953 rows … f5e6915c2", "…", "Wrote a.html"]
    verdict = "identical: 1,200 rows compared with 0c1e57098\n"
    assert transcripts.find_missing_line(shown_lines, f"{verdict}More\nWrote a.html\n") is None
    assert transcripts.find_missing_line(shown_lines, f"Wrote a.html\n{verdict}") == "Wrote a.html"
    assert (
        transcripts.find_missing_line(shown_lines, verdict.replace("identical", "differs")) == shown_lines[0]
    )


def test_the_readme_links_to_every_page():
    linked_paths = {path for path, _ in list_links(CHECKOUT / "README.md")}
    assert [page.name for page in DOCS.glob("*.md") if page.resolve() not in linked_paths] == []


def test_the_pages_that_messages_and_comments_name_exist():
    names = set()
    for pattern in (
        "buildtool/**/*.py",
        "buildtool/templates/*",
        "benchmarks/*.*",
        "recipes/*",
        "scripts/*.py",
    ):
        for path in CHECKOUT.glob(pattern):
            names.update(re.findall(r"(?<![\w/])docs/([\w/-]+\.md)", path.read_text()))
    assert names
    assert [name for name in names if not (DOCS / name).exists()] == []


def test_every_shipped_recipe_and_patch_is_described():
    recipes_page = (DOCS / "recipes.md").read_text()
    assert [
        path.name for path in CHECKOUT.glob("recipes/*.yaml") if f"`{path.stem}`" not in recipes_page
    ] == []
    patches_page = (DOCS / "patches.md").read_text()
    numbers = re.findall(r"\d{4}", " ".join(re.findall(r"^\| ([\d, ]+) \|", patches_page, re.MULTILINE)))
    # The set `ik` is a fork's build fix, which forks.md describes.
    shipped_patches = [path for path in CHECKOUT.glob("patches/*/*.patch") if path.parent.name != "ik"]
    assert sorted(numbers) == sorted(path.name[:4] for path in shipped_patches)
