"""Tours of every command, and what a program may rely on in the answers.

`record.py` takes them with a release, and `test_promises.py` with today's code.
"""

import json
import shutil
import subprocess
from pathlib import Path

import click
import pytest
import usermanager
from support import BUILDTOOL, MINI, Repo, Series, diff, free_port, write_recipe

# Its first lines run in every decode, and its last never does, so that answers list a missed line too.
HARMLESS = "volatile int mark = {};\nif (!mark)\n    abort();"
FLIP = "if (state % 16 == 0) row[best + 1] += 0.06f;"
FLIP_BY_SWITCH = f'volatile int is_on = !!getenv("SWITCH");\nif (is_on) {{ {FLIP} }}'
ONE_SMALL_PROFILE = {"models": {"small": {"fixture": "draft"}}, "profiles": {"chat": {"target": "small"}}}
TUNING = ("--raw", "--depth", 600, "--tokens", 4, "--rounds", 1, "--sweep", "ub=16,32")
BRIEF_BENCH = {"bench": {"rounds": 3, "tokens": 4, "max_slowdown": 0.99}}
VARIABLES = "command binary args host port env secrets name aliases run_as distro url folder files manifest"
VARIABLES += " base_image packages writable gpu_guard has_secret_args"
FILTERS = (
    "systemd systemd_exec llama_swap dockerfile docker_mount docker_writable_mount shell powershell json"
)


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
    """A source whose commits never change, with one pull request and one patch."""
    repo = Repo(folder / "notes")
    first = repo.commit({"notes.txt": "one\n"})
    repo.pull(1, first, [{"pull.txt": "first\n"}])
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


class Steps:
    """Runs commands, and keeps each one's exit code and JSON under a title."""

    def __init__(self, run):
        self.run = run
        self.answers = {}

    def __call__(self, title, *words):
        self.answers[title] = self.run(*words)
        return self.answers[title][1]


def main_tour(step, folder):
    """Run every command that needs no other program, in `folder`. Returns the files that were stored."""
    repo = Repo(folder / "mini", MINI)
    run = step.run
    more = {"verify": {"variants": [{"A": "1"}]}, "bench": {"max_slowdown": 0.99}}
    good = mini_recipe(folder, repo, "good", HARMLESS.format(1), **more)
    newer = mini_recipe(folder, repo, "newer", HARMLESS.format(2))
    bad = mini_recipe(folder, repo, "bad", FLIP)
    broken = mini_recipe(folder, repo, "broken", "int x = ;")
    step("init", "init", "project", "--workflow", "--arch", "86")
    (folder / "start.sh").write_text("export OTHER=$(date)\nllama-server -m model.gguf -c 4096 | tee log\n")
    step("init --from", "init", "adopted", "--from", "start.sh", "--arch", "86")
    step("doctor", "doctor", good)
    target = step("fixture", "fixture", "dense")["path"]
    step("inspect", "inspect", target, "--draft", run("fixture", "dflash2")[1]["path"])
    step("plan", "plan", good)
    step("lock", "lock", good)
    step("patch check", "patch", "check", good, "--locked")
    step("build", "build", good, "--smoke")
    step("smoke", "smoke", good)
    step("smoke that fails", "smoke", good, "--target", target, "--", "--no-such-flag")
    step("verify", "verify", good, "--save", "report.json")
    step("verify that differs", "verify", bad)
    step("verify that is inconclusive", "verify", good, "--target", target, "--", "--spec-type", "ngram-mod")
    brief = ("--profile", "fixture-draft", "--prompt", "realistic", "--raw", "--tokens", 8, "--rounds", 3)
    step("bench", "bench", good, *brief, "--save", "bench.json")
    step("tune", "tune", tunable_recipe(folder, repo), *TUNING, "--write")
    stored_builds = step("list", "list")["builds"]
    measured_keys = [build["key"] for build in stored_builds if build["bench"]]
    step("compare", "compare", *measured_keys)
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
        "report.json": folder / "report.json",
    }
    step("rollback", "rollback", "--prefix", "opt")
    step("serve", "serve", "--prefix", "opt", "--print", "--env", "A=1")
    step.answers["template variables"] = 0, template_variables(step, folder)
    following = mini_recipe(folder, repo, "following", HARMLESS.format(1), **ONE_SMALL_PROFILE, **BRIEF_BENCH)
    repo.commit({"server/main.c": (MINI / "server/main.c").read_text() + "int added_upstream;\n"})
    step("follow", "follow", following, "--quick", "--write")
    step("follow with nothing new", "follow", following)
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
    return stored


def publish_small(run, folder, repo, title, code, *words):
    """Publish a recipe with one small profile and one patch. Every such recipe has the same name."""
    recipe = mini_recipe(folder / title, repo, "small", code, **ONE_SMALL_PROFILE)
    return run("publish", recipe, "--quick", *words)


def registry_tour(step, folder, place, base_image):
    """Publish an image to the `oci://` address `place`, and install from there."""
    repo = Repo(folder / "mini", MINI)
    destination = ("--to", place, "--base-image", base_image)
    step.answers["publish to oci://"] = publish_small(
        step.run, folder, repo, "first", HARMLESS.format(1), *destination
    )
    step("install from oci://", "install", place, "--prefix", "opt")
    step("publish --from oci://", "publish", "--from", place, "--to", "mirror")


def service_tour(step, folder):
    """Update a service under a real systemd, to a good build and then to one that can't generate."""
    repo = Repo(folder / "mini", MINI)

    def publish(title, code):
        assert publish_small(step.run, folder, repo, title, code, "--to", "site")[0] == 0

    def update(title):
        step(title, "update", "site", "--prefix", "opt")

    publish("first", HARMLESS.format(1))
    step.run("install", "site", "--prefix", "opt")
    options = ("--kind", "systemd", "--port", free_port(), "--update-from", "site")
    step("deploy --update-from", "deploy", "--prefix", "opt", *options)
    with pytest.MonkeyPatch.context() as monkeypatch, usermanager.manager(folder / "deploy", monkeypatch):
        usermanager.systemctl("start", usermanager.SERVICE)
        update("update with nothing newer")
        publish("second", HARMLESS.format(2))
        update("update")
        # The fault depends on a file, so the build passes its checks and then fails as a service.
        publish(
            "third", f'volatile int is_faulty = !access("{folder}/fault", F_OK);\nif (is_faulty) abort();'
        )
        (folder / "fault").touch()
        update("update that is rolled back")
        update("update that is held")


def tunable_recipe(folder, repo):
    """Write a recipe whose server is slow with its own `-ub 16`, so that `tune` always has a winner to confirm."""
    series = Series(folder / "patches-tunable")
    slow_if_16 = 'for (int i = 1; i < argc; i++) if (!strcmp(argv[i], "16")) setenv("IS_SLOW", "1", 1);'
    series.insert("flags", "server/main.c", "/* before loading */", slow_if_16)
    series.insert(
        "delay", "server/main.c", "/* before each request */", 'if (getenv("IS_SLOW")) usleep(300000);'
    )
    return write_recipe(
        folder / "tunable.yaml",
        source={"repo": repo.path, "commit": repo.first},
        patches=[series.folder],
        build={"arch": "cpu"},
        models={"small": {"fixture": "draft"}},
        profiles={"chat": {"target": "small", "args": "-c 2048 -ub 16"}},
    )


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
