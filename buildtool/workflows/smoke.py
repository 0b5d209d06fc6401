"""`smoke`: build, and load each profile where this machine can."""

from buildtool.targets import resolve
from buildtool.targets.inputs import Inputs
from buildtool.verify import evidence_store
from buildtool.verify import smoke as smoke_test
from buildtool.verify.results import SmokeResult


def smoke_where_runnable(inputs: Inputs) -> tuple[SmokeResult, ...]:
    """Like `smoke`, but if this machine can run none of the builds, no model is fetched."""
    targets = resolve.resolve_all(inputs.origin)
    unrun = tuple(SmokeResult.of_error(each.arch, None, each.obstacle) for each in targets if each.obstacle)
    return unrun if len(unrun) == len(targets) else smoke(inputs)


def smoke(inputs: Inputs) -> tuple[SmokeResult, ...]:
    if refused := inputs.preflight():
        return refused
    results = []
    for target in resolve.resolve_all(inputs.origin):
        if target.obstacle:
            results.append(SmokeResult.of_error(target.arch, None, target.obstacle))
            continue
        for profile in inputs.profiles:
            results.append(smoke_test.smoke(target, profile, inputs.timeout))
            if results[-1].status == "failed":
                evidence_store.revoke(target)
    return tuple(results)
