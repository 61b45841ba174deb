"""An invite as one token. docs/protocol.md has the format, which every later release must read."""

import base64
import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from averager.errors import ConfigError
from averager.identity import INVITE_PREFIX
from averager.security.credentials import Credentials, invite_subject, subject_of

_VERSION = 1
_LONGEST_TOKEN = 8192
_TOKEN = re.compile(rf"{INVITE_PREFIX}([0-9]{{1,4}})\.([A-Za-z0-9_-]+)")
_CHECKSUM_BYTES = 4
_FIELDS_OF_CREDENTIALS = 5  # the first release reads these, and ignores the rest


class Directions(NamedTuple):
    """Where an invite leads. Either may be empty."""

    join: str = ""  # addresses, with commas between them
    run: str = ""


def write_invite(invite: Credentials, directions: Directions = Directions()) -> str:  # noqa: B008
    fields = [
        invite.invite.encode(),
        invite.names_key,
        invite.key.private_numbers().private_value.to_bytes(32),
        invite.certificate.public_bytes(Encoding.DER),
        invite.authority.public_bytes(Encoding.DER),
        *(text.encode() for text in directions if any(directions)),
    ]
    body = b"".join(len(field).to_bytes(2) + field for field in fields)
    return f"{INVITE_PREFIX}{_VERSION}.{base64.urlsafe_b64encode(body + _checksum(body)).decode().rstrip('=')}"


def read_invite(token: str) -> Credentials:
    with _fields_of(token) as fields:
        return _credentials(fields[:_FIELDS_OF_CREDENTIALS])


def read_directions(token: str) -> Directions:
    with _fields_of(token) as fields:
        return Directions(*map(bytes.decode, fields[_FIELDS_OF_CREDENTIALS:][: len(Directions._fields)]))


@contextmanager
def _fields_of(token: str) -> Iterator[list[bytes]]:
    """Mail programs wrap long lines, so spaces mean nothing. No message here may show the token."""
    match = _TOKEN.fullmatch("".join(token.split())) if len(token) <= _LONGEST_TOKEN else None
    if match and int(match[1]) != _VERSION:
        raise ConfigError(f"The invite has version {int(match[1])}, and this release reads {_VERSION}. Upgrade it.")
    try:
        yield _fields(match[2] if match else "")
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
        raise ConfigError("The invite is damaged or cut short. Copy all of it again: it is one long word.") from None


def _fields(text: str) -> list[bytes]:
    data = base64.urlsafe_b64decode(text + "=" * (-len(text) % 4))
    body, fields = data[:-_CHECKSUM_BYTES], []
    if data[-_CHECKSUM_BYTES:] != _checksum(body):
        raise ValueError
    while body:
        stop = 2 + int.from_bytes(body[:2])
        fields.append(body[2:stop])
        body = body[stop:]
    return fields


def _credentials(fields: list[bytes]) -> Credentials:
    name, names_key, key_bytes, *certificates = fields
    certificate, authority = map(x509.load_der_x509_certificate, certificates)
    certificate.verify_directly_issued_by(authority)
    key = ec.derive_private_key(int.from_bytes(key_bytes), ec.SECP256R1())
    is_its_own = subject_of(certificate) == invite_subject(names_key, name.decode())
    if not (is_its_own and name and certificate.public_key() == key.public_key()):
        raise ValueError
    return Credentials(authority, certificate, key, names_key, name.decode())


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).digest()[:_CHECKSUM_BYTES]
