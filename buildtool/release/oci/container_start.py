"""How a container of a release's image starts: the profile's command, the port, and the health check."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

from buildtool import events
from buildtool.privacy import vault
from buildtool.recipe import router_presets
from buildtool.recipe.serverflags import ServerFlags
from buildtool.release.archives import cuda_runtime
from buildtool.release.archives.published_checks import PublishedChecks
from buildtool.release.oci.layer_files import LayeredFileSystem
from buildtool.release.oci.spec import HealthCheck

PORT = 8080
# This is the working folder too, since publishing has cut each path in a profile's flags to a file's name.
MODELS_FOLDER = "/models"
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# These would point at a card or at programs of the publishing machine.
_HOST_VARIABLES = ("CUDA_VISIBLE_DEVICES", "PATH", "LD_LIBRARY_PATH")

_HEALTH_PATH = "$LLAMA_ARG_API_PREFIX/health"
_HEALTH_URL = f'"http://127.0.0.1:$LLAMA_ARG_PORT{_HEALTH_PATH}"'
# The first of these programs that the base has is used. Debian's and Ubuntu's images have only bash.
_HEALTH_COMMANDS = {
    "bash": (
        "bash",
        "-c",
        'exec 3<>"/dev/tcp/127.0.0.1/$LLAMA_ARG_PORT" && '
        f'printf "GET %s HTTP/1.0\\r\\n\\r\\n" "{_HEALTH_PATH}" >&3 && '
        'read -r _ status _ <&3 && [ "$status" = 200 ]',
    ),
    "curl": ("/bin/sh", "-c", f"curl --fail --silent --noproxy '*' {_HEALTH_URL} || exit 1"),
    "wget": ("/bin/sh", "-c", f"http_proxy= wget -q -O - {_HEALTH_URL} || exit 1"),
}
_NANOSECONDS = 10**9
# A large model may take this long to load, and failed checks don't count meanwhile.
_LOADING_SECONDS = 900

_KEY_OPTIONS = ("--api-key", "--api-key-file")
# These words go before a server's command, and stop a server that was given no key.
_KEY_GUARD = (
    "/bin/sh",
    "-c",
    'case " $*" in *" --api-key"*) ;; *) [ -n "$LLAMA_API_KEY$LLAMA_ARG_API_KEY_FILE" ] || '
    '{ echo "This profile was published with an API key. Give one with -e LLAMA_API_KEY." >&2; exit 1; } ;; esac; '
    'exec "$0" "$@"',
)


@dataclass(frozen=True)
class ProfileCommand:
    """What an image runs of one published profile."""

    profile_name: str
    args: tuple[str, ...]
    env: dict[str, str]
    # The files that the user has to mount, relative to `MODELS_FOLDER`.
    files: tuple[str, ...]
    needs_key: bool


def list_profile_commands(settings: PublishedChecks) -> list[ProfileCommand]:
    """Return the command of each published profile. The first is the one called `default`, if there is one."""
    file_names = _name_model_files(settings)
    commands = []
    for name, profile in settings.profiles.items():
        published_flags = ServerFlags.parse(profile.args, profile.env).without(*_HOST_VARIABLES)
        # A secret was hidden in publishing, so the user has to give it anew.
        flags = ServerFlags(
            tuple(
                setting for setting in published_flags.settings if vault.HIDDEN not in "".join(setting.values)
            )
        )
        models_by_flag = {"-m": profile.target, "-md": profile.draft, "--mmproj": profile.projector}
        model_args = []
        files = []
        for flag, model_name in models_by_flag.items():
            if model_name and not router_presets.is_router(flags):
                model_args += [flag, f"{MODELS_FOLDER}/{file_names[model_name]}"]
                files.append(file_names[model_name])
        files += [str(named_path.path) for named_path in flags.named_paths]
        needs_key = any(option in _KEY_OPTIONS for option in settings.left_out.get(name, ()))
        commands.append(ProfileCommand(name, (*model_args, *flags.args), flags.env, tuple(files), needs_key))
    return sorted(commands, key=lambda command: command.profile_name != "default")


def _name_model_files(settings: PublishedChecks) -> dict[str, str]:
    """Return each model's file name. Models whose files have the same name each get a folder of their own."""
    file_names = {}
    for name in settings.models:
        model = settings.read_model(name)
        location = str(model.path or model.hf or unquote(urlsplit(model.url or "").path))
        # A generated or converted model has no file name of its own.
        has_file_name = model.path or location.endswith(".gguf")
        file_names[name] = PurePosixPath(location).name if has_file_name else f"{name}.gguf"
    counts = Counter(file_names.values())
    return {
        name: file_name if counts[file_name] == 1 else f"{name}/{file_name}"
        for name, file_name in file_names.items()
    }


@dataclass(frozen=True)
class BaseAbilities:
    """What a base image's own programs can do for a container."""

    gpu_guard: tuple[str, ...]
    key_guard: tuple[str, ...]
    health_check: HealthCheck | None


def find_base_abilities(base_files: LayeredFileSystem, *, needs_gpu: bool, needs_key: bool) -> BaseAbilities:
    """Return the guards and the health check that a base image can run, and warn of each that it can't."""

    def has_program(name: str) -> bool:
        return any(base_files.has(f"{folder}/{name}") for folder in DEFAULT_PATH.split(":"))

    has_shell = base_files.has("/bin/sh")
    can_guard_gpu = has_shell and has_program("grep")
    if needs_gpu and not can_guard_gpu:
        events.warn(
            "The base image lacks sh or grep, so nothing stops a container that finds no GPU from using the CPU."
        )
    if needs_key and not has_shell:
        events.warn("The base image lacks sh, so nothing stops a container that is given no API key.")

    health_check = None
    health_program = next(filter(has_program, _HEALTH_COMMANDS), None) if has_shell else None
    if health_program:
        health_check = HealthCheck(
            test=("CMD", *_HEALTH_COMMANDS[health_program]), start_period=_LOADING_SECONDS * _NANOSECONDS
        )
    else:
        events.warn(
            "The base image lacks sh, or all of bash, curl and wget, so the image has no health check."
        )
    return BaseAbilities(
        gpu_guard=tuple(cuda_runtime.GPU_GUARD) if needs_gpu and can_guard_gpu else (),
        key_guard=_KEY_GUARD if has_shell else (),
        health_check=health_check,
    )


def find_driver_replacements(base_files: LayeredFileSystem) -> list[str]:
    """Return the folders in which one of NVIDIA's base images brings a newer driver library.

    The container runtime prefers that library to the host's, and a GeForce then fails with CUDA's error 804.
    """
    matches = (re.match(r"/usr/local/cuda[^/]*/compat(?=/libcuda\.so)", path) for path in base_files.paths)
    return sorted({match[0] for match in matches if match})
