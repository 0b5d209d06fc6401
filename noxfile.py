"""Thin sessions. Arguments after `--` go to the command: `nox -s build -- --arch 86`."""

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


@nox.session
def tests(session: nox.Session) -> None:
    """The quick suite, on a miniature project. Without arguments it also prints branch coverage."""
    _install(session, "[dev]")
    session.run("pytest", "--numprocesses", "auto", *(session.posargs or ["--cov"]))


@nox.session(python="3.11", venv_backend="venv", reuse_venv=False)
def floors(session: nox.Session) -> None:
    """Part of the quick suite, on the lowest Python and dependencies that pyproject.toml allows."""
    project = nox.project.load_toml("pyproject.toml")["project"]
    lowest = [requirement.replace(">=", "==") for requirement in project["dependencies"]]
    for_tests = ["pytest", "pytest-xdist", "hypothesis", "jsonschema"]
    session.install("--no-compile", "--editable", ".", *lowest, *for_tests)
    session.run("pytest", "--numprocesses", "auto", *(session.posargs or _FLOOR_TESTS))


@nox.session
def e2e(session: nox.Session) -> None:
    """The suite that builds real llama.cpp for the CPU."""
    _install(session, "[dev]")
    if session.posargs:
        session.run("pytest", "-m", "e2e", "--durations", "5", *session.posargs)
        return
    session.run("pytest", "-m", "e2e and not alone", "--durations", "5", "-n", "2", "--dist", "loadfile")
    session.run("pytest", "-m", "alone", "--durations", "5")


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
