"""Finding the secret: in an argument, a file or the environment. No message here may show its value."""

import os
from pathlib import Path

from averager.config.values import parse_path, read_text, variable
from averager.errors import ConfigError
from averager.identity import is_invite

SHORTEST_SECRET = 16


def parse_secret(secret: object) -> str | None:
    """Without a value, takes the environment's."""
    if secret is None and (secret := _secret_from_environment()) is None:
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


def secret_from(path: object) -> str | None:
    """The secret in a file or, without one, the environment's."""
    return parse_secret(None if path is None else _read_secret(parse_path(path, "secret_file")))


def _secret_from_environment() -> str | None:
    secret, path = variable("AVERAGER_SECRET"), variable("AVERAGER_SECRET_FILE")
    if secret and path:
        raise ConfigError("Both AVERAGER_SECRET and AVERAGER_SECRET_FILE are set. Unset one of them.")
    return _read_secret(Path(path)) if path else secret


def _read_secret(path: Path) -> str:
    # The path stays out of the messages, in case the secret itself was given in its place.
    secret = read_text(path, "the secret file").strip()
    if (lines := len(secret.splitlines())) != 1 and not is_invite(secret):  # a mail program may have wrapped that
        raise ConfigError(f"The secret file must hold one line, found {lines}. Write one with `averager secret`.")
    return secret
