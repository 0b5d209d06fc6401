"""From evidence to artifacts."""

from pathlib import Path

from buildtool import events
from buildtool.errors import PublishError
from buildtool.pipeline import evidence
from buildtool.pipeline.project import Project
from buildtool.pipeline.verifying import Verified
from buildtool.recipe import lock
from buildtool.release import folder, manifest
from buildtool.release.folder import Artifact


def publish(project: Project, verified: Verified, destination: Path) -> list[Artifact]:
    """Publish every build, or none if any check failed."""
    summary = verified.summary()
    if not summary["passed"]:
        cause = verified.error()
        assert cause is not None
        raise PublishError(
            f"Nothing is published, since the checks did not pass. {cause.message}",
            f"{cause.hint} `buildtool verify` runs the checks again.",
            log=cause.log,
            data=summary | {"artifacts": []},
        )
    if raced := [profile for built in verified.builds for profile in evidence.races(built)]:
        raise PublishError(
            f"Nothing is published: the last `verify` saw this build disagree with itself on profile {raced[0]}.",
            "Find the race. If the machine was at fault, a `buildtool verify` that passes clears this.",
            data={"artifacts": []},
        )
    artifacts = []
    for built in verified.builds:
        pin = lock.asked(project.file)
        document = manifest.create(
            project.file.name, pin, project.series, built, verified.evidence[built.key]
        )
        with events.step(f"Publish {document['name']}"):
            artifacts.append(folder.publish(built, document, destination))
    return artifacts
