"""gRPC's health and reflection services in the form of Averager's own, so that their calls pass the gate too."""

from collections.abc import AsyncIterator, Sequence

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from averager.security.gate import Caller
from averager.transport.streams import Stream, StreamClosed


class Health:
    DESCRIPTOR = health_pb2.DESCRIPTOR.services_by_name["Health"]

    def __init__(self) -> None:
        self.servicer = health.aio.HealthServicer()

    async def Check(self, stream: Stream, caller: Caller) -> None:
        request = await stream.expect(health_pb2.HealthCheckRequest)
        await stream.send(await self.servicer.Check(request, _Context(stream)))

    async def Watch(self, stream: Stream, caller: Caller) -> None:
        await self.servicer.Watch(await stream.expect(health_pb2.HealthCheckRequest), _Context(stream))


class Reflection:
    DESCRIPTOR = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]

    def __init__(self, services: Sequence[str]) -> None:
        self._servicer = reflection.aio.ReflectionServicer(services)

    async def ServerReflectionInfo(self, stream: Stream, caller: Caller) -> None:
        async def requests() -> AsyncIterator[reflection_pb2.ServerReflectionRequest]:
            while (request := await stream.receive(reflection_pb2.ServerReflectionRequest)) is not None:
                yield request

        async for answer in self._servicer.ServerReflectionInfo(requests(), _Context(stream)):
            await stream.send(answer)


class _Context:
    """As much of a call's context as gRPC's servicers use."""

    def __init__(self, stream: Stream) -> None:
        self.write = stream.send

    async def abort(self, code: grpc.StatusCode, details: str = "") -> None:
        raise StreamClosed(code, details)
