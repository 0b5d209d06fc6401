"""Thin sessions. Arguments after `--` go to the command: `nox -s build -- --arch 86`."""

from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests"]
nox.options.reuse_venv = "yes"

# Between them these use every dependency.
_FLOOR_TESTS = [
    "tests/interface/test_promises.py",
    "tests/interface/test_stored_files.py",
    "tests/models",
    "tests/recipe",
    "tests/release/test_update.py::test_the_timer_moves_the_service_to_a_newer_build",
    "tests/test_network.py",
    "tests/test_text.py",
    "tests/patching/test_layout.py",
]


def _install(session: nox.Session, extras: str = "") -> None:
    if session.venv_backend != "none":  # ./run has installed everything already
        session.install("--editable", f".{extras}")


def _buildtool(session: nox.Session, *words: str) -> None:
    _install(session)
    with session.chdir(session.invoked_from):
        session.run("buildtool", *words, *session.posargs)


@nox.session
def build(session: nox.Session) -> None:
    """Build, then smoke-test what this machine can run."""
    _buildtool(session, "build", "--smoke")


@nox.session
def smoke(session: nox.Session) -> None:
    """Load the models and generate."""
    _buildtool(session, "smoke")


@nox.session
def verify(session: nox.Session) -> None:
    """Compare the logits with the reference's."""
    _buildtool(session, "verify")


@nox.session
def bench(session: nox.Session) -> None:
    """Measure the build against its reference."""
    _buildtool(session, "bench")


@nox.session
def publish(session: nox.Session) -> None:
    """Build, verify and write the archive."""
    _buildtool(session, "publish")


def _pytest(session: nox.Session, tiers: str, *words: str) -> None:
    env = {"PYTHONDONTWRITEBYTECODE": None}  # or each of the tests' child processes compiles buildtool again
    session.run("pytest", "-m", tiers, *words, env=env)


def _test_on_every_core(session: nox.Session, tiers: str) -> None:
    _install(session, "[dev]")
    # With `worksteal`, neighbouring tests stay in one process, where they share their builds and archives.
    _pytest(session, tiers, "--numprocesses", "auto", "--dist", "worksteal", *session.posargs)


def _test_real_llama_cpp(session: nox.Session, tier: str) -> None:
    _install(session, "[dev]")
    if session.posargs:
        _pytest(session, tier, "--durations", "10", *session.posargs)
        return
    _pytest(
        session, f"{tier} and not alone", "--durations", "10", "--numprocesses", "auto", "--dist", "loadgroup"
    )
    _pytest(session, f"{tier} and alone", "--durations", "10")


@nox.session
def unit(session: nox.Session) -> None:
    """The tests that start no compiler and no server."""
    _test_on_every_core(session, "unit")


@nox.session
def tests(session: nox.Session) -> None:
    """The unit and compile tiers. In files that are named, the services tier runs too."""
    names_files = any(Path(word.partition("::")[0]).exists() for word in session.posargs if word)
    _test_on_every_core(session, "unit or compile or services" if names_files else "unit or compile")


@nox.session
def services(session: nox.Session) -> None:
    """The tests that need redis, a registry, systemd or the like."""
    _test_on_every_core(session, "services")


@nox.session(python="3.11", venv_backend="venv", reuse_venv=False)
def floors(session: nox.Session) -> None:
    """Some of the tests, on the lowest Python and dependencies that pyproject.toml allows."""
    project = nox.project.load_toml("pyproject.toml")["project"]
    lowest = [requirement.replace(">=", "==") for requirement in project["dependencies"]]
    for_tests = ["pytest", "pytest-xdist", "hypothesis", "jsonschema"]
    session.install("--no-compile", "--editable", ".", *lowest, *for_tests)
    session.run("pytest", "--numprocesses", "auto", *(session.posargs or _FLOOR_TESTS))


@nox.session
def e2e(session: nox.Session) -> None:
    """The tests that build real llama.cpp for the CPU."""
    _test_real_llama_cpp(session, "e2e")


@nox.session
def slow(session: nox.Session) -> None:
    """Every kill point, every damaged file, and further full builds. It takes over an hour."""
    _test_real_llama_cpp(session, "slow")


@nox.session
def lint(session: nox.Session) -> None:
    """Ruff on all code, and the layering of the packages."""
    _install(session, "[dev]")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache")


@nox.session
def types(session: nox.Session) -> None:
    """Mypy on the source."""
    _install(session, "[dev]")
    session.run("mypy", "--strict")


@nox.session
def edition(session: nox.Session) -> None:
    """Record a change to the shipped patches or pins, so that existing locks keep their trees."""
    _install(session)
    session.run("python", "scripts/record_edition.py")


@nox.session
def docs(session: nox.Session) -> None:
    """Write the manual's generated tables, and the recipe's JSON Schema."""
    _install(session)
    session.run("python", "scripts/generate_docs.py")
