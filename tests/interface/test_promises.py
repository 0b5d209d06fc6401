"""The commands, flags, exit codes, JSON keys and template variables of each release keep working.

The files in `released` are never edited. A promise that is broken on purpose is listed in `BROKEN_ON_PURPOSE`.
"""

import json

import pytest
from interface import tour
from interface.releases import RELEASES, recorded, recorded_json
from support import CHECKOUT

# The start of a line that a test below reports, and the words of its upgrade step in CHANGELOG.md. For example:
#     "verify: lost .cases[].depth": "`cases` no longer has `depth`",
BROKEN_ON_PURPOSE = {
    "manifest.json: lost .evidence[].settings.budget": "no `budget` in its settings",
    "verify that is inconclusive: lost .results[].variant.A": "`verify` stops at the first case that fails",
    "verify that is inconclusive: lost .results[].cases[].variant.A": "`results` may lack later profiles",
}


def unexcused(broken_promises):
    return sorted({line for line in broken_promises if not line.startswith(tuple(BROKEN_ON_PURPOSE))})


def broken_keys(title, old_keys, new_keys):
    """Report each JSON path that is gone or has another type. A null fits any type."""
    for path, old_types in old_keys.items():
        if path.endswith(".warnings[]"):  # whether a benchmark has any depends on the machine's load
            continue
        if path not in new_keys:
            yield f"{title}: lost {path}"
        elif old_types and not set(new_keys[path]) <= set(old_types):
            yield f"{title}: changed the type of {path}"


def broken_answers(step, name):
    """Report how the answers of a tour differ from those in the file `name` of each release that has it."""
    paths = [recorded(release, name) for release in RELEASES if recorded(release, name).exists()]
    assert paths
    for path in paths:
        for title, old_answer in json.loads(path.read_text()).items():
            code, data = step.answers[title]
            if code != old_answer["exit"]:
                yield f"{title}: exits {code} in place of {old_answer['exit']}: {data.get('error')}"
            else:
                yield from broken_keys(title, old_answer["keys"], tour.keys(data))


@pytest.fixture
def step(cli, no_gpu):
    def run(*words):
        answer = cli(*words)
        return answer.code, answer.data

    return tour.Steps(run)


def test_each_broken_promise_has_an_upgrade_step():
    changelog = " ".join((CHECKOUT / "CHANGELOG.md").read_text().split())
    assert [words for words in BROKEN_ON_PURPOSE.values() if words not in changelog] == []


@pytest.mark.parametrize("release", RELEASES)
def test_commands_and_flags(release):
    commands = tour.commands()
    broken = []
    for name, facts in recorded_json(release, "commands.json").items():
        broken += [f"{name}: lost {fact}" for fact in facts if fact not in commands.get(name, ())]
    assert unexcused(broken) == []


def test_exit_codes_json_keys_and_template_variables(step, fresh_home, tmp_path):
    stored_files = tour.main_tour(step, tmp_path)
    broken = list(broken_answers(step, "answers.json"))
    for name, path in stored_files.items():
        new_keys = tour.keys(json.loads(path.read_text()))
        for release in RELEASES:
            if recorded(release, name).exists():
                broken += broken_keys(name, tour.keys(recorded_json(release, name)), new_keys)
    assert unexcused(broken) == []


def test_the_answers_for_a_registry(step, repository, base, tmp_path):
    tour.registry_tour(step, tmp_path, repository, base)
    assert unexcused(broken_answers(step, "answers-registry.json")) == []


def test_the_answers_of_update(step, tmp_path):
    tour.service_tour(step, tmp_path)
    statuses = [data["status"] for title, (_, data) in step.answers.items() if title.startswith("update")]
    assert statuses == ["current", "updated", "rolled-back", "held"]
    assert unexcused(broken_answers(step, "answers-service.json")) == []
