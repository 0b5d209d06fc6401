"""A tour of every command, and what a program may rely on in the answers.

With 51f2d25 on PYTHONPATH, `python tests/interface/tour.py FOLDER` writes the files of `released`,
all but the configuration, which only users write.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).parent.parent))
from support import BUILDTOOL, MINI, Repo, Series, diff, write_recipe

HARMLESS = "if (!getpid())\nreturn {};"
FLIP = "if (state % 16 == 0) row[best + 1] += 0.06f;"
VARIABLES = "command binary args host port env secrets name aliases run_as distro url folder files manifest"
VARIABLES += " base_image packages"
FILTERS = "systemd systemd_exec llama_swap dockerfile docker_mount shell powershell json"


def call(*words, env=None):
    """Run a command in a process of its own, and give its exit code and its JSON."""
    done = subprocess.run([*BUILDTOOL, "--json", *map(str, words)], capture_output=True, text=True, env=env)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def commands():
    """Each command's arguments and flags: whether a flag takes a value, may be repeated, and its choices."""
    from buildtool.cli import main

    def describe(group, prefix):
        context = click.Context(group)
        for name in group.list_commands(context):
            command = group.get_command(context, name)
            if isinstance(command, click.Group):
                yield from describe(command, f"{name} ")
                continue
            facts = []
            arguments = [each for each in command.params if isinstance(each, click.Argument)]
            for place, argument in enumerate(arguments):
                facts.append(f"argument {place}")
                facts += [f"argument {place} optional"] * (not argument.required)
            for option in (each for each in command.params if isinstance(each, click.Option)):
                for flag in option.opts:
                    facts.append(flag if option.is_flag else f"{flag} VALUE")
                    facts += [f"{flag} repeated"] * option.multiple
                    facts += [f"{flag} optional"] * (not option.required)
                    facts += [f"{flag} {choice}" for choice in getattr(option.type, "choices", ())]
            yield prefix + name, sorted(facts)

    (root,) = (value for value in vars(main).values() if isinstance(value, click.Group))
    return dict(describe(root, ""))


def keys(value, path="", found=None):
    """The JSON types at each path of a value. The keys of CMake's options are not ours, so they are left out."""
    found = {} if found is None else found
    kind = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
    found[path] = sorted({*found.get(path, ()), *filter(None, [kind.get(type(value))])})
    if isinstance(value, list):
        for item in value:
            keys(item, f"{path}[]", found)
    elif isinstance(value, dict) and not path.endswith(".options"):
        for key, item in value.items():
            keys(item, f"{path}.{key}", found)
    return found


def notes_repo(folder):
    """A source whose commit never changes, with one patch."""
    repo = Repo(folder / "notes")
    repo.commit({"notes.txt": "one\n"})
    (folder / "one.patch").write_text(diff("notes.txt", "one\n", "one\ntwo\n"))
    return repo


def mini_recipe(folder, repo, name, code, **more):
    series = Series(folder / f"patches-{name}", lambda name: (repo.path / name).read_text())
    path = series.folder / series.after_each_row(name, code)
    path.write_text(f"Proof-Log: print_info\n\n{path.read_text()}")
    source = {"repo": repo.path, "commit": repo.first}
    return write_recipe(
        folder / f"{name}.yaml", source=source, patches=[series.folder], build={"arch": "cpu"}, **more
    )


def tour(run, folder):
    """Run every command in `folder`. Gives each step's exit code and JSON, and the files that were stored."""
    repo, answers = Repo(folder / "mini", MINI), {}

    def step(title, *words):
        answers[title] = run(*words)
        return answers[title][1]

    more = {"verify": {"variants": [{"A": "1"}]}, "bench": {"max_slowdown": 0.99}}
    good = mini_recipe(folder, repo, "good", HARMLESS.format(1), **more)
    newer = mini_recipe(folder, repo, "newer", HARMLESS.format(2))
    bad = mini_recipe(folder, repo, "bad", FLIP)
    broken = mini_recipe(folder, repo, "broken", "int x = ;")
    step("init", "init", "project", "--workflow", "--arch", "86")
    step("doctor", "doctor", good)
    target = step("fixture", "fixture", "dense")["path"]
    step("inspect", "inspect", target, "--draft", run("fixture", "dflash2")[1]["path"])
    step("plan", "plan", good)
    step("lock", "lock", good)
    step("patch check", "patch", "check", good, "--locked")
    step("build", "build", good, "--smoke")
    step("smoke", "smoke", good)
    step("smoke that fails", "smoke", good, "--target", target, "--", "--no-such-flag")
    step("verify", "verify", good)
    step("verify that differs", "verify", bad)
    step("verify that is inconclusive", "verify", good, "--target", target, "--", "--spec-type", "ngram-mod")
    brief = ("--profile", "fixture-draft", "--prompt", "realistic", "--raw", "--tokens", 8, "--rounds", 3)
    step("bench", "bench", good, *brief, "--save", "bench.json")
    artifact = step("publish", "publish", good, "--to", "site")["artifacts"][0]
    step("publish that is refused", "publish", bad, "--to", "site")
    step("publish --from", "publish", "--from", "site", "--to", "mirror")
    step(
        "verify --attach", "verify", artifact["path"], "--reference", unpatched(run, folder, repo), "--attach"
    )
    step("install", "install", "site", "--prefix", "opt")
    step("install again", "install", run("publish", newer)[1]["artifacts"][0]["path"], "--prefix", "opt")
    stored = {
        "manifest.json": Path(artifact["manifest"]),
        "index.json": folder / "site/index.json",
        "install.json": Path(shutil.copy(folder / "opt/install.json", folder)),
        "bench.json": folder / "bench.json",
    }
    step("rollback", "rollback", "--prefix", "opt")
    step("serve", "serve", "--prefix", "opt", "--print", "--env", "A=1")
    answers["template variables"] = 0, template_variables(step, folder)
    later = repo.commit({"src/llama.c": (MINI / "src/llama.c").read_text().replace("4.05f", "4.06f")})
    step("bisect", "bisect", good, "--bad", later, "--profile", "fixture")
    step("patch edit", "patch", "edit", newer)
    step("patch save", "patch", "save", newer)
    step("patch rebase", "patch", "rebase", newer, "--onto", later)
    licence = (MINI / "LICENSE").read_text()
    (folder / "more.patch").write_text(diff("LICENSE", licence, f"{licence}more\n"))
    step("patch import", "patch", "import", newer, "more.patch")
    step("gc", "gc", "--dry-run", "--max-size", 0)
    step("a usage error", "build", "missing.yaml")
    step("a missing source", "build", write_recipe(folder / "gone.yaml", source={"repo": folder, "tag": "x"}))
    (folder / "patches-bad/0002.patch").write_text(diff("LICENSE", "other\n", "text\n"))
    step("a patch that doesn't apply", "patch", "check", bad)
    step("a patch that doesn't compile", "build", broken)
    return answers, stored


def unpatched(run, folder, repo):
    source = {"repo": repo.path, "commit": repo.first}
    recipe = write_recipe(folder / "plain.yaml", source=source, build={"arch": "cpu"})
    return Path(run("build", recipe)[1]["builds"][0]["bin_dir"], "llama-server")


def template_variables(step, folder):
    """What a user's own template is given."""
    values = ", ".join(f'"{name}": {{{{ {name} | json }}}}' for name in VARIABLES.split())
    quoted = "".join(f'{{% set _ = "a b" | {name} %}}' for name in FILTERS.split())
    (folder / "templates").mkdir()
    (folder / "templates/Dockerfile.j2").write_text(f"{quoted}{{ {values} }}")
    step("deploy", "deploy", "--prefix", "opt", "--templates", "templates", "--env", "MY_TOKEN=x")
    return json.loads((folder / "deploy/Dockerfile").read_text())


def _write(out):
    from buildtool.build.kernels.selection import Selection
    from buildtool.checks import needs
    from buildtool.checks.subject import Setup

    from buildtool.models import files

    folder = Path(tempfile.mkdtemp())
    os.chdir(folder)
    os.environ["BUILDTOOL_HOME"] = str(folder / "home")
    answers, stored = tour(call, folder)
    notes_repo(folder)
    recipe = "schema: 1\nsource: {repo: ./notes, branch: main}\npatches: [one.patch]\n"
    (folder / "notes.yaml").write_text(recipe)
    call("lock", "notes.yaml")
    stored |= {name: folder / name for name in ("notes.yaml", "notes.lock")}
    for name, path in (stored | {"recipe.yaml": folder / "project/recipe.yaml"}).items():
        shutil.copy(path, out / name)
    kernels: Selection = needs.of(Setup("dense", files.named("fixture:dense")))
    written = {
        "kernels.json": kernels.to_json(),
        "commands.json": commands(),
        "answers.json": {
            title: {"exit": code, "keys": keys(data)} for title, (code, data) in answers.items()
        },
    }
    for name, value in written.items():
        (out / name).write_text(json.dumps(value, separators=(",", ":")).replace("],", "],\n") + "\n")


if __name__ == "__main__":
    _write(Path(sys.argv[1]).absolute())
