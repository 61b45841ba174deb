"""A peer as any gRPC client sees it."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from averager.v1 import peer_pb2_grpc, swarm_pb2
from averager.wire.greetings import PROTOCOL_VERSION
from averager_client import PeerError
from tests.support import DEADLINE_SECONDS, filled

SERVICES = ["averager.v1.PeerService", "averager.v1.TrainerService"]
DIRECT = [("grpc.enable_http_proxy", 0)]
FROM_THE_FUTURE = swarm_pb2.Greeting(version=99, oldest_version=98, peer=swarm_pb2.PeerInfo(id="future"))


class FuturePeer(peer_pb2_grpc.PeerServiceServicer):
    def Greet(self, greeting, context):
        return FROM_THE_FUTURE


@pytest.fixture
def server(swarm):
    return swarm.server()


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address, DIRECT) as channel:
        yield channel


@pytest.fixture
def foreign_server():
    """A gRPC server that is not this release's peer, and its address."""
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads)
        yield server, f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.stop(None).wait()


def reflect(channel, **request):
    requests = iter([reflection_pb2.ServerReflectionRequest(**request)])
    (answer,) = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(requests)
    return answer


@pytest.mark.parametrize("service", ["", *SERVICES])
async def test_the_health_service_says_serving(server, service):
    async with grpc.aio.insecure_channel(server.address, DIRECT) as channel:
        answer = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
    assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_the_health_of_an_unknown_service_is_not_found(channel):
    with pytest.raises(grpc.RpcError) as caught:
        health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service="unknown"))
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_a_watcher_is_told_when_the_peer_stops_serving(server, channel):
    updates = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=DEADLINE_SECONDS)
    assert next(updates).status == health_pb2.HealthCheckResponse.SERVING
    server.close()
    assert next(updates).status == health_pb2.HealthCheckResponse.NOT_SERVING


def test_reflection_lists_every_service_and_describes_it(channel):
    names = [service.name for service in reflect(channel, list_services="").list_services_response.service]

    assert {*SERVICES, "grpc.health.v1.Health"} <= set(names)
    for name in names:
        files = reflect(channel, file_containing_symbol=name).file_descriptor_response.file_descriptor_proto
        file = FileDescriptorProto.FromString(files[0])
        assert name in [f"{file.package}.{service.name}" for service in file.service]


def test_a_caller_of_another_version_learns_this_one(channel):
    answer = peer_pb2_grpc.PeerServiceStub(channel).Greet(FROM_THE_FUTURE, timeout=DEADLINE_SECONDS)
    assert answer.version == PROTOCOL_VERSION


@pytest.mark.parametrize("option", ["join", "peer"])
def test_another_protocol_version_is_an_error_that_names_both(swarm, foreign_server, option):
    server, address = foreign_server
    peer_pb2_grpc.add_PeerServiceServicer_to_server(FuturePeer(), server)
    server.start()

    with pytest.raises(PeerError, match=rf"versions 98 to 99, and this side \d+ to {PROTOCOL_VERSION}\. Upgrade"):
        swarm.trainer(**{option: address}).average(filled(1))


@pytest.mark.parametrize("option", ["join", "peer"])
def test_some_other_grpc_server_is_named_as_such(swarm, foreign_server, option):
    server, address = foreign_server
    server.start()

    with pytest.raises(PeerError, match="does not speak Averager's protocol"):
        swarm.trainer(**{option: address}).average(filled(1))
