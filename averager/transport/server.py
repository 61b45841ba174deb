"""A gRPC server on which every call passes the gate."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from grpc_health.v1 import health_pb2

from averager.config.address import Address
from averager.errors import AveragerError, ConfigError, report_crash
from averager.security.credentials import Credentials
from averager.security.gate import Caller, Gate
from averager.transport import options
from averager.transport.interfaces import bind
from averager.transport.standard_services import Health, Reflection
from averager.transport.streams import STATUSES, Stream, StreamClosed
from averager.v1 import peer_pb2, trainer_pb2

# Each method of a service is one of these, and parses its own messages: gRPC would only log one that it cannot.
Method = Callable[[Stream, Caller], Awaitable[None]]

_OWN_SERVICES = (
    peer_pb2.DESCRIPTOR.services_by_name["PeerService"],
    trainer_pb2.DESCRIPTOR.services_by_name["TrainerService"],
)
_SERVICES = (*_OWN_SERVICES, Health.DESCRIPTOR, Reflection.DESCRIPTOR)


class Server:
    def __init__(self, listen: Address, credentials: Credentials | None) -> None:
        """Binds at once, so that the port is known before anything is served."""
        bind(listen).close()  # gRPC would not say why it cannot
        self.gate = Gate(credentials)
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
        self._server = grpc.aio.server(options=options.SERVER)
        self._health = Health()
        try:
            self.address = Address(listen.host, self._bind(str(listen), credentials))
        except RuntimeError:
            raise ConfigError(f"Cannot listen on {listen}: the port is taken.") from None

    async def start(self, peer_service: object, trainer_service: object) -> None:
        reflection = Reflection([service.full_name for service in _SERVICES])
        servicers = peer_service, trainer_service, self._health, reflection
        self._server.add_generic_rpc_handlers(list(map(self._handlers, _SERVICES, servicers)))
        for service in _OWN_SERVICES:
            await self._health.servicer.set(service.full_name, health_pb2.HealthCheckResponse.SERVING)
        starting = asyncio.ensure_future(self._server.start())
        try:
            await asyncio.shield(starting)  # gRPC can stop a server, and free its port, only once that has started
        except asyncio.CancelledError:
            await starting
            await self.stop(0)
            raise

    async def stop(self, grace_seconds: float) -> None:
        await self._health.servicer.enter_graceful_shutdown()
        await self._server.stop(grace_seconds)

    def _handlers(self, service: ServiceDescriptor, servicer: object) -> grpc.GenericRpcHandler:
        methods = [method for method in service.methods if hasattr(servicer, method.name)]  # gRPC's may gain more
        handlers = {method.name: self._handler(method, getattr(servicer, method.name)) for method in methods}
        return grpc.method_handlers_generic_handler(service.full_name, handlers)

    def _handler(self, method: MethodDescriptor, serve: Method) -> "grpc.RpcMethodHandler[Any, Any]":
        """On the wire a unary call is a stream of one message."""
        is_greeting = method.name == "Greet"  # which is how a volunteer learns of their revocation

        async def handle(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            caller = self.gate.identify(context.peer(), context.auth_context())  # first: both segfault after the call
            try:
                await self.gate.admit(caller, lambda: serve(Stream(context), caller), even_revoked=is_greeting)
            except Exception as error:
                with suppress(grpc.aio.InternalError):  # gRPC takes no status while a write is in flight
                    await context.abort(*_status_for(error))

        return grpc.stream_stream_rpc_method_handler(handle)

    def _bind(self, target: str, own: Credentials | None) -> int:
        if own is None:
            return self._server.add_insecure_port(target)
        authority, key, certificate = own.in_pem()
        return self._server.add_secure_port(target, grpc.ssl_server_credentials([(key, certificate)], authority, True))


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback if a caller dies just as its call's status is sent, which in a swarm is no error."""
    is_unsent = record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError)
    return not (is_unsent and any(service.full_name in record.getMessage() for service in _SERVICES))


def _status_for(error: Exception) -> tuple[grpc.StatusCode, str]:
    if isinstance(error, StreamClosed):
        return error.code, str(error)
    reason = str(error) if isinstance(error, AveragerError) else report_crash("a call's handler", error)
    return next(code for kind, code in STATUSES.items() if isinstance(error, kind)), reason[:1000]
