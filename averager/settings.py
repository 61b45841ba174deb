"""A peer's settings, checked in one place whether they come from Python, flags or the environment."""

import codecs
import math
import numbers
import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path

from averager import limits
from averager.address import Address, parse_address, parse_destination, parse_join
from averager.errors import ConfigError
from averager.identity import is_invite

SHORTEST_SECRET = 16
DEFAULT_SILENCE_SECONDS = 5.0
_LARGEST_FILE_BYTES = 2**20
_MEMORY = re.compile(r"([0-9]+(?:\.[0-9]+)?)\s*([mgt])(i?)b?")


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
    memory_bytes: float = math.inf
    state_dir: Path | None = None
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
    memory: object = None,
    state_dir: object = None,
    secret: object = None,
    insecure: bool = False,
) -> PeerSettings:
    if silence is None:
        silence = variable("AVERAGER_SILENCE") or DEFAULT_SILENCE_SECONDS
    settings = PeerSettings(
        name=parse_name(socket.gethostname() if name is None else name, "name"),
        listen=None if listen is None else parse_address(listen, "listen"),
        advertise=None if advertise is None else parse_advertise(advertise),
        join=parse_join(() if join is None else join),
        outbound_only=parse_switch(outbound_only, "outbound_only"),
        standalone=standalone,
        bandwidth_mbps=0.0 if bandwidth is None else parse_bandwidth(bandwidth),
        silence_seconds=parse_silence(silence),
        memory_bytes=_half_of_this_machine() if memory is None else parse_memory(memory),
        state_dir=None if state_dir is None else parse_path(state_dir, "state_dir"),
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
        secret = _secret_from_environment()
    if secret is None:
        return None
    if not isinstance(secret, str):
        raise ConfigError(f"secret must be a string, found {type(secret).__name__}.")
    secret = secret.lstrip("\ufeff").strip()
    if os.path.isfile(secret):
        raise ConfigError("The secret is the name of a file. Give that as AVERAGER_SECRET_FILE or --secret-file.")
    if len(secret) < SHORTEST_SECRET:
        raise ConfigError(
            f"The secret has {len(secret)} characters and needs at least {SHORTEST_SECRET}. "
            "Make one with `averager secret`."
        )
    return secret


def _secret_from_environment() -> str | None:
    secret, path = variable("AVERAGER_SECRET"), variable("AVERAGER_SECRET_FILE")
    if secret and path:
        raise ConfigError("Both AVERAGER_SECRET and AVERAGER_SECRET_FILE are set. Unset one of them.")
    return read_secret(Path(path)) if path else secret


def read_secret(path: Path) -> str:
    # The path stays out of the messages, in case the secret itself was given in its place.
    secret = read_text(path, "the secret file").strip()
    if (lines := len(secret.splitlines())) != 1 and not is_invite(secret):  # a mail program may have wrapped that
        raise ConfigError(f"The secret file must hold one line, found {lines}. Write one with `averager secret`.")
    return secret


def read_text(path: Path, what: str) -> str:
    """Takes UTF-8, and what Notepad and PowerShell write."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_LARGEST_FILE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:  # the last two: a NUL in the path, and an unknown ~user
        raise ConfigError(f"Cannot read {what}: {getattr(error, 'strerror', error)}.") from None
    if len(data) > _LARGEST_FILE_BYTES:
        raise ConfigError(f"Cannot read {what}: it is larger than 1 MiB.")
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"Cannot read {what}: line {line} is not UTF-8. Save the file as UTF-8.") from None


def variable(name: str) -> str | None:
    """An empty one counts as unset: that is what Compose makes of `NAME: ${NAME}`."""
    return os.environ.get(name, "").strip() or None


def parse_name(name: object, what: str, *, may_be_empty: bool = False) -> str:
    if not isinstance(name, str) or not (name.strip() or may_be_empty):
        raise ConfigError(f"{what} must be a{'' if may_be_empty else ' non-empty'} string, found {name!r}.")
    name = name.strip().encode(errors="backslashreplace").decode()  # protobuf refuses lone surrogates
    if len(name) > limits.NAME_CHARACTERS:
        raise ConfigError(f"{what} may have {limits.NAME_CHARACTERS} characters, found {len(name)}.")
    return name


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


def parse_bandwidth(value: object) -> float:
    return parse_number(value, "bandwidth (Mbit/s)", *limits.BANDWIDTH_MBPS)


def parse_silence(value: object) -> float:
    return parse_number(value, "silence (seconds)", *limits.SILENCE_SECONDS)


def parse_memory(value: object) -> float:
    match = _MEMORY.fullmatch(str(value).strip().lower())
    size = float(match[1]) * (1024 if match[3] else 1000) ** (2 + "mgt".index(match[2])) if match else 0
    if not 1e6 <= size < 1e18:
        raise ConfigError(
            f"memory must be a size of at least 1 MB with its unit, such as '8GB' or '512MiB'; found {value!r}."
        )
    return size


def _half_of_this_machine() -> float:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2
    except (AttributeError, ValueError, OSError):  # Windows has no `sysconf`
        return 8e9


def parse_path(text: object, what: str) -> Path:
    if not isinstance(text, str | Path) or not str(text).strip() or "\0" in str(text):
        raise ConfigError(f"{what} must be a path.")
    return Path(os.path.expanduser(str(text).strip()))


def parse_advertise(text: object) -> Address:
    address = parse_address(text, "advertise", default_port=0)
    if address.is_wildcard:
        parse_destination(text, "advertise")
    return address
