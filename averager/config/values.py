"""Values as people give them. Each parser takes a value and its setting's name, and raises `ConfigError`."""

import json
import math
import numbers
import os
import re
from pathlib import Path

import pydantic

from averager import limits
from averager.errors import ConfigError
from averager.text import suggest

_LARGEST_FILE_BYTES = 2**20
_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?)\s*([mgt])(i?)b?")


def parse_name(name: object, what: str, *, may_be_empty: bool = False) -> str:
    if not isinstance(name, str) or not (name.strip() or may_be_empty):
        raise ConfigError(f"{what} must be a{'' if may_be_empty else ' non-empty'} string, found {name!r}.")
    name = name.strip().encode(errors="backslashreplace").decode()  # protobuf refuses lone surrogates
    if len(name) > limits.NAME_CHARACTERS:
        raise ConfigError(f"{what} may have {limits.NAME_CHARACTERS} characters, found {len(name)}.")
    return name


def parse_names(names: object, what: str, most: int) -> tuple[str, ...]:
    """One name, or a list."""
    parsed = dict.fromkeys(parse_name(name, what) for name in (names if isinstance(names, list | tuple) else [names]))
    if len(parsed) > most:
        raise ConfigError(f"{what} may have {most} names, found {len(parsed)}.")
    return tuple(parsed)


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


def parse_size(value: object, what: str) -> float:
    match = _SIZE.fullmatch(str(value).strip().lower())
    size = float(match[1]) * (1024 if match[3] else 1000) ** (2 + "mgt".index(match[2])) if match else 0
    if not 1e6 <= size < 1e18:
        raise ConfigError(
            f"{what} must be a size of at least 1 MB with its unit, such as '8GB' or '512MiB'; found {value!r}."
        )
    return size


def parse_path(text: object, what: str) -> Path:
    if not isinstance(text, str | os.PathLike) or not (path := os.fsdecode(text).strip()) or "\0" in path:
        raise ConfigError(f"{what} must be a path.")
    return Path(os.path.expanduser(path))


def variable(name: str) -> str | None:
    """An empty one counts as unset: that is what Compose makes of `NAME: ${NAME}`."""
    return os.environ.get(name, "").strip() or None


def parse_switch(value: object, what: str) -> bool:
    """Strict, since a truthy "false" would turn `insecure` on."""
    try:
        return pydantic.TypeAdapter(bool).validate_python(str(value).strip())
    except pydantic.ValidationError:
        raise ConfigError(f"{what} must be true or false, found {value!r}.") from None


def parse_choice(value: object, what: str, *choices: str) -> str:
    if (word := str(value).strip().lower()) not in choices:
        raise ConfigError(f"{what} must be {' or '.join(map(repr, choices))}, found {value!r}.{suggest(word, choices)}")
    return word


def read_text(path: Path, what: str) -> str:
    """Takes UTF-8, and what Notepad and PowerShell write."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_LARGEST_FILE_BYTES + 1)
        if len(data) <= _LARGEST_FILE_BYTES:
            return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"Cannot read {what}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    except (OSError, ValueError, RuntimeError) as error:  # the last two: a NUL in the path, and an unknown ~user
        raise ConfigError(f"Cannot read {what}: {getattr(error, 'strerror', error)}.") from None
    raise ConfigError(f"Cannot read {what}: it is larger than 1 MiB.")
