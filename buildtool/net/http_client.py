"""HTTP requests to other machines, with the system's certificate authorities and the user's proxy."""

import ipaddress
import ssl
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from buildtool.net.retrying import TransientError
from buildtool.privacy.redaction import redact

if TYPE_CHECKING:
    from requests import Response

_DEFAULT_TIMEOUT_SECONDS = (15, 60)  # to connect, and to read
# These say that a server will never do what was asked, unlike the other statuses from 500 on.
_PERMANENT_SERVER_STATUSES = (501, 505)


class NetworkError(Exception):
    """A request got no usable response. The message is a clause that says why."""


class ConnectionFailedError(NetworkError, TransientError):
    """A connection could not be made, timed out or broke off."""

    was_answered = False


class ServerBusyError(NetworkError, TransientError):
    """A server answered that it can't do the work now."""


def trust_system_certificates() -> None:
    """Make HTTPS clients accept the system's certificate authorities, as pip and curl do."""
    import truststore

    truststore.inject_into_ssl()


def is_loopback(url: str) -> bool:
    """Return whether a URL leads to this machine."""
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def send_request(method: str, url: str, **options: Any) -> "Response":
    """Send a request once and return the response, whatever its status. Raise `NetworkError` if none comes.

    Call this within `retrying.call_with_retries`. `options` are those of `requests.request`.
    """
    import requests

    trust_system_certificates()
    if "Authorization" in options.get("headers", {}):
        # Without an `auth`, requests would replace the header with an entry of ~/.netrc.
        options["auth"] = lambda prepared: prepared
    options.setdefault("timeout", _DEFAULT_TIMEOUT_SECONDS)
    try:
        return requests.request(method, url, **options)
    except requests.ConnectionError as error:
        proxy = requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url))
        # The proxy is named without its login.
        route = f" through the proxy {proxy.rpartition('@')[2]}" if proxy else ""
        reason = f"the connection{route} failed ({describe_root_cause(error)})"
        # A certificate that was refused will be refused again.
        if isinstance(_find_root_cause(error), ssl.SSLCertVerificationError):
            raise NetworkError(reason) from None
        raise ConnectionFailedError(reason) from None
    except (requests.Timeout, requests.exceptions.ChunkedEncodingError) as error:
        raise ConnectionFailedError(describe_root_cause(error)) from None
    except (requests.RequestException, ValueError) as error:
        # A proxy of an unknown scheme, for example, gives a ValueError.
        raise NetworkError(describe_root_cause(error)) from None
    except OSError as error:
        # This is what requests raises for a bundle of certificates that does not exist.
        raise NetworkError(
            f"{describe_root_cause(error)}; check REQUESTS_CA_BUNDLE and CURL_CA_BUNDLE"
        ) from None


def is_transient_status(status: int) -> bool:
    """Return whether a status says that the same request may succeed later."""
    return status in (408, 429) or (status >= 500 and status not in _PERMANENT_SERVER_STATUSES)


def read_requested_pause(response: "Response") -> float:
    """Return the seconds that a response's Retry-After asks for, as a number or as a date, or else 0."""
    import urllib3

    try:
        return urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except (urllib3.exceptions.InvalidHeader, OverflowError, ValueError):
        return 0


def raise_for_status(response: "Response") -> None:
    """Raise `NetworkError` if a response has an error status. It is a `ServerBusyError` if a retry may help."""
    if response.ok:
        return
    reason = f"the server answered {response.status_code} {response.reason}"
    if not is_transient_status(response.status_code):
        raise NetworkError(reason)
    pause_seconds = read_requested_pause(response)
    if pause_seconds:
        reason += f", and asks for a pause of {pause_seconds:,.0f} s"
    error = ServerBusyError(reason)
    error.requested_pause_seconds = pause_seconds
    raise error


def _find_root_cause(error: BaseException) -> BaseException:
    """Return the error beneath the HTTP libraries' layers of errors."""
    while not getattr(error, "errno", None):
        inner_error = error.__cause__ or error.__context__
        if not inner_error:
            break
        error = inner_error
    return error


def describe_root_cause(error: BaseException) -> str:
    """Return the root cause beneath the HTTP libraries' layers of errors, as a clause without credentials."""
    error = _find_root_cause(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"the server's certificate was refused: {error.verify_message}; a private certificate authority "
            "belongs in the system's store, or in a file that SSL_CERT_FILE names"
        )
    one_line = " ".join(str(error).split())
    return redact(one_line or type(error).__name__)[:300]
