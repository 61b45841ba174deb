"""A gRPC server with the standard health and reflection services."""

from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from averager.address import Address
from averager.errors import ConfigError
from averager.rpc import options
from averager.rpc.interfaces import check_port
from averager.rpc.tls import Credentials
from averager.v1 import peer_pb2_grpc, trainer_pb2_grpc

Context = grpc.aio.ServicerContext[Any, Any]

_SERVICES = ("averager.v1.PeerService", "averager.v1.TrainerService")


class Server:
    def __init__(self, listen: Address, credentials: Credentials | None) -> None:
        """Binds at once, so that the port is known before anything is served."""
        check_port(listen)
        self._server = grpc.aio.server(options=options.SERVER)
        self._health = health.aio.HealthServicer()
        try:
            self.address = Address(listen.host, self._bind(str(listen), credentials))
        except RuntimeError:
            raise ConfigError(f"Cannot listen on {listen}: the port is taken.") from None

    async def start(self, peer_service: object, trainer_service: object) -> None:
        peer_pb2_grpc.add_PeerServiceServicer_to_server(peer_service, self._server)
        trainer_pb2_grpc.add_TrainerServiceServicer_to_server(trainer_service, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        for service in _SERVICES:
            await self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def stop(self, grace_seconds: float) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace_seconds)

    def _bind(self, target: str, own: Credentials | None) -> int:
        if own is None:
            return self._server.add_insecure_port(target)
        pairs = [(own.key, own.certificate)]
        return self._server.add_secure_port(target, grpc.ssl_server_credentials(pairs, own.authority, True))


def caller_identity(context: Context) -> str | None:
    """The id in the caller's certificate; None without TLS. Call this first: it segfaults once a call has ended."""
    names = list(context.auth_context().get("x509_common_name", ()))
    return names[0].decode() if names else None
