"""A peer's settings, each declared once.

A field that is made by `option` is a flag of `averager serve`, an AVERAGER_* variable and a key of the config file.
"""

import os
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, PlainValidator, ValidationError

from averager import limits
from averager.config import values
from averager.config.address import Address, parse_address, parse_advertised, parse_hosts, parse_join
from averager.config.memory import usable_memory_bytes
from averager.config.secret import parse_secret
from averager.config.values import (
    parse_choice,
    parse_name,
    parse_names,
    parse_number,
    parse_path,
    parse_size,
    parse_switch,
)
from averager.errors import ConfigError

DEFAULT_SILENCE_SECONDS = 5.0
DEFAULT_LISTEN = "127.0.0.1:7700"
DEFAULT_HTTP_PORT = 7780


def option(metavar: str, help: str, default: object = None) -> Any:
    return Field(default, title=metavar, description=help)


def parsed_by(parse: Callable[..., object], *arguments: object, unit: str = "") -> PlainValidator:
    return PlainValidator(lambda value, info: parse(value, f"{info.field_name} {unit}".strip(), *arguments))


Switch = Annotated[bool, parsed_by(parse_switch)]
FilePath = Annotated[Path | None, parsed_by(parse_path)]


class PeerSettings(BaseModel, frozen=True, extra="forbid"):
    listen: Annotated[Address | None, parsed_by(parse_address)] = option(
        "HOST:PORT", f"Where to serve. By default {DEFAULT_LISTEN}."
    )
    join: Annotated[tuple[Address, ...], PlainValidator(parse_join)] = option(
        "ADDR", "A peer of the swarm to join. May be repeated.", default=()
    )
    advertise: Annotated[Address | None, parsed_by(parse_advertised)] = option(
        "ADDR", "The address that others dial, if not --listen."
    )
    name: Annotated[str, parsed_by(parse_name)] = option("TEXT", "Shown to others. By default the host's name.")
    bandwidth: Annotated[float, parsed_by(parse_number, *limits.BANDWIDTH_MBPS, unit="(Mbit/s)")] = option(
        "MBIT/S", "A hint of this machine's link speed.", default=0.0
    )
    silence: Annotated[float, parsed_by(parse_number, *limits.SILENCE_SECONDS, unit="(seconds)")] = option(
        "SECONDS", "A peer this long silent is dead. By default 5.", default=DEFAULT_SILENCE_SECONDS
    )
    memory: Annotated[float, parsed_by(parse_size)] = option(
        "SIZE",
        "For tensors, such as 8GB. By default half the machine's, or the container's.",
        default=usable_memory_bytes() / 2,
    )
    state_dir: FilePath = option("DIR", "Where kept runs and revocations are stored.")
    insecure: Switch = option("", "Go beyond loopback without a secret.", default=False)
    outbound_only: Switch = False
    standalone: bool = False
    secret: str | None = Field(None, repr=False)

    @classmethod
    def parse(cls, given: Mapping[str, object], source_of: Callable[[str], object] | None = None) -> Self:
        """Checks each value by itself. `source_of` tells where a setting came from, for the error."""
        try:
            return cls.model_validate(without_none(given))
        except ValidationError as failure:
            first = failure.errors()[0]
        source = f"{source_of(str(first['loc'][0]))}: " if source_of else ""
        raise ConfigError(f"{source}{first.get('ctx', {}).get('error', first['msg'])}")

    @classmethod
    def of(cls, **given: object) -> Self:
        """Fills in what this machine and the environment give, and checks that the settings fit together."""
        defaults = {"name": socket.gethostname(), "silence": values.variable("AVERAGER_SILENCE")}
        settings = cls.parse(defaults | without_none(given) | {"secret": parse_secret(given.get("secret"))})
        if settings.outbound_only and (settings.listen or settings.advertise):
            raise ConfigError("An outbound-only peer has no address: drop listen and advertise, or outbound_only.")
        if settings.outbound_only and not settings.join:
            raise ConfigError("An outbound-only peer needs join: a swarm needs one reachable peer.")
        for address in (settings.listen, settings.advertise, *settings.join):
            settings.require_protection(address)
        return settings

    def require_protection(self, address: Address | None) -> None:
        if address and not (address.is_loopback or self.secret or self.insecure):
            raise ConfigError(
                f"{address.host} is beyond this machine, so a secret is needed. Make one with `averager secret` and "
                "set AVERAGER_SECRET to it on every machine. Or set insecure, to let anyone on the network join and "
                "read."
            )


class ServeSettings(PeerSettings, frozen=True):
    """What a standalone peer has besides."""

    keep: Annotated[tuple[str, ...], parsed_by(parse_names, limits.KEEPERS_A_PEER)] = option(
        "RUN", "Hold this run's model under --state-dir, while trainers come and go. May be repeated.", default=()
    )
    http: Annotated[Address | None, parsed_by(parse_address, DEFAULT_HTTP_PORT)] = option(
        "HOST:PORT", "Serve the dashboard, /metrics and /healthz here."
    )
    http_allow_host: Annotated[tuple[str, ...], parsed_by(parse_hosts)] = option(
        "NAME", "A name that --http answers to, besides local ones. May be repeated.", default=()
    )
    secret_file: FilePath = option("FILE", "Read the secret from here, in place of AVERAGER_SECRET.")
    log_format: Annotated[str, parsed_by(parse_choice, "text", "json")] = option(
        "text|json", "The format of the log. By default text.", default="text"
    )

    @classmethod
    def of(cls, **given: object) -> Self:
        state_home = values.variable("XDG_STATE_HOME") or values.variable("LOCALAPPDATA") or "~/.local/state"
        defaults = {"standalone": True, "listen": DEFAULT_LISTEN, "state_dir": os.path.join(state_home, "averager")}
        return super().of(**defaults | without_none(given))


OPTIONS = {name: field for name, field in ServeSettings.model_fields.items() if field.description}


def without_none(given: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in given.items() if value is not None}
