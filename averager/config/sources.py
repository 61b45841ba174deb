"""Where `averager serve` finds its settings: flags win over AVERAGER_* variables, and those over a TOML file."""

import os
import re
import tomllib
from pathlib import Path

from averager.config.secret import secret_from
from averager.config.settings import OPTIONS, ServeSettings, without_none
from averager.config.values import read_text, variable
from averager.errors import ConfigError
from averager.text import suggest

_FILE_VERSION = 1
VARIABLES = {name: f"AVERAGER_{name.upper()}" for name in (*OPTIONS, "config", "secret", "use_proxy")}

# What Kubernetes sets in every pod for a Service whose name begins with "averager".
_INJECTED = re.compile(r"AVERAGER_(\w+_)?(SERVICE_(HOST|PORT\w*)=.*|PORT=(tcp|udp)://.*|PORT_\d+_(TCP|UDP)\w*=.*)")


def serve_settings(config: str | None, **flags: object) -> ServeSettings:
    config = config or variable("AVERAGER_CONFIG")
    from_file = _read_file(Path(config)) if config else {}
    from_variables = without_none({name: variable(VARIABLES[name]) for name in OPTIONS if name != "secret_file"})
    if "keep" in from_variables:  # elsewhere a comma may be part of a run's name
        from_variables["keep"] = [run for run in str(from_variables["keep"]).split(",") if run.strip()]
    # Each source is checked by itself, so that an error can name it.
    ServeSettings.parse(from_variables, VARIABLES.get)
    ServeSettings.parse(flags, flag_of)
    if variable("AVERAGER_SECRET") or variable("AVERAGER_SECRET_FILE"):
        from_file.pop("secret_file", None)
    values = from_file | from_variables | without_none(flags)
    return ServeSettings.of(secret=secret_from(values.get("secret_file")), **values)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def variable_warnings() -> list[str]:
    """Only warnings, since other programs set such variables too."""
    unknown = sorted(name for name in os.environ.keys() - VARIABLES.values() if name.upper().startswith("AVERAGER_"))
    typed = (name for name in unknown if not _INJECTED.fullmatch(f"{name}={os.environ[name]}"))
    return [f"Ignoring the unknown variable {name}.{_nearest_variable(name)}" for name in typed]


def _nearest_variable(name: str) -> str:
    """Compares without the prefix, which would make any two look alike."""
    return suggest(name.upper().removeprefix("AVERAGER_"), map(str.upper, VARIABLES)).replace("'", "'AVERAGER_", 1)


def _read_file(path: Path) -> dict[str, object]:
    values: dict[str, object] = {}
    for key, value in _parse_toml(path).items():
        name = key.strip().lower().replace("-", "_")
        if name in values:
            raise ConfigError(f"{path}: {name} is set twice, once as {key!r}.")
        values[name] = value
    # The version comes first, because a newer format's keys would look like typing errors.
    if str(version := values.pop("version", _FILE_VERSION)) != str(_FILE_VERSION):
        raise ConfigError(f"{path}: this Averager reads version {_FILE_VERSION} of the format, found {version!r}.")
    for name, value in values.items():
        if isinstance(value, dict):
            raise ConfigError(f"{path}: keys go at the top level, found the table {name!r}.")
        if name == "secret":
            advice = "Set secret_file, or the variable AVERAGER_SECRET."
            raise ConfigError(f"{path}: the secret does not go in the config. {advice}")
        if name not in OPTIONS:
            hint = suggest(name, ["version", *OPTIONS]) or f" The keys are {', '.join(OPTIONS)}."
            raise ConfigError(f"{path}: unknown key {name!r}.{hint}")
    parsed = ServeSettings.parse(values, lambda _: path)
    return values | {name: path.parent / value for name, value in parsed if isinstance(value, Path)}


def _parse_toml(path: Path) -> dict[str, object]:
    text = read_text(path, f"the config file {path}")
    try:
        # Text copied from a web page has no-break spaces, which no editor shows.
        return tomllib.loads(re.sub("\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " "))
    except tomllib.TOMLDecodeError as error:
        advice = r"""Text needs straight quotes, as in name = "lab", and a Windows path single ones: 'C:\lab'"""
        raise ConfigError(f"{path} is not valid TOML: {error}. {advice}.") from None
