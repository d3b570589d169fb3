"""Which proxy leads to the API server, by the rules of kubectl and every other Go program."""

import ipaddress
from collections.abc import Mapping
from contextlib import suppress

from yarl import URL

from ballast.model.errors import BadInput


def _variable(environment: Mapping[str, str], name: str) -> str:
    return environment.get(name.upper()) or environment.get(name.lower(), "")


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    return None


def _exempts(entry: str, host: str, port: int | None) -> bool:
    """Whether one entry of NO_PROXY covers the server. One that makes no sense covers nothing."""
    if entry == "*":
        return True
    address = _address(host)
    if "/" in entry:
        with suppress(ValueError):
            return address is not None and address in ipaddress.ip_network(entry, strict=False)
        return False
    if ":" in entry and not _address(entry):
        entry, _, only_port = entry.rpartition(":")
        if only_port not in ("", str(port)):
            return False
    if address:
        return address == _address(entry.strip("[]"))
    if entry.startswith((".", "*.")):
        return host.endswith(entry.removeprefix("*"))
    return bool(entry) and f".{host}".endswith(f".{entry}")


def _is_direct(server: URL, environment: Mapping[str, str]) -> bool:
    host = server.raw_host or ""
    if host == "localhost" or ((address := _address(host)) and address.is_loopback):
        return True
    entries = _variable(environment, "NO_PROXY").lower().split(",")
    return any(_exempts(entry.strip(), host, server.port) for entry in entries)


def proxy_for(server: str, proxy_url: str | None, environment: Mapping[str, str]) -> str | None:
    """`proxy_url` is the kubeconfig's, which wins. No message quotes it: it may hold a password."""
    source, proxy = "the kubeconfig's proxy-url", proxy_url
    if not proxy:
        target = URL(server)
        source = f"{target.scheme.upper()}_PROXY"
        if not (proxy := _variable(environment, source)) or _is_direct(target, environment):
            return None
    with suppress(ValueError):
        url = URL(proxy if "://" in proxy else f"http://{proxy}")
        if url.scheme.startswith("socks"):
            raise BadInput(
                f"{source} names a SOCKS proxy, which Ballast cannot use. Name an HTTP proxy, or "
                "run `kubectl proxy` and use a context whose server is its address."
            )
        if url.scheme in ("http", "https") and url.host:
            return str(url)
    raise BadInput(f"{source} is no proxy's address. Write http://HOST:PORT.")
