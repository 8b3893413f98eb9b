"""Selection of a connection's proxy from the environment variables.

httpx and requests parse NO_PROXY differently, and neither accepts all of its common forms.
"""

import re
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies

from healthmon.errors import DeliveryError, DeliveryErrorKind

# With socks5h the proxy resolves host names, which a host behind a proxy often cannot do.
_PROXY_SCHEMES = {"http": "http", "https": "https", "socks": "socks5h", "socks5": "socks5h", "socks5h": "socks5h"}
_DEFAULT_PORTS = {"http": 80, "https": 443}


def select_proxy(url: str) -> str | None:
    """Return the URL of the proxy for `url`, or None for a direct connection.

    Raises DeliveryError if the proxy's variable is invalid.
    """
    target, proxies = urlsplit(url), getproxies()
    # HTTP proxies usually refuse to tunnel to other ports, so other protocols use only a SOCKS proxy by default.
    if target.scheme not in _DEFAULT_PORTS and not proxies.get("all", "").lower().startswith("socks"):
        proxies.pop("all", None)
    key = target.scheme if target.scheme in proxies else "all"
    no_proxy_entries = re.findall(r"[^,\s]+", proxies.get("no", "").lower())
    if key not in proxies or any(_is_matching_entry(entry, target) for entry in no_proxy_entries):
        return None
    return _normalize_proxy_url(proxies[key].strip(), f"{key.upper()}_PROXY")


def _is_matching_entry(entry: str, target: SplitResult) -> bool:
    """Return whether the NO_PROXY `entry` covers `target`. An entry that cannot be parsed covers nothing."""
    if entry == "*":
        return True
    host = (target.hostname or "").rstrip(".")
    with suppress(ValueError):
        return ip_address(host) in ip_network(re.sub(r"^\[(.*)\](?=/|$)", r"\1", entry), strict=False)
    with suppress(ValueError):
        pattern = urlsplit(entry if "://" in entry else f"//{entry}")
        domain = (pattern.hostname or "").strip("*.")
        return (
            pattern.scheme in ("", "all", target.scheme)
            and pattern.port in (None, target.port or _DEFAULT_PORTS.get(target.scheme))
            and f".{host}".endswith(f".{domain}")
        )
    return False


def _normalize_proxy_url(value: str, variable_name: str) -> str:
    with suppress(ValueError):
        proxy = urlsplit(value if "://" in value else f"http://{value}")
        if (scheme := _PROXY_SCHEMES.get(proxy.scheme)) and proxy.hostname:
            default_port = "" if proxy.port else f":{_DEFAULT_PORTS.get(scheme, 1080)}"
            return f"{scheme}://{proxy.netloc.removesuffix(':')}{default_port}"
    raise DeliveryError(  # the value may contain a password
        f"{variable_name} is not a supported proxy URL; expected http://, https:// or socks5://, "
        "then [USER:PASSWORD@]HOST:PORT with the password percent-encoded",
        DeliveryErrorKind.PERMANENT,
    )
