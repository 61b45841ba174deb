"""A peer's settings, checked in one place whether they come from Python, flags or the environment."""

import math
import numbers
import os
import socket
from dataclasses import dataclass, field

from averager.address import Address, parse_address, parse_destination, parse_join
from averager.errors import ConfigError

SHORTEST_SECRET = 16
LONGEST_NAME = 128
DEFAULT_SILENCE_SECONDS = 5.0


@dataclass(frozen=True)
class PeerSettings:
    name: str
    listen: Address | None = None  # None: a free port on the interface that reaches `join`
    advertise: Address | None = None  # port 0: the one that it listens on
    join: tuple[Address, ...] = ()
    outbound_only: bool = False
    standalone: bool = False
    bandwidth_mbps: float = 0.0
    silence_seconds: float = DEFAULT_SILENCE_SECONDS
    secret: str | None = field(default=None, repr=False)


def peer_settings(
    *,
    name: object = None,
    listen: object = None,
    advertise: object = None,
    join: object = (),
    outbound_only: bool = False,
    standalone: bool = False,
    bandwidth: object = None,
    silence: object = None,
    secret: object = None,
    insecure: bool = False,
) -> PeerSettings:
    if silence is None:
        silence = os.environ.get("AVERAGER_SILENCE", "").strip() or DEFAULT_SILENCE_SECONDS
    settings = PeerSettings(
        name=parse_name(socket.gethostname() if name is None else name, "name"),
        listen=None if listen is None else parse_address(listen, "listen"),
        advertise=None if advertise is None else _parse_advertise(advertise),
        join=parse_join(() if join is None else join),
        outbound_only=parse_switch(outbound_only, "outbound_only"),
        standalone=standalone,
        bandwidth_mbps=0.0 if bandwidth is None else parse_number(bandwidth, "bandwidth (Mbit/s)", 0.001, 1e7),
        silence_seconds=parse_number(silence, "silence (seconds)", 0.2, 3600),
        secret=parse_secret(secret),
    )
    if settings.outbound_only and (settings.listen or settings.advertise):
        raise ConfigError("An outbound-only peer has no address: drop listen and advertise, or outbound_only.")
    if settings.outbound_only and not settings.join:
        raise ConfigError("An outbound-only peer needs join: a swarm needs one reachable peer.")
    for address in (settings.listen, settings.advertise, *settings.join):
        require_protection(address, settings.secret, insecure)
    return settings


def require_protection(address: Address | None, secret: str | None, insecure: bool) -> None:
    if not parse_switch(insecure, "insecure") and address and not address.is_loopback and secret is None:
        raise ConfigError(
            f"{address.host} is beyond this machine, so a secret is needed. Make one with `averager secret` and "
            "set AVERAGER_SECRET to it on every machine. Or set insecure, to let anyone on the network join and read."
        )


def parse_secret(secret: object) -> str | None:
    """No message here may show the value."""
    if secret is None:
        secret = os.environ.get("AVERAGER_SECRET", "").strip() or None
    if secret is None:
        return None
    if not isinstance(secret, str):
        raise ConfigError(f"secret must be a string, found {type(secret).__name__}.")
    secret = secret.lstrip("\ufeff").strip()
    if len(secret) < SHORTEST_SECRET:
        raise ConfigError(
            f"The secret has {len(secret)} characters and needs at least {SHORTEST_SECRET}. "
            "Make one with `averager secret`."
        )
    return secret


def parse_name(name: object, what: str, *, may_be_empty: bool = False) -> str:
    if not isinstance(name, str) or not (name.strip() or may_be_empty):
        raise ConfigError(f"{what} must be a{'' if may_be_empty else ' non-empty'} string, found {name!r}.")
    if len(name) > LONGEST_NAME:
        raise ConfigError(f"{what} may have {LONGEST_NAME} characters, found {len(name)}.")
    return name.strip().encode(errors="backslashreplace").decode()  # protobuf refuses lone surrogates


def parse_number(value: object, what: str, least: float, most: float = math.inf) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError, RuntimeError):  # the last is torch's, for a longer tensor
        number = math.nan
    if not least <= number <= most:
        span = f"from {least:g} to {most:g}" if most < math.inf else f"of at least {least:g}"
        raise ConfigError(f"{what} must be a number {span}, found {value!r}.")
    return number


def parse_count(value: object, what: str, most: int = 2**31) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 1 <= int(value) <= most:
        raise ConfigError(f"{what} must be a whole number from 1 to {most}, found {value!r}.")
    return int(value)


def parse_switch(value: object, what: str) -> bool:
    """Strict, since a truthy "false" would turn `insecure` on."""
    text = str(value).strip().lower()
    if text not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ConfigError(f"{what} must be true or false, found {value!r}.")
    return text in ("true", "1", "yes", "on")


def _parse_advertise(text: object) -> Address:
    address = parse_address(text, "advertise", default_port=0)
    if address.is_wildcard:
        parse_destination(text, "advertise")
    return address
