"""What every call passes: who is calling, whether they still may, and one status for each kind of refusal."""

import asyncio
import datetime
import functools
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc
from cryptography import x509

from averager import limits
from averager.errors import AuthError, OverLimit, ProtocolError
from averager.security.credentials import NEVER, Credentials, invite_subject, subject_of
from averager.transport.streams import StreamClosed
from averager.wire import pb

Context = grpc.aio.ServicerContext[Any, Any]

_STATUSES = {
    AuthError: grpc.StatusCode.PERMISSION_DENIED,
    OverLimit: grpc.StatusCode.RESOURCE_EXHAUSTED,
    ProtocolError: grpc.StatusCode.INVALID_ARGUMENT,
}


@dataclass(frozen=True, slots=True)
class Caller:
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

    async def admit(self, context: Context, serve: Callable[[Caller], Awaitable[Any]], *, even_revoked: bool) -> Any:
        caller = self._identify(context)
        try:
            return await self._serve(caller, serve, even_revoked)
        except StreamClosed as error:
            await context.abort(error.code, str(error))
        except (AuthError, OverLimit, ProtocolError) as error:
            status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
            await context.abort(status, str(error)[:1000])

    async def _serve(self, caller: Caller, serve: Callable[[Caller], Awaitable[Any]], even_revoked: bool) -> Any:
        seconds_left = (caller.expires - datetime.datetime.now(datetime.UTC)).total_seconds()
        if seconds_left <= 0 or (caller.revocation and not even_revoked):
            raise self._lapsed(caller)
        if len(self._calls) >= limits.STREAMS or self._counts[caller.subject] >= limits.STREAMS_A_CALLER:
            raise OverLimit(f"a peer serves {limits.STREAMS} calls at once, {limits.STREAMS_A_CALLER} for each caller")
        limit = asyncio.timeout(None if caller.expires == NEVER else seconds_left)
        self._calls[limit] = caller.subject
        self._counts[caller.subject] += 1
        try:
            async with limit:
                return await serve(caller)
        except TimeoutError:
            if limit.expired():
                raise self._lapsed(caller) from None
            raise
        finally:
            del self._calls[limit]
            self._counts[caller.subject] -= 1
            if not self._counts[caller.subject]:
                del self._counts[caller.subject]

    def _lapsed(self, caller: Caller) -> AuthError:
        return AuthError(f"the invite has {'been revoked' if caller.subject in self._revoked else 'expired'}")

    def _identify(self, context: Context) -> Caller:
        """Before anything is awaited: these two methods segfault once a call has ended."""
        if self._credentials is None:
            return Caller(context.peer())
        subject, expires = _read(next(iter(context.auth_context()["x509_pem_cert"])))
        return Caller(subject, expires, self._revoked.get(subject), self._credentials)


@functools.lru_cache(maxsize=limits.PEERS)
def _read(pem: bytes) -> tuple[str, datetime.datetime]:
    certificate = x509.load_pem_x509_certificate(pem)
    return subject_of(certificate), certificate.not_valid_after_utc
