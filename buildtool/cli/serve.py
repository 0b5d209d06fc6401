import shlex
from pathlib import Path

import click

from buildtool import events, text
from buildtool.cli import options, running
from buildtool.cli.output import Output
from buildtool.release import published
from buildtool.release.prefix import Prefix
from buildtool.targets import resolve
from buildtool.targets.resolve import Origin
from buildtool.workflows import serve


@click.command("serve")
@options.building
@click.option(
    "--prefix", type=options.FILE, metavar="DIR", help="Run what is installed there, in place of a build."
)
@running.binary
@running.serving
@click.option("--print", "only_print", is_flag=True, help="Print the command, and don't run it.")
@click.pass_obj
def command(
    output: Output,
    build: options.BuildOptions,
    prefix: Path | None,
    binary: str | None,
    service: running.ServiceOptions,
    only_print: bool,
) -> None:
    """Run a profile until it is stopped. Flags after `--` replace the same options in the profile."""
    build, binary = running.archive_as_binary(build, binary)
    if binary and only_print and published.is_archive(binary):
        raise click.UsageError("An archive is unpacked only while it runs: install it, and give --prefix.")
    origin = _origin(build, prefix, binary)
    profile = service.profile(output, build, origin)
    defined, verdict = serve.prepare(origin, profile, service.address)
    env, url = text.redact_all(defined.env), defined.listener.url
    if only_print:
        settings = [f"{name}={shlex.quote(value)}" for name, value in env.items()]
        output.say(" ".join([*settings, shlex.join(defined.command)]))
    else:
        events.note(f"Starting profile {profile.name} at {url}. Ctrl-C stops it.")
        serve.run(defined, profile, lambda line: click.echo(text.redact(line), err=True))
    output.result(
        {
            "url": url,
            "command": defined.command,
            "env": env,
            "verdict": verdict.status,
            "reached": verdict.reached,
        }
    )


def _origin(build: options.BuildOptions, prefix: Path | None, binary: str | None) -> Origin:
    if prefix and binary:
        raise click.UsageError("Give --prefix or --binary, not both.")
    if prefix:
        build.refuse("--prefix")
        return Prefix.at(prefix)
    if binary:
        build.refuse("--binary")
        return resolve.locate(binary)
    return build.open()
