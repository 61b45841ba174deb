"""Outgoing connections, and greetings whose failure says what to mend."""

import asyncio
import os
import socket
import ssl

import grpc

from averager.address import parse_address
from averager.errors import ConfigError
from averager.rpc import options
from averager.rpc.streams import StreamClosed, unary
from averager.rpc.tls import SERVER_NAME, Credentials
from averager.settings import parse_switch
from averager.swarm.contacts import Answer, Cause, Trouble
from averager.swarm.view import OLDEST_PROTOCOL_VERSION, PROTOCOL_VERSION
from averager.v1 import peer_pb2_grpc, swarm_pb2

_SAME_SECRET = "Give every peer and trainer the same one, in AVERAGER_SECRET"


class Dialer:
    def __init__(self, credentials: Credentials | None) -> None:
        self._credentials = credentials
        # Left to itself, gRPC sends even loopback traffic to whatever `http_proxy` names.
        use_proxy = parse_switch(os.environ.get("AVERAGER_USE_PROXY") or False, "AVERAGER_USE_PROXY")
        self._options: list[tuple[str, int | str]] = [
            *options.CHANNEL,
            ("grpc.enable_http_proxy", int(use_proxy)),
        ]

    def channel(self, address: str) -> grpc.aio.Channel:
        """A connection of its own, which the caller closes."""
        target = f"dns:///{address}"  # a bare "unix:7700" would be read as a scheme
        if (own := self._credentials) is None:
            return grpc.aio.insecure_channel(target, self._options)
        credentials = grpc.ssl_channel_credentials(own.authority, own.key, own.certificate)
        override = ("grpc.ssl_target_name_override", SERVER_NAME)
        return grpc.aio.secure_channel(target, credentials, [*self._options, override])

    async def greet(self, address: str, greeting: swarm_pb2.Greeting | None, timeout_seconds: float) -> Answer:
        """On a fresh connection, so that no earlier failure's backoff stands in for an answer."""
        greeting = greeting or swarm_pb2.Greeting(version=PROTOCOL_VERSION, oldest_version=OLDEST_PROTOCOL_VERSION)
        try:
            async with asyncio.timeout(timeout_seconds):
                return await self._greet(address, greeting)
        except TimeoutError:
            return Trouble(Cause.PORT, f"no answer in {timeout_seconds:g} s (a firewall, NAT, or a frozen peer)")

    async def _greet(self, address: str, greeting: swarm_pb2.Greeting) -> Answer:
        try:
            async with self.channel(address) as channel:
                answer: swarm_pb2.Greeting = await unary(peer_pb2_grpc.PeerServiceStub(channel).Greet, greeting, None)
        except StreamClosed as error:
            if error.code == grpc.StatusCode.UNIMPLEMENTED:
                return Trouble(Cause.VERSION, "the gRPC server there does not speak Averager's protocol version 1")
            trouble = await self._diagnose(address) or await self._diagnose_no_secret(address)
            return trouble or Trouble(Cause.PORT, "it is starting, stopping, or not a peer")
        return version_trouble(answer) or answer

    async def _diagnose(self, address: str) -> Trouble | None:
        """gRPC says little more than "socket closed", so this takes the same steps by hand."""
        try:
            host, port = parse_address(address)
            _, writer = await asyncio.open_connection(host, port)
        except (socket.gaierror, UnicodeError, ConfigError):
            return Trouble(Cause.NAME, "its host name does not resolve")
        except OSError as error:
            refused = isinstance(error, ConnectionRefusedError) or error.errno is None
            why = "nothing listens on that port" if refused else os.strerror(error.errno or 0).lower()
            return Trouble(Cause.PORT, why)
        try:
            return await self._diagnose_secret(writer)
        finally:
            writer.transport.abort()

    async def _diagnose_secret(self, writer: asyncio.StreamWriter) -> Trouble | None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.set_alpn_protocols(["h2"])
        if self._credentials:
            context.load_verify_locations(cadata=self._credentials.authority.decode())
        try:
            await writer.start_tls(context, server_hostname=SERVER_NAME)
        except ssl.SSLCertVerificationError:
            problem = "its secret differs from this one" if self._credentials else "it needs a secret, and none is set"
            return Trouble(Cause.SECRET, f"{problem}. {_SAME_SECRET}")
        except OSError:
            pass
        return None

    async def _diagnose_no_secret(self, address: str) -> Trouble | None:
        """A peer without TLS mostly just resets a handshake, so only a greeting in the clear tells. It is empty."""
        if self._credentials is None:
            return None
        try:
            async with Dialer(None).channel(address) as channel:
                await unary(peer_pb2_grpc.PeerServiceStub(channel).Greet, swarm_pb2.Greeting(), None)
        except StreamClosed:
            return None
        return Trouble(Cause.SECRET, f"it runs without a secret, and one is set here. {_SAME_SECRET}")


def version_trouble(greeting: swarm_pb2.Greeting) -> Trouble | None:
    if greeting.version >= OLDEST_PROTOCOL_VERSION and greeting.oldest_version <= PROTOCOL_VERSION:
        return None
    return Trouble(
        Cause.VERSION,
        f"it speaks protocol versions {greeting.oldest_version} to {greeting.version}, and this side "
        f"{OLDEST_PROTOCOL_VERSION} to {PROTOCOL_VERSION}. Upgrade the older one",
    )
