"""What `--help` says beyond each command's own options: the commands by job, and examples."""

import inspect

import click

COMMANDS_BY_JOB = {
    "Start here": ("try", "deploy", "verify"),
    "Set up a recipe": ("init", "doctor", "inspect", "plan", "lock"),
    "Build and check": ("build", "smoke", "list", "compare"),
    "Measure and tune": ("bench", "tune"),
    "Keep patches working": ("patch", "follow", "bisect"),
    "Publish and serve": ("serve", "publish", "install", "update", "rollback"),
    "Other": ("fixture", "schema", "gc"),
}

# Each example is the words after the command's name, and what they do.
EXAMPLES = {
    "try": {
        "start.sh": "Try a faster build of the server that a script starts.",
        "llama.service --pause llama --dir fast": "The same for a service that fills the card.",
    },
    "deploy": {
        "--now": "Make ./recipe.yaml a running service.",
        "--now --replace llama": "The same, in place of your own llama.service.",
        "--kind compose --port 8080": "Write a Compose file for it.",
    },
    "verify": {
        "": "Check ./recipe.yaml against its unpatched source.",
        "--worktree ~/llama.cpp --quick": "Check the changes in your checkout with a small plan.",
    },
    "init": {"fast --from start.sh": "Make fast/recipe.yaml from a launch script."},
    "doctor": {"": "See whether this machine can build and run the recipe."},
    "inspect": {"target.gguf --draft draft.gguf": "See whether a draft fits a model."},
    "plan": {"--verbose": "List the CMake options and every case."},
    "lock": {"--update": "Move the lock to where the recipe's branch or tag now stands."},
    "build": {"--arch 86,89 --smoke": "Build for an RTX 3090 and an RTX 4090."},
    "smoke": {"--target model.gguf -- -c 8192": "See whether the build serves a model with these flags."},
    "list": {"": "Show the stored builds."},
    "compare": {"upstream fastfork": "Show what differs between the newest builds of two recipes."},
    "bench": {
        "--save speed.html": "Measure the build beside its reference, and write a report.",
        "--sweep ub=128,512": "Compare two micro-batch sizes.",
    },
    "tune": {"--vram 23G --write": "Add the fastest settings that fit 23 GiB to the recipe."},
    "patch": {"edit": "Open the patches as commits in a git checkout."},
    "patch check": {"": "See whether the patches apply."},
    "patch edit": {"--dir work": "Make the checkout in the folder work."},
    "patch save": {"--dir work": "Turn the commits in that folder back into patches."},
    "patch rebase": {"--onto master": "Move the patches to the newest commit of master."},
    "patch import": {"fix.patch": "Add a patch to ./recipe.yaml."},
    "follow": {"--write": "Move the recipe to the newest upstream, if all checks pass."},
    "bisect": {"--bad master --slower": "Find the commit since the pin that cost speed."},
    "serve": {"--port 8080": "Run the recipe's server until Ctrl-C."},
    "publish": {"--to github:OWNER/REPO": "Publish a verified build as a GitHub release."},
    "install": {"artifacts": "Install the newest release in the folder artifacts."},
    "update": {"github:OWNER/REPO": "Move the service to the newest verified release there."},
    "rollback": {"": "Go back to the release before."},
    "fixture": {"--like model.gguf": "Generate a thin model with the shapes of a real one."},
    "schema": {"": "Print the schema, for an editor."},
    "gc": {"--max-size 50G --dry-run": "See what would be deleted to get down to 50 GiB."},
}


def add_examples(command: click.Command, path: str) -> None:
    """Give a command and its subcommands their examples, and a summary that click doesn't cut short.

    `path` is the command's name as it is typed, such as `patch edit`.
    """
    first_paragraph = inspect.cleandoc(command.help or "").partition("\n\n")[0]
    command.short_help = " ".join(first_paragraph.split())
    # Click leaves a paragraph that starts with \b as it is.
    paragraphs = []
    for words, purpose in EXAMPLES[path].items():
        paragraphs.append(f"\b\n  # {purpose}\n  buildtool {path} {words}".rstrip())
    heading = "Examples:" if len(paragraphs) > 1 else "Example:"
    command.epilog = "\n\n".join([heading, *paragraphs])
    if isinstance(command, click.Group):
        for name, subcommand in command.commands.items():
            add_examples(subcommand, f"{path} {name}")


def write_commands_by_job(group: click.Group, context: click.Context, formatter: click.HelpFormatter) -> None:
    """Write a section for each job, with the summary of each of its commands."""
    name_width = max(map(len, group.list_commands(context)))
    for job, names in COMMANDS_BY_JOB.items():
        rows = []
        for name in names:
            command = group.get_command(context, name)
            assert command and command.short_help
            rows.append((name.ljust(name_width), command.short_help))
        with formatter.section(job):
            formatter.write_dl(rows)
