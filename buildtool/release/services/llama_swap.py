"""Adapting deployments to llama-swap, the proxy that starts a server for whichever model a request names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from buildtool import events
from buildtool.errors import UsageError
from buildtool.recipe.serverflags import ListenAddress
from buildtool.release.services.deployment_spec import Deployment, require_printable
from buildtool.server import apikeys, flags


@dataclass(frozen=True)
class LlamaSwapEntry:
    """One of the models in llama-swap's configuration."""

    name: str
    profile_name: str
    aliases: Sequence[str]
    deployment: Deployment


def make_entries(unit_name: str, deployments: Mapping[str, Deployment]) -> list[LlamaSwapEntry]:
    """Return an entry for each profile's deployment, of which the first is the service's own.

    A single entry has the unit's name. Several entries have the names of their profiles, and the first answers to
    the unit's name too.
    """
    (main_name, main), *others = deployments.items()
    entry_names = list(deployments) if others else [unit_name]
    for alias in main.aliases:
        if alias in entry_names[1:]:
            raise UsageError(
                f"The alias {alias} is the name of another profile.",
                "Choose another alias.",
                id="alias-names-other-profile",
            )
        if "${" in alias:
            raise UsageError(
                "llama-swap would read the ${ in an alias as a macro.",
                "Remove it.",
                id="llama-swap-macro-in-value",
            )
    if any(deployment.service.listener.prefix for deployment in deployments.values()):
        events.warn("The llama-swap entry has no --api-prefix: clients see only llama-swap's own paths.")
    aliases = [name for name in dict.fromkeys((*main.aliases, unit_name)) if name not in entry_names]
    main_entry = LlamaSwapEntry(entry_names[0], main_name, aliases, main)
    return [main_entry, *(LlamaSwapEntry(name, name, [], deployment) for name, deployment in others)]


def collect_api_keys(entries: Sequence[LlamaSwapEntry]) -> list[str]:
    """Return the masked keys for llama-swap's own `apiKeys`, each of which opens every entry.

    Raises `UsageError` unless all the entries whose keys llama-swap checks have the same, readable keys.
    """
    keys_by_entry = {}
    for entry in entries:
        service = entry.deployment.service
        if service.keys_checked_by != "llama-swap":
            continue
        entry_keys = apikeys.all_keys(service.flags)
        if apikeys.is_protected(service.flags) and not entry_keys:
            raise UsageError(
                f"llama-swap needs the keys of {entry.name}, whose key file can't be read.",
                "Make the file readable, or give the keys with --api-key.",
                id="llama-swap-keys-unreadable",
            )
        keys_by_entry[entry.name] = entry_keys
    distinct_key_sets = {frozenset(keys) for keys in keys_by_entry.values()}
    if len(distinct_key_sets) > 1:
        raise UsageError(
            f"llama-swap has one list of keys, and {', '.join(keys_by_entry)} don't have the same keys.",
            "Give them the same keys, or remove `keys_checked_by` from their profiles.",
            id="llama-swap-keys-differ",
        )
    shared_keys = next(iter(keys_by_entry.values()), [])
    require_printable(shared_keys)
    return shared_keys


def make_arguments(main: Deployment, entries: Sequence[LlamaSwapEntry]) -> list[str]:
    """Return llama-swap's flags for its address and TLS. It listens beyond loopback only where every entry would."""
    services = [entry.deployment.service for entry in entries]
    listen_host = "127.0.0.1"
    for host in main.service.listener.hosts:
        if not host.endswith(".sock") and all(host in service.listener.hosts for service in services):
            listen_host = host
            break
    listener = ListenAddress(listen_host.strip("[]"), main.service.listener.port, "", False)
    arguments = ["--listen", listener.url.removeprefix("http://")]
    tls_services = [service for service in services if service.listener.has_tls]
    if tls_services:
        tls_flags = tls_services[0].flags
        arguments += ["--tls-key-file", str(tls_flags.value("--ssl-key-file"))]
        arguments += ["--tls-cert-file", str(tls_flags.value("--ssl-cert-file"))]
    return arguments


def put_behind_proxy(deployment: Deployment) -> Deployment:
    """Return a deployment whose server is started by llama-swap, and reached only through it."""
    service = deployment.service
    if service.keys_checked_by == "llama-swap":
        # llama-swap doesn't pass the client's key on to the server.
        service = replace(service, flags=service.flags.without(*flags.API_KEY_OPTIONS))
    return replace(deployment, service=service.behind_proxy())
