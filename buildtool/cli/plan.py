import shlex
from dataclasses import asdict

import click

from buildtool.cli import options, running
from buildtool.cli.output import Output
from buildtool.recipe import lock
from buildtool.server.target import SERVER
from buildtool.targets.inputs import Inputs
from buildtool.workflows import plan
from buildtool.workflows.plan import PlannedVerification


@click.command("plan")
@options.building
@running.scenarios
@click.pass_obj
def command(output: Output, build: options.BuildOptions, scenarios: running.ScenarioOptions) -> None:
    """Show what would be built and checked, compiling nothing."""
    project = build.open()
    inputs = scenarios.apply(Inputs.of(project, options.DEFAULT_TIMEOUT))
    pin, series, verify = lock.asked(project.file), project.series, inputs.recipe.verify
    builds, profiles = [plan.build(project, arch) for arch in project.arches], plan.checks(project)
    verifications = []
    if SERVER in project.recipe.build.programs:
        for arch, planned in zip(project.arches, builds, strict=True):
            verifications.append(plan.verification(inputs, project, arch, planned))

    def line(label: str, value: object) -> None:
        output.say(f"{label:<10}{value}")

    line("recipe", project.file.path)
    line(
        "source", ", ".join(f"{key} {value}" for key, value in (pin | {"commit": series.base.commit}).items())
    )
    for merged in series.base.merges:
        line("merge", f"{merged.name} at {merged.commit[:9]}: {merged.status}")
    for step in series.steps:
        line("patch", f"{step.name}: {step.status}")
    line("tree", series.tree)
    for each in builds:
        line(
            "build",
            f"{each.arch}: {', '.join(each.programs)}, {'up to date' if each.cached else 'to compile'}",
        )
        line("", ", ".join(f"{name} {version}" for name, version in each.toolchain.items() if version))
        line("", shlex.join(f"-D{name}={value}" for name, value in each.options.items()))
    if builds[0].web_ui:
        line("chat page", f"built with npm from {builds[0].web_ui}")
    for name, work in {name: work for each in builds for name, work in each.awaited_models.items()}.items():
        line("kernels", f"not known until the model {name} is {work}")
    if cut := builds[-1].kernels:
        line("kernels", f"only for {'; '.join(cut.selection.describe())}")
        for launcher in cut.left_out:
            line("", f"without {launcher}")
    for name, profile in profiles.items():
        models = " with ".join(filter(None, (profile.target, profile.draft)))
        line("profile", f"{name}: {models} {shlex.join(profile.args)}")
    reference = verify.reference.recipe or verify.reference.binary or "the unpatched source"
    line("verify", f"{verify.require}, against {reference}")
    for variant in verify.variants:
        line("", f"also with {variant}")
    for verification in verifications:
        _show_cases(output, verification)
    cases = [case for verification in verifications for case in verification.plan.cases]
    output.result(
        {
            "recipe": str(project.file.path),
            "source": pin,
            **series.summary(),
            "builds": [
                asdict(each) | {"kernels": each.kernels and each.kernels.summary()} for each in builds
            ],
            "profiles": {name: asdict(profile) for name, profile in profiles.items()},
            "verify": verify.model_dump(mode="json") | {"reach": verify.reach_rule},
            "cases": [case.to_json() for case in cases],
            "planned": len(cases),
            "whole_plan": all(verification.is_whole for verification in verifications),
            "left_out": [words for verification in verifications for words in verification.plan.left_out],
            "estimated_seconds": round(sum(verification.seconds for verification in verifications)),
        }
    )


def _show_cases(output: Output, verification: PlannedVerification) -> None:
    """Print each case once, with the number of variants in which it runs again."""
    verify_plan = verification.plan
    rows = []
    for batch in verify_plan.batches:
        variants = sum(bool(group.variant) for group in batch)
        for case in batch[0].cases:
            size = f"{case.size:,} {case.unit}"
            rows.append(
                [case.id, case.profile, case.name, size, f"+{variants}" if variants else None, case.why]
            )
    output.say()
    output.table(("id", "profile", "case", "size", "variants", "why"), rows)
    kind = "quick" if verify_plan.quick else "full"
    minutes = max(1, round(verification.seconds / 60))
    output.say(
        f"The {kind} plan for {verify_plan.arch} has {len(verify_plan.cases):,} cases, "
        f"and takes roughly {minutes:,} min once both builds are there."
    )
    if not verification.is_whole:
        output.say(
            "The patches' changes add more cases. Those are listed once both builds and the models are here."
        )
    for words in verify_plan.left_out:
        output.say(f"Not checked: {words}.")
