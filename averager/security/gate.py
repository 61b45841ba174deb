"""What every call passes: who is calling, whether they still may, and whether there is room."""

import asyncio
import datetime
import functools
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import NamedTuple

from cryptography import x509

from averager import limits
from averager.errors import AuthError, OverLimit, ProtocolError
from averager.security.credentials import NEVER, Credentials, invite_subject, subject_of
from averager.wire import pb


class Caller(NamedTuple):
    """Without TLS nothing is known of it, and it may claim to be anyone."""

    subject: str
    expires: datetime.datetime = NEVER
    revocation: pb.Revocation | None = None
    checker: Credentials | None = None

    def require_to_be(self, claimed_id: str) -> None:
        if not claimed_id:
            raise ProtocolError("the first message must say who is calling")
        if self.checker and self.checker.subject_for(claimed_id) != self.subject:
            raise AuthError("the caller's id is not one that its certificate vouches for")


class Gate:
    def __init__(self, credentials: Credentials | None) -> None:
        self._credentials = credentials
        self._revoked: dict[str, pb.Revocation] = {}  # by subject
        self._calls: dict[asyncio.Timeout, str] = {}  # their callers' subjects
        self._counts = Counter[str]()

    def revoke(self, revocation: pb.Revocation) -> None:
        """Ends that volunteer's open calls too."""
        assert self._credentials is not None
        subject = invite_subject(self._credentials.names_key, revocation.name)
        self._revoked[subject] = revocation
        for limit in [limit for limit, caller in self._calls.items() if caller == subject and not limit.expired()]:
            limit.reschedule(asyncio.get_running_loop().time())

    def identify(self, address: str, tls: Mapping[str, Iterable[bytes]]) -> Caller:
        if self._credentials is None:
            return Caller(address)
        subject, expires = _read(next(iter(tls["x509_pem_cert"])))
        return Caller(subject, expires, self._revoked.get(subject), self._credentials)

    async def admit(self, caller: Caller, serve: Callable[[], Awaitable[None]], *, even_revoked: bool) -> None:
        seconds_left = (caller.expires - datetime.datetime.now(datetime.UTC)).total_seconds()
        if seconds_left <= 0 or (caller.revocation and not even_revoked):
            raise self._invite_ended(caller)
        if len(self._calls) >= limits.STREAMS or self._counts[caller.subject] >= limits.STREAMS_A_CALLER:
            raise OverLimit(f"a peer serves {limits.STREAMS} calls at once, {limits.STREAMS_A_CALLER} for each caller")
        limit = asyncio.timeout(None if caller.expires == NEVER else seconds_left)
        self._calls[limit] = caller.subject
        self._counts[caller.subject] += 1
        try:
            async with limit:
                await serve()
        except TimeoutError:
            if limit.expired():
                raise self._invite_ended(caller) from None
            raise
        finally:
            del self._calls[limit]
            self._counts[caller.subject] -= 1
            if not self._counts[caller.subject]:
                del self._counts[caller.subject]

    def _invite_ended(self, caller: Caller) -> AuthError:
        return AuthError(f"the invite has {'been revoked' if caller.subject in self._revoked else 'expired'}")


@functools.lru_cache(maxsize=limits.PEERS)
def _read(pem: bytes) -> tuple[str, datetime.datetime]:
    certificate = x509.load_pem_x509_certificate(pem)
    return subject_of(certificate), certificate.not_valid_after_utc
