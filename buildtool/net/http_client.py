"""HTTP requests to other machines, with the system's certificate authorities and the user's proxy."""

import ipaddress
import ssl
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from buildtool.net import retrying
from buildtool.privacy.redaction import redact

if TYPE_CHECKING:
    from requests import Response
    from urllib3 import Retry

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_BACKOFF_SECONDS = 0.25  # doubled for each retry
_MAX_RETRY_AFTER_SECONDS = 60
_DEFAULT_TIMEOUT_SECONDS = (15, 60)  # to connect, and to read


class NetworkError(Exception):
    """A request got no response. The message is a clause that says why."""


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


def send_request(method: str, url: str, *, retries: int = 5, **options: Any) -> "Response":
    """Send a request and return the response, whatever its status. Raise `NetworkError` if none comes.

    A busy server is asked again, after the time that it names. `options` are those of `requests.request`.
    """
    import requests
    from requests.adapters import HTTPAdapter

    trust_system_certificates()
    if "Authorization" in options.get("headers", {}):
        # Without an `auth`, requests would replace the header with an entry of ~/.netrc.
        options["auth"] = lambda prepared: prepared
    options.setdefault("timeout", _DEFAULT_TIMEOUT_SECONDS)
    retry_rules = _make_retry_rules(retries)
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=retry_rules))
        try:
            return session.request(method, url, **options)
        except requests.ConnectionError as error:
            proxy = requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url))
            # The proxy is named without its login.
            route = f" through the proxy {proxy.rpartition('@')[2]}" if proxy else ""
            raise NetworkError(f"the connection{route} failed ({describe_root_cause(error)})") from None
        except (requests.RequestException, ValueError) as error:
            # A proxy of an unknown scheme, for example, gives a ValueError.
            raise NetworkError(describe_root_cause(error)) from None
        except OSError as error:
            # This is what requests raises for a bundle of certificates that does not exist.
            raise NetworkError(
                f"{describe_root_cause(error)}; check REQUESTS_CA_BUNDLE and CURL_CA_BUNDLE"
            ) from None


def _make_retry_rules(retries: int) -> "Retry":
    """Return the rules by which urllib3 repeats a request. It knows which requests are safe to repeat."""
    from urllib3 import BaseHTTPResponse, Retry

    class RetryRules(Retry):
        """Waits as long as urllib3 would, but in `retrying.sleep`."""

        def sleep(self, response: BaseHTTPResponse | None = None) -> None:
            retry_after = self.get_retry_after(response) if response else None
            if seconds := retry_after or self.get_backoff_time():
                retrying.sleep(seconds)

    return RetryRules(
        retries,
        connect=3,
        read=3,
        other=0,  # a certificate that was refused will be refused again
        status_forcelist=_TRANSIENT_STATUSES,
        backoff_factor=_BACKOFF_SECONDS,
        retry_after_max=_MAX_RETRY_AFTER_SECONDS,
        raise_on_status=False,
    )


def describe_root_cause(error: BaseException) -> str:
    """Return the root cause beneath the HTTP libraries' layers of errors, as a clause without credentials."""
    while not getattr(error, "errno", None):
        inner_error = error.__cause__ or error.__context__
        if not inner_error:
            break
        error = inner_error
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"the server's certificate was refused: {error.verify_message}; a private certificate authority "
            "belongs in the system's store, or in a file that SSL_CERT_FILE names"
        )
    one_line = " ".join(str(error).split())
    return redact(one_line or type(error).__name__)[:300]
