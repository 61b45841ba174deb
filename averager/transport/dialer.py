"""Outgoing connections, and greetings whose failure says what to fix."""

import asyncio
import os
import socket
import ssl

import grpc

from averager.config.address import parse_address
from averager.config.values import parse_switch
from averager.errors import ConfigError, ProtocolError
from averager.identity import fold
from averager.security.credentials import ANY_MEMBER, Credentials
from averager.transport import options
from averager.transport.streams import ERROR_STATUSES, StreamClosed, unary
from averager.wire import greetings, pb
from averager.wire.checks import check_greeting
from averager.wire.greetings import Cause, DialFailure, GreetingResult, bare_greeting

_SAME_SECRET = "Give every peer and trainer the same one, or an invite made with it, in AVERAGER_SECRET"


class Dialer:
    def __init__(self, credentials: Credentials | None) -> None:
        self._credentials = credentials
        # Left to itself, gRPC sends even loopback traffic to whatever `http_proxy` names.
        use_proxy = parse_switch(os.environ.get("AVERAGER_USE_PROXY") or False, "AVERAGER_USE_PROXY")
        self._options: list[tuple[str, int | str]] = [*options.CHANNEL, ("grpc.enable_http_proxy", int(use_proxy))]

    def channel(self, address: str, peer: str = "") -> grpc.aio.Channel:
        """A connection of its own, which the caller closes. With `peer`, the server must be entitled to that id."""
        target = f"dns:///{address}"  # a bare "unix:7700" would be read as a scheme
        if (own := self._credentials) is None:
            return grpc.aio.insecure_channel(target, self._options)
        override = "grpc.ssl_target_name_override", own.server_name(peer) if peer else ANY_MEMBER
        return grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(*own.in_pem()), [*self._options, override])

    async def greet(self, address: str, greeting: pb.Greeting | None, timeout_seconds: float) -> GreetingResult:
        """On a fresh connection, so that the backoff after an earlier failure cannot fail it."""
        if self._credentials and (reason := self._credentials.why_expired()):
            return DialFailure(Cause.INVITE, reason)
        greeting = greeting or bare_greeting()
        if self._credentials and not greeting.callee:
            timeout_seconds *= 2  # it takes two connections
        try:
            async with asyncio.timeout(timeout_seconds):
                return await self._greet(address, greeting)
        except TimeoutError:
            return DialFailure(Cause.PORT, f"no answer in {timeout_seconds:g} s (a firewall, NAT, or a frozen peer)")

    async def _greet(self, address: str, greeting: pb.Greeting) -> GreetingResult:
        try:
            answer = await self._proven_answer(address, greeting)
        except StreamClosed as error:
            if error.code == grpc.StatusCode.UNIMPLEMENTED:
                return DialFailure(Cause.VERSION, "the gRPC server there does not speak Averager's protocol version 1")
            if error.code in ERROR_STATUSES:
                return DialFailure(Cause.PORT, f"it refuses this side's greeting: {error}")
            trouble = await self._diagnose(address) or await self._diagnose_no_secret(address)
            return trouble or DialFailure(Cause.PORT, "it is starting, stopping, or not a peer of this swarm")
        return greetings.version_mismatch(answer) or self._own_revocation(answer) or _malformed(answer) or answer

    async def _proven_answer(self, address: str, greeting: pb.Greeting) -> pb.Greeting:
        """gRPC shows a client nothing of the server's certificate. It can only demand a name, once it knows which."""
        if (own := self._credentials) is None:
            return await self._ask(address, greeting)
        claimed = greeting.callee or (await self._ask(address, bare_greeting())).peer.id
        answer = await self._ask(address, greeting, claimed)
        if answer.peer.id and not (claimed and own.server_name(answer.peer.id) == own.server_name(claimed)):
            raise StreamClosed(grpc.StatusCode.UNAVAILABLE, "it is not who it says")
        return answer

    async def _ask(self, address: str, greeting: pb.Greeting, peer: str = "") -> pb.Greeting:
        async with self.channel(address, peer) as channel:
            return await unary(channel, "PeerService/Greet", greeting, pb.Greeting)

    def _own_revocation(self, answer: pb.Greeting) -> DialFailure | None:
        own = self._credentials
        if own and own.invite and any(r.name == fold(own.invite) and own.is_genuine(r) for r in answer.revocations):
            return DialFailure(Cause.INVITE, greetings.revoked_reason(own.invite), tuple(answer.revocations))
        return None

    async def _diagnose(self, address: str) -> DialFailure | None:
        """gRPC says little more than "socket closed", so this takes the same steps by hand."""
        try:
            host, port = parse_address(address)
            _, writer = await asyncio.open_connection(host, port)
        except (socket.gaierror, UnicodeError, ConfigError):
            return DialFailure(Cause.NAME, "its host name does not resolve")
        except OSError as error:
            refused = isinstance(error, ConnectionRefusedError) or error.errno is None
            return greetings.CLOSED_PORT if refused else DialFailure(Cause.PORT, os.strerror(error.errno or 0).lower())
        try:
            return await self._diagnose_secret(writer)
        finally:
            writer.transport.abort()

    async def _diagnose_secret(self, writer: asyncio.StreamWriter) -> DialFailure | None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.set_alpn_protocols(["h2"])
        if self._credentials:
            context.load_verify_locations(cadata=self._credentials.in_pem()[0].decode())
        try:
            await writer.start_tls(context, server_hostname=ANY_MEMBER)
        except ssl.SSLCertVerificationError:
            problem = "its secret differs from this one" if self._credentials else "it needs a secret, and none is set"
            return DialFailure(Cause.SECRET, f"{problem}. {_SAME_SECRET}")
        except OSError:
            pass
        return None

    async def _diagnose_no_secret(self, address: str) -> DialFailure | None:
        """A peer without TLS mostly just resets a handshake, so only a greeting in the clear tells. It is empty."""
        if self._credentials is None:
            return None
        try:
            await Dialer(None)._ask(address, pb.Greeting())
        except StreamClosed:
            return None
        return DialFailure(Cause.SECRET, f"it runs without a secret, and one is set here. {_SAME_SECRET}")


def _malformed(answer: pb.Greeting) -> DialFailure | None:
    try:
        check_greeting(answer)
    except ProtocolError as error:
        return DialFailure(Cause.PORT, f"its answer is malformed: {error}")
    return None if answer.peer.id else DialFailure(Cause.PORT, "it does not say who it is")
