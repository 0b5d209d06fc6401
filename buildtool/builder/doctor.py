"""Checks everything on this machine that a build and its verification depend on."""

from collections.abc import Callable, Iterator
from pathlib import Path

from buildtool import gpu, process
from buildtool.builder import cmake, compilers, readiness, toolchain, toolkit
from buildtool.builder.cache import ccache, config, engine, sccache
from buildtool.builder.readiness import Check
from buildtool.errors import BuildtoolError
from buildtool.models import header, presence
from buildtool.recipe.arch import Arch
from buildtool.recipe.schema import Recipe
from buildtool.text import redact


def survey(recipe: Recipe, arches: list[Arch]) -> list[Check]:
    """Return the result of every check of this machine, for building a recipe for these arches.

    An error in one group of checks becomes a failed check, and the other groups still run.
    """
    cuda_arches = [arch for arch in arches if arch.sms]
    groups: list[tuple[str, Callable[[], Iterator[Check]]]] = [
        ("programs", _check_programs),
        ("compiler", _check_compilers),
        ("cards", _check_cards),
        ("toolkit", lambda: _check_toolkits(cuda_arches, recipe.build.cuda_toolkit)),
        ("disk", lambda: readiness.check_memory_and_disk(cuda=bool(cuda_arches))),
        ("cache", _check_caches),
        ("model", lambda: _check_models(recipe)),
    ]
    checks: list[Check] = []
    for name, run_checks in groups:
        try:
            checks.extend(run_checks())
        except BuildtoolError as error:
            checks.append(Check(name, "error", error.message, error.hint))
    return checks


def _check_programs() -> Iterator[Check]:
    cmake_path, ninja_path = cmake.programs()
    for name, path in (("git", Path("git")), ("cmake", cmake_path), ("ninja", ninja_path)):
        result = process.capture([path, "--version"])
        first_line = result.output.partition("\n")[0]
        if result.ok:
            yield Check(name, "ok", first_line)
        else:
            fix = "Install git." if name == "git" else "Reinstall buildtool, which brings it."
            yield Check(name, "error", first_line, fix)


def _check_compilers() -> Iterator[Check]:
    host = compilers.find()
    toolchain.check_compiler_works(host, None)
    yield Check("compiler", "ok", f"{host.cxx.path}: {host.cxx.version}")


def _check_cards() -> Iterator[Check]:
    cards = gpu.cards()
    if not cards:
        fix = "Install the NVIDIA driver to run CUDA builds here; `--arch 86` and the like build without one."
        yield Check("driver", "warning", "no NVIDIA driver or card was found", fix)
        return
    yield Check("driver", "ok", f"{cards[0].driver}, for CUDA {cards[0].cuda} and older")
    sms_by_name = {card.name: card.sm for card in cards}
    for card in gpu.usage():
        memory = f"{card.free_mib:,} of {card.total_mib:,} MiB free"
        detail = f"{card.name}, arch {sms_by_name.get(card.name)}, {memory}"
        if card.holders:
            fix = "If a model doesn't fit, stop those programs or choose a card with CUDA_VISIBLE_DEVICES."
            yield Check("card", "warning", f"{detail}; used by {', '.join(card.holders)}", fix)
        else:
            yield Check("card", "ok", detail)


def _check_toolkits(arches: list[Arch], wanted_toolkit: str | None) -> Iterator[Check]:
    """Yield a check of each installed toolkit, and then of the toolkit that each arch would be built with."""
    named_toolkits, other_toolkits = toolkit.installed()
    for kit in toolkit.without_duplicates(named_toolkits + other_toolkits):
        description = f"CUDA {kit.version} in {kit.root}"
        missing_files = kit.missing()
        if missing_files:
            fix = "buildtool skips this toolkit. Install the missing files only if you want to use it."
            yield Check("toolkit", "warning", f"{description} lacks {', '.join(missing_files)}", fix)
        else:
            oldest_sm = min(kit.sms, default=0)
            newest_sm = max(kit.sms, default=0)
            yield Check("toolkit", "ok", f"{description}, for arches {oldest_sm} to {newest_sm}")
    for arch in arches:
        choice = toolchain.choose_toolkit(arch, wanted_toolkit)
        if isinstance(choice, str):
            yield Check(f"arch {arch}", "ok", f"the first build will set up a managed CUDA {choice}")
        else:
            cxx = toolchain.choose_host_compilers(choice).cxx.path
            yield Check(f"arch {arch}", "ok", f"CUDA {choice.version} in {choice.root} compiles with {cxx}")
            yield from readiness.check_toolkit(choice)


def _check_models(recipe: Recipe) -> Iterator[Check]:
    """Yield a check of each model. An unusable model is only a warning, since a build needs no model."""
    for name, model in recipe.models.items():
        try:
            if model.path:
                header.read(model.path)
                yield Check("model", "ok", f"{name}: {model.place}")
            elif model.hf and not model.hf.endswith(".gguf"):
                yield Check("model", "ok", f"{name}: {model.place} is converted when it is first needed")
            elif work_left := presence.work_left(model):
                fix = "Only make sure that there is room: the first run that needs the model gets it."
                yield Check("model", "warning", f"{name}: {model.place} has yet to be {work_left}", fix)
            else:
                yield Check("model", "ok", f"{name}: {model.place}")
        except BuildtoolError as error:
            yield Check("model", "warning", f"{name}: {error.message}", error.hint)


def _check_caches() -> Iterator[Check]:
    """Yield a check of the compiler caches, and of the servers that the user's configuration names."""
    settings = config.load_user_config()
    programs = {"ccache": ccache.find_ccache(), "sccache": sccache.find()}
    installed_names = [name for name, path in programs.items() if path]
    if installed_names:
        detail = f"{' and '.join(installed_names)} installed; the engine is {settings.cache.engine}"
        yield Check("cache", "ok", detail)
    else:
        yield Check("cache", "warning", "no compiler cache is installed", "Install ccache.")

    urls = {
        "shared cache": settings.cache.address,
        "scheduler": settings.distributed.scheduler if settings.distributed else None,
    }
    for name, url in urls.items():
        if not url:
            continue
        problem = engine.why_unreachable(url)
        if problem:
            yield Check(name, "warning", problem, f"Start it, or correct {config.user_config_path()}.")
        else:
            yield Check(name, "ok", f"{redact(url)} answers")
