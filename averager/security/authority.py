"""What only the secret can do. Everyone who has it derives the same certificate authority."""

import datetime
import functools
import hashlib
import hmac

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from averager.identity import fold
from averager.security import credentials
from averager.security.credentials import NEVER, Credentials
from averager.wire import pb

_CURVE = ec.SECP256R1()  # gRPC refuses Ed25519 certificates
_CURVE_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
_ECDSA = ec.ECDSA(hashes.SHA256())
_NAME = "Averager swarm"
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)  # so that no clock can be early


class Authority:
    def __init__(self, secret: str) -> None:
        seed = _stretch(secret)
        self._key = ec.derive_private_key(int.from_bytes(seed) % (_CURVE_ORDER - 1) + 1, _CURVE)
        self._names_key = hmac.digest(seed, b"names", "sha256")[:16]

    def holder(self, own_id: str) -> Credentials:
        return self._issue(own_id, credentials.ANY_HOLDER, NEVER, invite="")

    def invite(self, name: str, expires: datetime.datetime = NEVER) -> Credentials:
        subject = credentials.invite_subject(self._names_key, name)
        return self._issue(subject, credentials.server_name_of(subject), expires, invite=name)

    def revoke(self, name: str) -> pb.Revocation:
        signature = self._key.sign(credentials.revocation_text(fold(name)), _ECDSA)
        return pb.Revocation(name=fold(name), signature=signature)

    def sign(self, directive: pb.Directive) -> pb.SignedDirective:
        signature = self._key.sign(credentials.directive_text(data := directive.SerializeToString()), _ECDSA)
        return pb.SignedDirective(directive=data, signature=signature)

    def _issue(self, subject: str, server_name: str, expires: datetime.datetime, *, invite: str) -> Credentials:
        key, names = ec.generate_private_key(_CURVE), [x509.DNSName(credentials.ANY_MEMBER), x509.DNSName(server_name)]
        own = _builder(_NAME, self._key, NEVER).add_extension(x509.BasicConstraints(True, 0), critical=True)
        issued = (
            _builder(subject, key, expires)
            .add_extension(x509.BasicConstraints(False, None), critical=True)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
        )
        authority, certificate = (builder.sign(self._key, hashes.SHA256()) for builder in (own, issued))
        return Credentials(authority, certificate, key, self._names_key, invite)


@functools.lru_cache(maxsize=4)
def _stretch(secret: str) -> bytes:
    # Anyone who connects sees a certificate to test guesses against, so each guess is made costly.
    return hashlib.scrypt(secret.encode(errors="surrogateescape"), salt=b"averager-ca-v1", n=2**14, r=8, p=1, dklen=48)


def _builder(subject: str, key: ec.EllipticCurvePrivateKey, expires: datetime.datetime) -> x509.CertificateBuilder:
    return x509.CertificateBuilder(
        issuer_name=_name(_NAME),
        subject_name=_name(subject),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=_EPOCH,
        not_valid_after=expires,
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
