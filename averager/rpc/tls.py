"""Mutual TLS from one secret: everyone derives the same CA key from it, and issues their own certificate."""

import datetime
import functools
import hashlib
from dataclasses import dataclass, field

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

# Peers are dialled by address, which no certificate can vouch for. They all answer to this name instead.
SERVER_NAME = "peer.averager.invalid"

_CURVE = ec.SECP256R1()  # gRPC refuses Ed25519 certificates
_CURVE_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
_AUTHORITY = "Averager swarm"
# Wide enough that no clock can be wrong.
_NOT_BEFORE = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_NOT_AFTER = datetime.datetime(9999, 1, 1, tzinfo=datetime.UTC)


@dataclass(frozen=True)
class Credentials:
    """All in PEM."""

    authority: bytes = field(repr=False)
    certificate: bytes = field(repr=False)
    key: bytes = field(repr=False)


def issue_credentials(secret: str, identity: str) -> Credentials:
    authority_key, key = _authority_key(secret), ec.generate_private_key(_CURVE)
    authority = _draft(_AUTHORITY, authority_key).add_extension(x509.BasicConstraints(True, 0), critical=True)
    certificate = (
        _draft(identity, key)
        .add_extension(x509.BasicConstraints(False, None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
    )
    pem = serialization.Encoding.PEM
    return Credentials(
        authority.sign(authority_key, hashes.SHA256()).public_bytes(pem),
        certificate.sign(authority_key, hashes.SHA256()).public_bytes(pem),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


@functools.lru_cache(maxsize=4)
def _authority_key(secret: str) -> ec.EllipticCurvePrivateKey:
    # Anyone who connects sees a certificate to test guesses against, so each guess is made costly.
    seed = hashlib.scrypt(secret.encode(errors="surrogateescape"), salt=b"averager-ca-v1", n=2**14, r=8, p=1, dklen=48)
    return ec.derive_private_key(int.from_bytes(seed) % (_CURVE_ORDER - 1) + 1, _CURVE)


def _draft(subject: str, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    return x509.CertificateBuilder(
        issuer_name=_name(_AUTHORITY),
        subject_name=_name(subject),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=_NOT_BEFORE,
        not_valid_after=_NOT_AFTER,
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
