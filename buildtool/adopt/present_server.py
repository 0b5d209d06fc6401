"""What is known of a server as the user runs it today, for comparing a new build with it and for replacing it."""

import os
from dataclasses import dataclass
from pathlib import Path

from buildtool.adopt.server_launch import ServerLaunch, ServiceUnit
from buildtool.privacy import vault
from buildtool.recipe import recipe_paths
from buildtool.recipe.serverflags import ListenAddress, ServerFlags
from buildtool.server import apikeys


@dataclass(frozen=True)
class PresentServer:
    """A server as the user's own files start it. Secrets are masked, and `vault.unmask` gives them back."""

    # The program, if it is on this machine and can be run. Else `why_no_binary` is a sentence for the user.
    binary: Path | None
    why_no_binary: str | None
    # The words between the program and its flags: ("serve",) for `llama serve`.
    subcommand: tuple[str, ...]
    # Its flags with the models among them, spelled as that binary knows them, and its own variables.
    flags: ServerFlags
    # The other variables that the files set for it, such as LD_LIBRARY_PATH.
    other_variables: dict[str, str]
    folder: Path
    unit: ServiceUnit | None

    @classmethod
    def of_launch(cls, launch: ServerLaunch) -> "PresentServer":
        """Return the server of a launch, with the variables of this shell filled in as far as they are set."""

        def fill_in(value: str) -> str:
            if not vault.is_masked(value):
                return recipe_paths.expand_variables(value, launch.name, keep_unset=True)
            # A secret may be a reference to a variable.
            return vault.PLACEHOLDER.sub(lambda secret: vault.mask(fill_in(vault.unmask(secret[0]))), value)

        why_no_binary = None
        if launch.image:
            why_no_binary = f"Your server runs in the container image {launch.image}."
        elif launch.binary is None:
            why_no_binary = "The input doesn't say where your llama-server is."
        elif not (launch.binary.is_file() and os.access(launch.binary, os.X_OK)):
            why_no_binary = f"There is no program at {launch.binary}."
        return cls(
            binary=None if why_no_binary else launch.binary,
            why_no_binary=why_no_binary,
            subcommand=launch.subcommand,
            flags=ServerFlags(tuple(setting.with_values(fill_in) for setting in launch.flags.settings)),
            other_variables={name: fill_in(value) for name, value in launch.other_variables.items()},
            folder=launch.folder,
            unit=launch.unit,
        )

    def listen_address(self) -> ListenAddress:
        """Return the host and the port at which it is reached. Raise `UsageError` if they are not valid."""
        return self.flags.listen_address()

    def api_keys(self) -> list[str]:
        """Return its masked keys, without those that stand for something unknown, such as an unset variable."""
        return [key for key in apikeys.all_keys(self.flags) if not vault.unmask(key).startswith(("${", "$("))]
