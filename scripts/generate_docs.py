"""Writes the parts of the manual that have their source in the code.

Run it as `./run docs` after changing an option, a key of a recipe, an exit code, a fixture or a limit.
A page gets the section NAME between the lines `<!-- generated: NAME -->` and `<!-- end generated -->`.
"""

import inspect
import re
import typing
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from buildtool import errors
from buildtool.adopt import branch_choice, launch_files, shell_interpreter
from buildtool.bench import arms
from buildtool.builder.cache.config import UserConfig
from buildtool.cli import help_pages, main
from buildtool.models import gguf_header, gguf_values
from buildtool.models.fixtures.shapes import SHAPES
from buildtool.recipe import editor_schema, yaml_reader
from buildtool.recipe.schema import Pin, Recipe
from buildtool.release import stored_formats
from buildtool.release.archives import tarballs
from buildtool.source import patches, source_archive, user_checkout
from buildtool.verify.cases import user_prompts
from buildtool.verify.plan import feature_checks, host_checks, size_checks
from buildtool.workflows.schema import render_recipe_schema

DOCS = Path(__file__).resolve().parent.parent / "docs"
GENERATED_SECTION = re.compile(r"<!-- generated: (\S+) -->\n.*?<!-- end generated -->", re.DOTALL)


def format_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table."""
    lines = []
    for row in (headings, ["---"] * len(headings), *rows):
        cells = [str(cell).replace("|", "\\|") for cell in row]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def join_as_code(words: Iterable[object]) -> str:
    """Return the words as code, with commas between them."""
    return ", ".join(f"`{word}`" for word in words)


class OptionRow(NamedTuple):
    """An option as the manual shows it. Commands share an option if they have equal rows."""

    flag: str
    usage: str
    meaning: str


def describe_option(option: click.Option, context: click.Context) -> OptionRow:
    """Return an option's row, from what --help says of it."""
    usage = ", ".join(option.opts)
    if not option.is_flag:
        placeholder = option.make_metavar(context)
        usage += " " + re.sub(r"^(INTEGER|FLOAT)( RANGE)?$", "N", placeholder)
    meaning = " ".join((option.help or "").split())
    if option.show_default:
        meaning += f" [default: {option.default}]"
    if option.required:
        meaning += " It is required."
    meaning = re.sub(r"\[(default[^:]*): (.*)\]", r"(\1: \2)", meaning)
    return OptionRow(option.opts[0], f"`{usage}`", meaning.replace("*", "\\*"))


def list_options(context: click.Context) -> list[OptionRow]:
    """Return the rows of a command's options."""
    options = [parameter for parameter in context.command.params if isinstance(parameter, click.Option)]
    return [describe_option(option, context) for option in options if not option.hidden]


def walk_commands(parent: click.Context, names: Iterable[str]) -> Iterator[click.Context]:
    """Yield a context for each named command of a group. A group such as `patch` gives its own commands."""
    assert isinstance(parent.command, click.Group)
    for name in names:
        command = parent.command.get_command(parent, name)
        assert command
        context = click.Context(command, parent, name)
        if isinstance(command, click.Group):
            yield from walk_commands(context, command.commands)
        else:
            yield context


def find_shared_options(contexts: Iterable[click.Context]) -> list[OptionRow]:
    """Return the options that several commands share. A flag that has several meanings gets its most common one."""
    counts: Counter[OptionRow] = Counter()
    for context in contexts:
        counts.update(list_options(context))
    shared_by_flag: dict[str, OptionRow] = {}
    for row, count in counts.most_common():
        if count > 1:
            shared_by_flag.setdefault(row.flag, row)
    return sorted(shared_by_flag.values())


def format_options(rows: Iterable[OptionRow]) -> str:
    """Return a table of options."""
    return format_table(("option", "meaning"), [(row.usage, row.meaning) for row in rows])


def describe_command(context: click.Context, shared_options: Sequence[OptionRow]) -> Iterator[str]:
    """Yield the paragraphs about one command."""
    command = context.command
    arguments = [piece for piece in command.collect_usage_pieces(context) if piece != "[OPTIONS]"]
    yield f"### `{' '.join([context.command_path.removeprefix('buildtool '), *arguments])}`"
    yield " ".join(inspect.cleandoc(command.help or "").split())

    rows = list_options(context)
    own_rows = [row for row in rows if row not in shared_options]
    shared_flags = [row.flag for row in rows if row in shared_options]
    if own_rows:
        yield format_options(own_rows)
    if shared_flags:
        yield f"[Shared options](#shared-options): {join_as_code(shared_flags)}"


def render_commands() -> str:
    """Return every command with its options, by job, and then the shared options."""
    root = click.Context(main._root, info_name="buildtool")
    shared_options = find_shared_options(walk_commands(root, main._root.list_commands(root)))
    paragraphs = []
    for job, names in help_pages.COMMANDS_BY_JOB.items():
        paragraphs.append(f"## {job}")
        for context in walk_commands(root, names):
            paragraphs += describe_command(context, shared_options)
    paragraphs += ["## Shared options", format_options(shared_options)]
    return "\n\n".join(paragraphs)


def walk_annotation(annotation: object) -> Iterator[object]:
    """Yield a type, and every type inside it."""
    yield annotation
    for argument in typing.get_args(annotation):
        yield from walk_annotation(argument)


def find_section(field: FieldInfo) -> type[BaseModel] | None:
    """Return the section that a key holds, alone or in a list or a map, or None if it holds plain values."""
    for part in walk_annotation(field.annotation):
        if isinstance(part, type) and issubclass(part, BaseModel):
            return part
    return None


def describe_key(name: str, field: FieldInfo) -> tuple[str, str]:
    """Return a key's row: its description, with its choices and its default if the field has any."""
    if not field.description:
        raise ValueError(f"The key {name} needs a description.")
    remarks = []
    for part in walk_annotation(field.annotation):
        if typing.get_origin(part) is Literal:
            remarks.append(f"one of {join_as_code(typing.get_args(part))}")
    # A description gives the default itself where the stored value isn't what a user would write.
    if "default is" not in field.description:
        default = field.default
        if isinstance(default, bool):
            remarks.append(f"default: `{str(default).lower()}`")
        elif isinstance(default, str | int):
            remarks.append(f"default: `{default}`")
        elif isinstance(default, tuple) and default:
            remarks.append(f"default: {join_as_code(default)}")
    if not remarks:
        return f"`{name}`", field.description
    return f"`{name}`", f"{field.description} ({'; '.join(remarks)})"


def list_keys(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the rows of a section's keys, and of the keys inside those."""
    for name, field in section.model_fields.items():
        key = prefix + (field.alias or name)
        yield describe_key(key, field)
        inner_section = find_section(field)
        # An entry of source.merge has the keys that source itself has listed.
        if inner_section and inner_section is not Pin:
            is_list = typing.get_origin(field.annotation) is tuple
            yield from list_keys(inner_section, f"{key}[]." if is_list else f"{key}.")


def render_recipe_keys() -> str:
    """Return a table of a recipe's plain keys, and one for each of its sections."""
    plain_rows = [("`extends`", editor_schema.EXTENDS_DESCRIPTION)]
    paragraphs = []
    for name, field in Recipe.model_fields.items():
        section = find_section(field)
        if section is None:
            plain_rows.append(describe_key(field.alias or name, field))
        else:
            table = format_table(("key", "meaning"), list_keys(section))
            paragraphs += [f"## {name}", str(field.description), table]
    return "\n\n".join([format_table(("key", "meaning"), plain_rows), *paragraphs])


def render_configuration_keys() -> str:
    """Return the table of the keys of config.yaml."""
    return format_table(("key", "meaning"), list_keys(UserConfig))


def render_exit_codes() -> str:
    """Return the table of exit codes, with the first sentence about each kind of error that has the code."""
    meanings = {0: ["The command is done, and every check held."], 1: ["buildtool has a bug."]}
    for error_class in errors.BuildtoolError.__subclasses__():
        if error_class.__module__ == errors.__name__:
            first_sentence = str(error_class.__doc__).split(". ")[0].removesuffix(".")
            meanings.setdefault(error_class.exit_code, []).append(f"{first_sentence}.")
    rows: list[tuple[object, str]] = [(code, " ".join(meanings[code])) for code in sorted(meanings)]
    rows.append(("128 + N", "The signal N stopped the command."))
    return format_table(("code", "meaning"), rows)


def render_fixtures() -> str:
    """Return the table of the kinds of fixture."""
    rows = []
    for kind, shape in SHAPES.items():
        rows.append((f"`{kind}`", shape.architecture, shape.quant, shape.layers, shape.hidden, shape.head))
    return format_table(("kind", "architecture", "quant", "layers", "width", "head size"), rows)


def render_added_profiles() -> str:
    """Return the tables of the profiles that `verify` adds for device code and for host code."""

    def format_models(target: str, draft: str | None) -> str:
        return join_as_code(filter(None, (target, draft)))

    thin_rows = []
    for thin_profile in size_checks.THIN_PROFILES:
        models = format_models(thin_profile.target, thin_profile.draft)
        names = ", ".join(scenario.name for scenario in thin_profile.extra_scenarios)
        thin_rows.append((f"`{thin_profile.name}`", models, f"`{thin_profile.own_args}`", names))

    host_rows = []
    for host_check in (size_checks.DEEP_HOST_CHECK, *host_checks.HOST_CHECKS):
        names = ", ".join(scenario.name for scenario in host_check.scenarios)
        host_rows.append((f"`{host_check.name}`", format_models(host_check.target, host_check.draft), names))
    for feature_check in feature_checks.FOR_HOST_CODE:
        names = ", ".join(scenario.name for scenario in feature_check.scenarios) or "none"
        models = format_models(feature_check.target, feature_check.draft)
        host_rows.append((f"`host-{feature_check.name}`", models, names))

    thin_table = format_table(("profile", "models", "flags", "extra scenarios"), thin_rows)
    host_table = format_table(("profile", "models", "scenarios"), host_rows)
    return f"{thin_table}\n\n{host_table}"


def format_bytes(size: int) -> str:
    """Return a size in the largest unit that divides it."""
    for unit, factor in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size % factor == 0:
            return f"{size // factor} {unit}"
    return f"{size:,} bytes"


def render_limits() -> str:
    """Return the table of the limits on input."""
    limits = {
        "recipe, lock or configuration": (
            f"{format_bytes(yaml_reader.MAX_BYTES)}, {yaml_reader.MAX_DEPTH} levels, and "
            f"{yaml_reader.MAX_VALUES:,} values with aliases expanded"
        ),
        "chain of `extends`": f"{yaml_reader.MAX_DEPTH} files",
        "launch file": (
            f"{format_bytes(launch_files.MAX_BYTES)}, {branch_choice._MAX_BRANCHES} branches and "
            f"{shell_interpreter._MAX_STEPS:,} commands"
        ),
        "checkout": f"{user_checkout.MOST_COMMITS:,} commits of your own",
        "patch": format_bytes(patches.MAX_BYTES),
        "prompt file": format_bytes(user_prompts.MAX_PROMPT_BYTES),
        "sweep": f"{arms.MAX_POINTS} combinations",
        "source archive": (
            f"{format_bytes(source_archive.MAX_BYTES)} packed or unpacked, and {source_archive.MAX_FILES:,} files"
        ),
        "published archive": (
            f"{format_bytes(tarballs.MAX_BYTES)} packed or unpacked, and {tarballs.MAX_ENTRIES:,} files"
        ),
        "manifest or index": format_bytes(stored_formats.MAX_DOCUMENT_BYTES),
        "GGUF shard": (
            f"{gguf_header._MAX_ENTRIES:,} tensors and as many keys, {gguf_values._MAX_ARRAY_ITEMS:,} items in an "
            f"array, {format_bytes(gguf_values._MAX_STRING_BYTES)} in a string or an array of strings, and "
            f"{format_bytes(gguf_values._MAX_KEPT_STRING_BYTES)} in a name"
        ),
    }
    return format_table(("input", "limit"), limits.items())


RENDERERS: dict[str, Callable[[], str]] = {
    "commands": render_commands,
    "recipe-keys": render_recipe_keys,
    "configuration-keys": render_configuration_keys,
    "exit-codes": render_exit_codes,
    "fixtures": render_fixtures,
    "added-profiles": render_added_profiles,
    "limits": render_limits,
}


def refresh_page(text: str) -> str:
    """Return a page with each of its generated sections made anew."""

    def render_section(match: re.Match[str]) -> str:
        name = match[1]
        return f"<!-- generated: {name} -->\n\n{RENDERERS[name]()}\n\n<!-- end generated -->"

    return GENERATED_SECTION.sub(render_section, text)


def find_stale_files(folder: Path = DOCS) -> dict[Path, str]:
    """Return each file of the manual that no longer matches the code, with the text that it should have."""
    texts = {page: refresh_page(page.read_text()) for page in sorted(folder.glob("*.md"))}
    texts[folder / editor_schema.FILE_NAME] = render_recipe_schema() + "\n"
    return {path: text for path, text in texts.items() if path.read_text() != text}


if __name__ == "__main__":
    for stale_path, fresh_text in find_stale_files().items():
        stale_path.write_text(fresh_text)
        print(f"Wrote {stale_path}.")
