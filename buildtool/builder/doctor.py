"""Checks everything on this machine that a build and its verification depend on."""

from collections.abc import Callable, Iterator
from pathlib import Path

from buildtool.builder import cmake, compilers, readiness, toolchain, toolkit
from buildtool.builder.cache import ccache, config, engine, sccache
from buildtool.builder.readiness import MachineCheck
from buildtool.errors import BuildtoolError
from buildtool.models import gguf_header, presence
from buildtool.privacy.redaction import redact
from buildtool.recipe.cuda_arch import Arch
from buildtool.recipe.schema import Recipe
from buildtool.system import gpu, process


def check_machine(recipe: Recipe, arches: list[Arch]) -> list[MachineCheck]:
    """Return the result of every check of this machine, for building a recipe for these arches.

    An error in one group of checks becomes a failed check, and the other groups still run.
    """
    cuda_arches = [arch for arch in arches if arch.sms]
    groups: list[tuple[str, Callable[[], Iterator[MachineCheck]]]] = [
        ("programs", _check_programs),
        ("compiler", _check_compilers),
        ("cards", _check_cards),
        ("toolkit", lambda: _check_toolkits(cuda_arches, recipe.build.cuda_toolkit)),
        ("disk", lambda: readiness.check_memory_and_disk(cuda=bool(cuda_arches))),
        ("cache", _check_caches),
        ("model", lambda: _check_models(recipe)),
    ]
    checks: list[MachineCheck] = []
    for name, run_checks in groups:
        try:
            checks.extend(run_checks())
        except BuildtoolError as error:
            checks.append(MachineCheck(name, "error", error.message, error.hint))
    return checks


def _check_programs() -> Iterator[MachineCheck]:
    cmake_path, ninja_path = cmake.find_cmake_and_ninja()
    for name, path in (("git", Path("git")), ("cmake", cmake_path), ("ninja", ninja_path)):
        result = process.run_captured([path, "--version"])
        first_line = result.output.partition("\n")[0]
        if result.ok:
            yield MachineCheck(name, "ok", first_line)
        else:
            fix = "Install git." if name == "git" else "Reinstall buildtool, which brings it."
            yield MachineCheck(name, "error", first_line, fix)


def _check_compilers() -> Iterator[MachineCheck]:
    host = compilers.find_host_compilers()
    toolchain.check_compiler_works(host, None)
    yield MachineCheck("compiler", "ok", f"{host.cxx.path}: {host.cxx.version}")


def _check_cards() -> Iterator[MachineCheck]:
    cards = gpu.list_cards()
    if not cards:
        fix = "Install the NVIDIA driver to run CUDA builds here; `--arch 86` and the like build without one."
        yield MachineCheck("driver", "warning", "no NVIDIA driver or card was found", fix)
        return
    yield MachineCheck("driver", "ok", f"{cards[0].driver}, for CUDA {cards[0].cuda} and older")
    sms_by_name = {card.name: card.sm for card in cards}
    for card in gpu.read_memory_per_card():
        memory = f"{card.free_mib:,} of {card.total_mib:,} MiB free"
        detail = f"{card.name}, arch {sms_by_name.get(card.name)}, {memory}"
        if card.holders:
            fix = "If a model doesn't fit, stop those programs or choose a card with CUDA_VISIBLE_DEVICES."
            yield MachineCheck("card", "warning", f"{detail}; used by {', '.join(card.holders)}", fix)
        else:
            yield MachineCheck("card", "ok", detail)


def _check_toolkits(arches: list[Arch], wanted_toolkit: str | None) -> Iterator[MachineCheck]:
    """Yield a check of each installed toolkit, and then of the toolkit that each arch would be built with."""
    named_toolkits, other_toolkits = toolkit.find_installed_toolkits()
    for kit in toolkit.without_duplicates(named_toolkits + other_toolkits):
        description = f"CUDA {kit.version} in {kit.root}"
        missing_files = kit.missing_files()
        if missing_files:
            fix = "buildtool skips this toolkit. Install the missing files only if you want to use it."
            yield MachineCheck("toolkit", "warning", f"{description} lacks {', '.join(missing_files)}", fix)
        else:
            oldest_sm = min(kit.sms, default=0)
            newest_sm = max(kit.sms, default=0)
            yield MachineCheck("toolkit", "ok", f"{description}, for arches {oldest_sm} to {newest_sm}")
    for arch in arches:
        choice = toolchain.choose_toolkit(arch, wanted_toolkit)
        if isinstance(choice, str):
            yield MachineCheck(f"arch {arch}", "ok", f"the first build will set up a managed CUDA {choice}")
        else:
            cxx = toolchain.choose_host_compilers(choice).cxx.path
            yield MachineCheck(
                f"arch {arch}", "ok", f"CUDA {choice.version} in {choice.root} compiles with {cxx}"
            )
            yield from readiness.check_toolkit(choice)


def _check_models(recipe: Recipe) -> Iterator[MachineCheck]:
    """Yield a check of each model. An unusable model is only a warning, since a build needs no model."""
    for name, model in recipe.models.items():
        try:
            if model.path:
                gguf_header.read_header(model.path)
                yield MachineCheck("model", "ok", f"{name}: {model.location}")
            elif model.hf and not model.hf.endswith(".gguf"):
                yield MachineCheck(
                    "model", "ok", f"{name}: {model.location} is converted when it is first needed"
                )
            elif work_left := presence.find_slow_step(model):
                fix = "Only make sure that there is room: the first run that needs the model gets it."
                yield MachineCheck(
                    "model", "warning", f"{name}: {model.location} has yet to be {work_left}", fix
                )
            else:
                yield MachineCheck("model", "ok", f"{name}: {model.location}")
        except BuildtoolError as error:
            yield MachineCheck("model", "warning", f"{name}: {error.message}", error.hint)


def _check_caches() -> Iterator[MachineCheck]:
    """Yield a check of the compiler caches, and of the servers that the user's configuration names."""
    settings = config.load_user_config()
    programs = {"ccache": ccache.find_ccache(), "sccache": sccache.find_program()}
    installed_names = [name for name, path in programs.items() if path]
    if installed_names:
        detail = f"{' and '.join(installed_names)} installed; the engine is {settings.cache.engine}"
        yield MachineCheck("cache", "ok", detail)
    else:
        yield MachineCheck("cache", "warning", "no compiler cache is installed", "Install ccache.")

    urls = {
        "shared cache": settings.cache.address,
        "scheduler": settings.distributed.scheduler if settings.distributed else None,
    }
    for name, url in urls.items():
        if not url:
            continue
        problem = engine.why_unreachable(url)
        if problem:
            yield MachineCheck(name, "warning", problem, f"Start it, or correct {config.user_config_path()}.")
        else:
            yield MachineCheck(name, "ok", f"{redact(url)} answers")
