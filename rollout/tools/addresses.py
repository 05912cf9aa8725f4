"""Which addresses a model may have fetched. Pure rules: nothing here touches the network."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import unquote

import httpx

from ..errors import ToolError

_NAT64 = ip_network("64:ff9b::/96")


def is_public(address: str) -> bool:
    """False for loopback, private, link-local, shared, multicast and reserved ranges, however they are wrapped."""
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        if ip.is_site_local:
            return False
        ip = ip.ipv4_mapped or ip.sixtofour or (IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip)
    return ip.is_global and not (ip.is_multicast or ip.is_reserved)


def is_blocked(url: str, blocked: Iterable[str]) -> bool:
    """Whether the address contains an entry of the list, whatever its case, port, escapes and extra slashes."""
    plain = re.sub(r"\.?(?::\d+)?/+", "/", unquote(url).casefold())
    return any(entry.casefold() in plain or entry.casefold() in url.casefold() for entry in blocked)


def parse_url(url: str, blocked: Iterable[str]) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
        usable = parsed.scheme in ("http", "https") and parsed.host and 0 <= (parsed.port or 0) < 2**16
    except (httpx.InvalidURL, ValueError) as error:
        raise ToolError(f"That is not a valid address: {error}") from None
    if not usable or parsed.userinfo:
        raise ToolError("The address must start with http:// or https://, and name a host with no password.")
    if is_blocked(str(parsed), blocked):
        raise ToolError(f"{url} is on the block list. Look for another source.")
    return parsed


def require_public(url: httpx.URL, addresses: Iterable[str], allowed_hosts: Iterable[str]) -> None:
    """Refuse a host with any address that is not public, unless the recipe allows it by name."""
    if url.netloc.decode() not in map(str.lower, allowed_hosts) and not all(map(is_public, addresses)):
        raise ToolError(f"{url.host} is not a public address, so it cannot be fetched.")
