"""One member's certificate and key, and what it can check with them."""

import datetime
import hashlib
import hmac
from dataclasses import dataclass

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from averager.identity import fold, invite_of
from averager.wire import pb

# Peers are dialled by address, which no certificate can vouch for. They answer to these names instead.
ANY_MEMBER = "peer.averager.invalid"
ANY_HOLDER = "holder.averager.invalid"

NEVER = datetime.datetime(9999, 1, 1, tzinfo=datetime.UTC)
_INVITED = "invite-"
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True, repr=False)
class Credentials:
    authority: x509.Certificate
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey
    names_key: bytes  # all members have it. It keys the hash of invites' names.
    invite: str  # its name; empty for a holder of the secret

    def in_pem(self) -> tuple[bytes, bytes, bytes]:
        """The authority, the key and the certificate."""
        key = self.key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return self.authority.public_bytes(_PEM), key, self.certificate.public_bytes(_PEM)

    @property
    def expires(self) -> datetime.datetime:
        return self.certificate.not_valid_after_utc

    @property
    def swarm_id(self) -> str:
        """Tells one swarm's files from another's."""
        return hashlib.sha256(self.names_key).hexdigest()[:16]

    def why_expired(self) -> str | None:
        """None while they are valid by this machine's clock."""
        return self.expiry_reason() if datetime.datetime.now(datetime.UTC) >= self.expires else None

    def expiry_reason(self) -> str:
        return f"the invite for {self.invite!r} expired on {self.expires:%Y-%m-%d at %H:%M} UTC. Ask for a new one"

    def server_name(self, member_id: str) -> str:
        """The DNS name that only a peer entitled to this id has in its certificate."""
        invite = invite_of(member_id)
        return server_name_of(invite_subject(self.names_key, invite)) if invite else ANY_HOLDER

    def subject_for(self, member_id: str) -> str:
        """The subject that a certificate must have to be entitled to this id."""
        invite = invite_of(member_id)
        return invite_subject(self.names_key, invite) if invite or is_invited(member_id) else member_id

    def is_genuine(self, signed: pb.Revocation | pb.SignedDirective) -> bool:
        text = revocation_text(signed.name) if isinstance(signed, pb.Revocation) else directive_text(signed.directive)
        key = self.authority.public_key()
        assert isinstance(key, ec.EllipticCurvePublicKey)
        try:
            key.verify(signed.signature, text, ec.ECDSA(hashes.SHA256()))
        except InvalidSignature:
            return False
        return True


def invite_subject(names_key: bytes, name: str) -> str:
    """A keyed hash, since a server shows its certificate to anyone who connects."""
    return _INVITED + hmac.digest(names_key, fold(name).encode(), "sha256")[:16].hex()


def is_invited(subject: str) -> bool:
    return subject.startswith(_INVITED)


def subject_of(certificate: x509.Certificate) -> str:
    return "".join(str(name.value) for name in certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME))


def server_name_of(subject: str) -> str:
    return f"{subject}.averager.invalid"


def revocation_text(name: str) -> bytes:
    return f"averager-revocation-v1:{name}".encode()


def directive_text(directive: bytes) -> bytes:
    return b"averager-directive-v1:" + directive
