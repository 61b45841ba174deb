"""A server gives each bad call a clear status, and goes on serving others."""

import queue
from contextlib import contextmanager
from random import Random

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2

from averager import limits
from averager.compression.chunks import encode
from averager.security.access import credentials_for
from averager.transport.frames import pack
from averager.v1 import peer_pb2, swarm_pb2, trainer_pb2
from averager.v1.tensor_pb2 import DTYPE_FLOAT16, DTYPE_FLOAT32
from averager_client import PeerError, TensorError
from tests.fuzz.mutations import damaged_bytes, damaged_message
from tests.security.test_secrets import OTHER_SECRET, tls_channel
from tests.support import DEADLINE_SECONDS, SECRET, average_together, filled, start, wait_until, wait_until_offered
from tests.transport.test_services import DIRECT

METHODS = [
    f"{service.name}/{method.name}"
    for module in (peer_pb2, trainer_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
PRESENCE = trainer_pb2.Presence(trainer={"id": "raw", "run": "raw", "name": "raw", "min_trainers": 1})
PAGE = trainer_pb2.Submission(manifest={"last": True})
FIRST, SECOND = (pack(trainer_pb2.Submission(), encode(torch.ones(256), DTYPE_FLOAT32, at)) for at in (0, 256))


def offer(**fields):
    sound = {"trainer": "raw", "serial": 1, "weight": 1, "values": 512, "wire_dtype": DTYPE_FLOAT32}
    return trainer_pb2.Submission(offer=sound | fields)


def raw_call(channel, method, messages):
    data = (message if isinstance(message, bytes) else message.SerializeToString() for message in messages)
    return channel.stream_stream(method if method.startswith("/") else f"/averager.v1.{method}")(
        data, timeout=DEADLINE_SECONDS
    )


def outcome(channel, method, *messages):
    call = raw_call(channel, method, messages)
    try:
        list(call)
    except grpc.RpcError as error:
        return f"{error.code().name}: {error.details()}"
    return "OK"


@contextmanager
def attached(channel):
    presences = queue.SimpleQueue()
    presences.put(PRESENCE)
    call = raw_call(channel, "TrainerService/Attach", iter(presences.get, None))
    next(call)
    yield
    presences.put(None)
    call.cancel()


@pytest.fixture
def server(swarm):
    """Whatever a test has done to it, two trainers can average through it afterwards."""
    server = swarm.server(memory="8MB", silence=3600)
    yield server
    average_together([swarm.trainer("after", peer=server.address) for _ in range(2)], tensors := filled(1, 3))
    assert [tensor[0] for tensor in tensors] == [2, 2]


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address, DIRECT) as channel:
        yield channel


def test_every_method_refuses_nothing_nonsense_and_too_much(channel):
    for method in METHODS:
        assert outcome(channel, method).startswith("INVALID_ARGUMENT: the stream ended where"), method
        assert outcome(channel, method, b"\xff\xff").startswith("INVALID_ARGUMENT: 2 bytes cannot be parsed"), method
        assert outcome(channel, method, bytes(2**22 + 1)).startswith("RESOURCE_EXHAUSTED"), method


CONTRIBUTIONS = {
    "OK": [offer(), PAGE, FIRST, SECOND],
    "INVALID_ARGUMENT: the upload ended before": [offer(), PAGE, FIRST],
    "INVALID_ARGUMENT: expected values from 256 on, found 0": [offer(), PAGE, FIRST, FIRST],
    "INVALID_ARGUMENT: expected values from 0 on, found 256": [offer(), PAGE, SECOND, FIRST],
    "INVALID_ARGUMENT: the upload goes on after": [offer(), PAGE, FIRST, SECOND, SECOND],
    "INVALID_ARGUMENT: the manifest lacks": [offer(), FIRST],
    "INVALID_ARGUMENT: values 0 to 256 came as fp32": [offer(wire_dtype=DTYPE_FLOAT16), PAGE, FIRST],
    "INVALID_ARGUMENT: this release does not know 'codec 0'": [offer(wire_dtype=0)],
    "INVALID_ARGUMENT: a vector is not whole tiles": [offer(values=500)],
    "INVALID_ARGUMENT: a weight of nan": [offer(weight=float("nan"))],
    "INVALID_ARGUMENT: the first message must say": [PAGE],
    "FAILED_PRECONDITION: this trainer is not attached": [offer(trainer="gone")],
    "RESOURCE_EXHAUSTED: the limit is 68,719,476,736 values": [offer(values=2**60)],
    "RESOURCE_EXHAUSTED: 68,719 MB are needed": [offer(values=2**34)],
    "RESOURCE_EXHAUSTED: the limit is 128 characters in a key": [offer(key="k" * 129)],
    "RESOURCE_EXHAUSTED: tensor 'w' has 33 dimensions": [
        offer(),
        trainer_pb2.Submission(manifest={"tensors": [{"name": "w", "shape": [1] * 33}]}),
    ],
    "RESOURCE_EXHAUSTED: a round may have 100,000 tensors": [
        offer(),
        trainer_pb2.Submission(manifest={"tensors": [{}] * 200_001}),
    ],
}


@pytest.mark.parametrize("expected", CONTRIBUTIONS)
def test_a_contribution_that_does_not_fit_is_told_how(channel, expected):
    with attached(channel):
        assert outcome(channel, "TrainerService/Contribute", *CONTRIBUTIONS[expected]).startswith(expected)


def test_damaged_contributions_always_get_a_status(channel):
    random, statuses = Random(0), set()
    with attached(channel):
        for serial in range(1, 150):
            messages = [offer(serial=serial, key=str(serial)), PAGE, FIRST, SECOND]
            at = random.randrange(len(messages))
            messages[at] = (damaged_bytes if at > 1 else damaged_message)(random, messages[at])
            if at == 0 and messages[0].offer.phase:  # sound, and PowerSGD's other phase would be waited for
                continue
            statuses.add(outcome(channel, "TrainerService/Contribute", *messages).partition(":")[0])
    assert statuses == {"OK", "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION"}


def test_a_count_at_its_limit_stops_no_round(swarm, channel, server):
    trainers = swarm.trainers(2)
    victim = trainers[0]._link.trainer.id
    presence = trainer_pb2.Presence(trainer=PRESENCE.trainer, ledger=[{"trainer": victim, "round": limits.COUNT}])
    outcome(channel, "TrainerService/Attach", presence)
    for _ in range(2):
        assert average_together(trainers, filled(1, 3))[0].round.startswith(f"{limits.COUNT}:")


def test_chunks_for_an_attempt_that_is_over_are_told_so(swarm, server, channel):
    attempt = swarm.trainer(peer=server.address, min_trainers=1).average(filled(1)).round.partition(":")[2]
    header = peer_pb2.Upload(header={"attempt": attempt, "sender": "late"})
    assert outcome(channel, "PeerService/Reduce", header) == "ABORTED: this attempt is over"


@pytest.mark.parametrize(
    "own", [None, credentials_for(OTHER_SECRET, "stranger"), "no TLS"], ids=["none", "other", "plain"]
)
def test_someone_without_credentials_gets_no_answer_to_anything(swarm, own):
    address = swarm.server(secret=SECRET, name="hidden").address
    standard = ["/grpc.health.v1.Health/Check", "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]
    with grpc.insecure_channel(address, DIRECT) if own == "no TLS" else tls_channel(address, own) as channel:
        outcomes = [outcome(channel, method, health_pb2.HealthCheckRequest()) for method in [*METHODS, *standard]]
    assert all(text.startswith("UNAVAILABLE") and "hidden" not in text for text in outcomes)


def test_a_trainer_past_the_memory_budget_is_told_and_the_budget_is_freed_after_each_round(swarm, server):
    trainer = swarm.trainer(peer=server.address, min_trainers=1)
    for values in 3_000_000, 1_500_000:  # too much to upload, and too much to upload and stage
        with pytest.raises(PeerError, match="Raise --memory"):
            trainer.average(torch.ones(values))
    for _ in range(4):
        trainer.average(torch.ones(900_000))


def test_a_helper_without_room_for_its_share_loses_it(swarm):
    swarm.server(memory="1MB", bandwidth=1e6)
    trainers, tensors = swarm.trainers(3), filled(1, 3, 8, shape=(1_000_000,))
    assert average_together(trainers, tensors)[0].attempts == 2
    assert tensors[0].unique().item() == pytest.approx(4)


def test_streams_past_the_limit_are_refused_for_that_caller_alone(channel, monkeypatch):
    monkeypatch.setattr(limits, "STREAMS_A_CALLER", 1)
    with attached(channel):
        assert outcome(channel, "PeerService/Greet", swarm_pb2.Greeting()).startswith("RESOURCE_EXHAUSTED")
    wait_until(lambda: outcome(channel, "PeerService/Greet", swarm_pb2.Greeting()) == "OK")
    monkeypatch.undo()


@pytest.mark.parametrize(
    ("limit", "placement", "run", "message"),
    [
        ("PEERS", "join", "default", "has 1 peers already"),
        ("TRAINERS_A_PEER", "peer", "default", "hosts 1 trainers already"),
        ("TRAINERS", "join", "default", "swarm is full"),
        ("RUNS", "join", "another", "swarm is full"),
    ],
)
def test_a_newcomer_past_a_limit_is_refused_and_the_rest_go_on(swarm, monkeypatch, limit, placement, run, message):
    monkeypatch.setattr(limits, limit, 1)
    first = swarm.trainer(min_trainers=1)
    with pytest.raises(PeerError, match=message):
        swarm.trainer(run, **{placement: first.address}).average(filled(1))
    assert first.average(filled(1)).trainers == ("trainer0",)


def test_calls_past_the_limit_of_a_peer_are_refused(swarm, monkeypatch):
    monkeypatch.setattr(limits, "OFFERS_A_PEER", 1)
    trainer = swarm.trainer()
    start(trainer.average, filled(1))
    wait_until_offered(trainer)
    with pytest.raises(PeerError, match="at most 1 calls"):
        trainer.average(filled(1), key="another")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"n" * 1025: torch.ones(1)}, "more than 1,024 characters"),
        ([torch.ones([1] * 33)], "33 dimensions"),
        ([torch.ones(1)] * 100_001, "100,000 tensors"),
    ],
    ids=["name", "dimensions", "tensors"],
)
def test_the_client_names_a_limit_before_it_sends_anything(swarm, tensors, message):
    with pytest.raises(TensorError, match=message):
        swarm.trainer().average(tensors)
