"""The options of `averager serve`: flags over AVERAGER_* variables over a TOML file."""

import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from averager import settings
from averager.address import Address, parse_address, parse_join
from averager.errors import ConfigError, suggest

DEFAULT_LISTEN = "127.0.0.1:7700"
DEFAULT_HTTP_PORT = 7780
_FILE_VERSION = 1
_LOG_FORMATS = ("text", "json")

Values = dict[str, object]


@dataclass(frozen=True)
class ServeSettings:
    peer: settings.PeerSettings
    http: Address | None
    log_format: str


def _parse_http(text: object) -> Address:
    return parse_address(text, "http", DEFAULT_HTTP_PORT)


def _parse_log_format(text: object) -> str:
    if (word := str(text).strip().lower()) not in _LOG_FORMATS:
        raise ConfigError(f"log_format must be 'text' or 'json', found {text!r}.{suggest(word, _LOG_FORMATS)}")
    return word


def _default_state_dir() -> str:
    home = settings.variable("XDG_STATE_HOME") or settings.variable("LOCALAPPDATA") or "~/.local/state"
    return os.path.join(home, "averager")


OPTIONS: dict[str, Callable[[object], object]] = {
    "listen": partial(parse_address, what="listen"),
    "join": parse_join,
    "advertise": settings.parse_advertise,
    "http": _parse_http,
    "name": partial(settings.parse_name, what="name"),
    "bandwidth": settings.parse_bandwidth,
    "silence": settings.parse_silence,
    "memory": settings.parse_memory,
    "state_dir": partial(settings.parse_path, what="state_dir"),
    "secret_file": partial(settings.parse_path, what="secret_file"),
    "insecure": partial(settings.parse_switch, what="insecure"),
    "log_format": _parse_log_format,
}
VARIABLES = [f"AVERAGER_{name.upper()}" for name in (*OPTIONS, "config", "secret", "use_proxy")]

# What Kubernetes sets in every pod for a Service whose name begins with "averager".
_INJECTED = re.compile(r"AVERAGER_(\w+_)?(SERVICE_(HOST|PORT\w*)=.*|PORT=(tcp|udp)://.*|PORT_\d+_(TCP|UDP)\w*=.*)")


def serve_settings(config: str | None, **flags: object) -> ServeSettings:
    values = {"listen": DEFAULT_LISTEN, "state_dir": _default_state_dir(), **_gather(config, flags)}
    http, log_format = values.pop("http", None), values.pop("log_format", "text")
    secret = secret_from(values.pop("secret_file", None))
    return ServeSettings(
        peer=settings.peer_settings(standalone=True, secret=secret, **values),  # type: ignore[arg-type]
        http=None if http is None else _parse_http(http),
        log_format=_parse_log_format(log_format),
    )


def _gather(config: str | None, flags: Mapping[str, object]) -> Values:
    """Each value is checked where it stands, so that an error can name its source."""
    config = config or settings.variable("AVERAGER_CONFIG")
    from_file = _read_file(Path(config)) if config else {}
    if settings.variable("AVERAGER_SECRET") or settings.variable("AVERAGER_SECRET_FILE"):
        from_file.pop("secret_file", None)
    from_variables = {name: settings.variable(f"AVERAGER_{name.upper()}") for name in OPTIONS if name != "secret_file"}
    return {
        **from_file,
        **_checked(from_variables, lambda name: f"AVERAGER_{name.upper()}"),
        **_checked(flags, lambda name: f"--{name.replace('_', '-')}"),
    }


def secret_from(path: object) -> str | None:
    """The secret in a file, or without one the secret of the environment."""
    return settings.parse_secret(
        None if path is None else settings.read_secret(settings.parse_path(path, "secret_file"))
    )


def variable_warnings() -> list[str]:
    """Only warnings, since other programs set such variables too."""
    return [
        f"Ignoring the unknown variable {name}.{_nearest_variable(name)}"
        for name, value in sorted(os.environ.items())
        if name.upper().startswith("AVERAGER_") and name not in VARIABLES and not _INJECTED.fullmatch(f"{name}={value}")
    ]


def _nearest_variable(name: str) -> str:
    """Compares without the prefix, which would make any two look alike."""
    hint = suggest(name.upper().removeprefix("AVERAGER_"), (known.removeprefix("AVERAGER_") for known in VARIABLES))
    return hint.replace("'", "'AVERAGER_", 1)


def _checked(values: Mapping[str, object], source_of: Callable[[str], str]) -> Values:
    given = {name: value for name, value in values.items() if value is not None}
    for name, value in given.items():
        try:
            OPTIONS[name](value)
        except ConfigError as error:
            raise ConfigError(f"{source_of(name)}: {error}") from None
    return given


def _read_file(path: Path) -> Values:
    values: Values = {}
    for key, value in _parse_toml(path).items():
        name = key.strip().lower().replace("-", "_")
        if name in values:
            raise ConfigError(f"{path}: {name} is set twice, once as {key!r}.")
        values[name] = value
    # First, because a newer format's keys would look like typing errors.
    if str(version := values.pop("version", _FILE_VERSION)) != str(_FILE_VERSION):
        raise ConfigError(f"{path}: this Averager reads version {_FILE_VERSION} of the format, found {version!r}.")
    for name, value in values.items():
        if problem := _key_problem(name, value):
            raise ConfigError(f"{path}: {problem}")
    _checked(values, lambda _: str(path))
    for name in {"secret_file", "state_dir"} & values.keys():
        values[name] = str(path.parent / settings.parse_path(values[name], name))
    return values


def _parse_toml(path: Path) -> Values:
    text = settings.read_text(path, f"the config file {path}")
    try:
        # Text copied from a web page has no-break spaces, which no editor shows.
        return tomllib.loads(re.sub("\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " "))
    except tomllib.TOMLDecodeError as error:
        advice = r"""Text needs straight quotes, as in name = "lab", and a Windows path single ones: 'C:\lab'"""
        raise ConfigError(f"{path} is not valid TOML: {error}. {advice}.") from None


def _key_problem(name: str, value: object) -> str | None:
    if isinstance(value, dict):
        return f"keys go at the top level, found the table {name!r}."
    if name == "secret":
        return "the secret does not go in the config. Set secret_file, or the variable AVERAGER_SECRET."
    if name not in OPTIONS:
        hint = suggest(name, ["version", *OPTIONS]) or f" The keys are {', '.join(OPTIONS)}."
        return f"unknown key {name!r}.{hint}"
    return None
