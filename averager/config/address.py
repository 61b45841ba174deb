"""Addresses as people type them. Everything past this module sees a canonical "host:port"."""

import ipaddress
import re
from collections.abc import Iterable
from typing import NamedTuple

from averager.errors import ConfigError

DEFAULT_PORT = 7700
_HOST_NAME = re.compile(r"(?=.{1,253}$)[a-z0-9_][a-z0-9_-]{0,62}(\.[a-z0-9_][a-z0-9_-]{0,62})*\.?")
_BRACKETED = re.compile(r"\[([^\]]*)\](?::(.*))?")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        ip = as_ip(self.host)
        return ip.is_loopback if ip else self.host == "localhost"

    @property
    def is_wildcard(self) -> bool:
        ip = as_ip(self.host)
        return ip is not None and ip.is_unspecified


def parse_address(text: object, what: str = "address", default_port: int = DEFAULT_PORT) -> Address:
    """Takes "host:port", "host", "[::1]:7700" or "::1"."""
    cleaned = text.strip().lower() if isinstance(text, str) else ""
    if match := _BRACKETED.fullmatch(cleaned):
        host, port = match.groups()
    elif cleaned.count(":") == 1:
        host, port = (part.strip() for part in cleaned.split(":"))
    else:
        host, port = cleaned, None

    is_name = _HOST_NAME.fullmatch(host) and not host.replace(".", "").isdigit()
    is_port = port is None or (re.fullmatch(r"[0-9]{1,5}", port) and int(port) < 2**16)
    if not (is_port and (is_name or as_ip(host))):
        raise ConfigError(
            f"{what} must be HOST or HOST:PORT, such as 'lab.example.org:7700' or '[::1]:7700'; found {text!r}."
        )
    return Address(str(as_ip(host) or host), default_port if port is None else int(port))


def parse_destination(text: object, what: str) -> Address:
    """An address that somebody is going to dial."""
    address = parse_address(text, what)
    if address.is_wildcard or address.port == 0:
        raise ConfigError(f"{what} {text!r} cannot be dialled. Give the machine's own name or IP, and its port.")
    return address


def parse_advertised(text: object, what: str) -> Address:
    """Port 0 stands for the one that the peer listens on."""
    address = parse_address(text, what, default_port=0)
    return parse_destination(text, what) if address.is_wildcard else address


def parse_join(join: object) -> tuple[Address, ...]:
    """One address, a comma-separated string, or a list of those."""
    return tuple(dict.fromkeys(parse_destination(text, "join") for text in _items_of(join)))


def parse_hosts(hosts: object, what: str) -> tuple[str, ...]:
    """As `parse_join`, without the ports."""
    return tuple(parse_address(text, what).host for text in _items_of(hosts))


def _items_of(given: object) -> list[object]:
    entries = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    texts: list[object] = []
    for entry in entries:
        texts += [text for text in entry.split(",") if text.strip()] if isinstance(entry, str) else [entry]
    return texts


def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return ip if re.fullmatch(r"[\w:.%-]+", host, re.ASCII) else None  # an IPv6 zone could hold anything
