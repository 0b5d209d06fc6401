"""The options and the output of `buildtool plan`."""

import shlex

import click

from buildtool.cli import options, run_options
from buildtool.cli.options import BuildOptions
from buildtool.cli.output import Output
from buildtool.cli.run_options import ScenarioOptions
from buildtool.targets.verify_request import VerifyRequest
from buildtool.workflows.plan import PlannedBuild, PlannedVerification, RecipePlan, plan_recipe


@click.command("plan")
@options.with_build_options
@run_options.with_scenario_options
@click.pass_obj
def command(output: Output, build_options: BuildOptions, scenario_options: ScenarioOptions) -> None:
    """Show what would be built and checked, compiling nothing."""
    project = build_options.to_project()
    request = scenario_options.apply_to(VerifyRequest.for_project(project, options.DEFAULT_TIMEOUT_SECONDS))

    recipe_plan = plan_recipe(project, request)

    _print_source(output, recipe_plan)
    _print_builds(output, recipe_plan.builds)
    _print_checks(output, recipe_plan)
    for verification in recipe_plan.verifications:
        _print_cases(output, verification)
    output.finish(recipe_plan.to_json())


def _print_labelled(output: Output, label: str, value: object) -> None:
    output.say(f"{label:<10}{value}")


def _print_source(output: Output, recipe_plan: RecipePlan) -> None:
    patched_source = recipe_plan.series
    _print_labelled(output, "recipe", recipe_plan.recipe_path)
    exact_pin = recipe_plan.pin | {"commit": patched_source.base.commit}
    _print_labelled(output, "source", ", ".join(f"{key} {value}" for key, value in exact_pin.items()))
    for merged in patched_source.base.merges:
        _print_labelled(output, "merge", f"{merged.name} at {merged.commit[:9]}: {merged.status}")
    for step in patched_source.steps:
        if output.verbose or step.status != "applies":
            _print_labelled(output, "patch", f"{step.name}: {step.status}")
    applied_count = sum(step.status == "applies" for step in patched_source.steps)
    if applied_count and not output.verbose:
        _print_labelled(output, "patches", f"{applied_count} applied")
    _print_labelled(output, "tree", patched_source.tree)


def _print_builds(output: Output, builds: list[PlannedBuild]) -> None:
    """Print each build with its toolchain and its CMake options, and then the chat page and the kernels."""
    awaited_models: dict[str, str] = {}
    for build in builds:
        state = "up to date" if build.cached else "to compile"
        versions = [f"{name} {version}" for name, version in build.toolchain.items() if version]
        definitions = [f"-D{name}={value}" for name, value in build.options.items()]
        _print_labelled(output, "build", f"{build.arch}: {', '.join(build.programs)}, {state}")
        _print_labelled(output, "", ", ".join(versions))
        if output.verbose:
            _print_labelled(output, "", shlex.join(definitions))
        awaited_models |= build.awaited_models

    if builds[0].web_ui:
        _print_labelled(output, "chat page", f"built with npm from {builds[0].web_ui}")
    for name, work_left in awaited_models.items():
        _print_labelled(output, "kernels", f"not known until the model {name} is {work_left}")
    pruning = builds[-1].kernels
    if pruning:
        _print_labelled(output, "kernels", f"only for {'; '.join(pruning.selection.describe())}")
        for launcher in pruning.left_out if output.verbose else ():
            _print_labelled(output, "", f"without {launcher}")


def _print_checks(output: Output, recipe_plan: RecipePlan) -> None:
    """Print the profiles, the reference and the variants."""
    for name, profile in recipe_plan.profiles.items():
        models = " with ".join(filter(None, (profile.target, profile.draft, profile.projector)))
        flags = shlex.join(profile.args) if output.verbose else ""
        _print_labelled(output, "profile", f"{name}: {models} {flags}".rstrip())
    settings = recipe_plan.verify_settings
    reference = settings.reference.recipe or settings.reference.binary or "the unpatched source"
    _print_labelled(output, "verify", f"{settings.require}, against {reference}")
    for variant in settings.variants if output.verbose else ():
        _print_labelled(output, "", f"also with {variant}")


def _print_cases(output: Output, verification: PlannedVerification) -> None:
    """Print the size of the plan. With --verbose, print each case once, with the number of its variants."""
    verify_plan = verification.plan
    rows = []
    for batch in verify_plan.batches:
        variant_count = sum(bool(group.variant) for group in batch)
        repeats = f"+{variant_count}" if variant_count else None
        for case in batch[0].cases:
            rows.append([case.id, case.profile, case.name, f"{case.size:,} {case.unit}", repeats, case.why])
    output.say()
    if output.verbose:
        output.print_table(("id", "profile", "case", "size", "variants", "why"), rows)

    kind = "quick" if verify_plan.quick else "full"
    minutes = max(1, round(verification.estimated_seconds / 60))
    output.say(
        f"The {kind} plan for {verify_plan.arch} has {len(verify_plan.cases):,} cases, "
        f"and takes roughly {minutes:,} min once both builds are there."
        + ("" if output.verbose else " --verbose lists the cases.")
    )
    if not verification.is_whole:
        output.say(
            "The patches' changes add more cases. "
            "Those are listed once both builds and the models are on a machine that can run them."
        )
    for description in verify_plan.left_out:
        output.say(f"Not checked: {description}.")
