"""Adapting deployments to llama-swap, the proxy that starts a server for whichever model a request names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from buildtool import events
from buildtool.errors import UsageError
from buildtool.privacy import vault
from buildtool.recipe.serverflags import ListenAddress
from buildtool.release.services.deployment_spec import Deployment, require_printable
from buildtool.server import apikeys, flags


@dataclass(frozen=True)
class LlamaSwapEntry:
    """One of the models in llama-swap's configuration."""

    name: str
    aliases: Sequence[str]
    deployment: Deployment


def make_entries(main: Deployment, profiles: Mapping[str, Deployment]) -> list[LlamaSwapEntry]:
    """Return an entry for each profile, starting with the entry of the `main` deployment.

    A single entry has the unit's name. Several entries have the names of their profiles, and the main entry
    answers to the unit's name too.
    """
    if len(profiles) < 2:
        profiles = {main.unit.name: main}
    entries = []
    for name, deployment in profiles.items():
        aliases = _choose_aliases(main, name, profiles) if deployment is main else []
        entries.append(LlamaSwapEntry(name, aliases, deployment))
    return sorted(entries, key=lambda entry: entry.deployment is not main)


def _choose_aliases(main: Deployment, entry_name: str, profiles: Mapping[str, Deployment]) -> list[str]:
    """Return the other names of the main entry. Raises `UsageError` if an alias belongs to another entry."""
    for alias in main.aliases:
        if alias in profiles and alias != entry_name:
            raise UsageError(
                f"The alias {alias} is the name of another profile.",
                "Choose another alias.",
                id="alias-names-other-profile",
            )
    names = dict.fromkeys((*main.aliases, main.unit.name))
    return [name for name in names if name not in profiles]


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
    if any("${" in vault.unmask(value) for value in (*service.env.values(), *deployment.aliases)):
        raise UsageError(
            "llama-swap would read the ${ in a variable or an alias as a macro.",
            "Remove it.",
            id="llama-swap-macro-in-value",
        )
    if service.listener.prefix:
        events.warn("The llama-swap entry has no --api-prefix: clients see only llama-swap's own paths.")
    if service.keys_checked_by == "llama-swap":
        # llama-swap doesn't pass the client's key on to the server.
        service = replace(service, flags=service.flags.without(*flags.API_KEY_OPTIONS))
    return replace(deployment, service=service.behind_proxy())
