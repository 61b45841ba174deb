"""One secret gives mutual TLS, and nothing goes beyond loopback without one."""

import logging
import traceback

import grpc
import pytest

from averager.config.settings import PeerSettings
from averager.security.access import credentials_for
from averager.security.credentials import ANY_MEMBER
from averager.transport.dialer import Dialer
from averager.v1 import peer_pb2, peer_pb2_grpc, trainer_pb2, trainer_pb2_grpc
from averager_client import AuthError, Averager, ConfigError
from tests.support import DEADLINE_SECONDS, SECRET, average_together, filled

OTHER_SECRET = "the secret of another swarm"
DISAGREEMENTS = pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        (SECRET, OTHER_SECRET, "its secret differs"),
        (SECRET, None, "it needs a secret, and none is set"),
        (None, SECRET, "it runs without a secret"),
    ],
    ids=["wrong", "missing", "unexpected"],
)
BEYOND_LOOPBACK = [{"listen": "0.0.0.0:0"}, {"join": "peer.invalid"}, {"advertise": "peer.invalid"}]


def tls_channel(address, own):
    """Trusts the swarm's authority, and shows `own` if there is one."""
    identity = own.in_pem()[1:] if own else ()
    credentials = grpc.ssl_channel_credentials(credentials_for(SECRET, "anyone").in_pem()[0], *identity)
    options = [("grpc.ssl_target_name_override", ANY_MEMBER), ("grpc.enable_http_proxy", 0)]
    return grpc.secure_channel(address, credentials, options)


def ask_status(address, own):
    with tls_channel(address, own) as channel:
        return peer_pb2_grpc.PeerServiceStub(channel).GetStatus(peer_pb2.StatusRequest(), timeout=DEADLINE_SECONDS)


def test_trainers_with_one_secret_average(any_swarm):
    average_together(any_swarm.trainers(2, secret=SECRET), tensors := filled(1, 3))
    assert [tensor[0] for tensor in tensors] == [2, 2]


def test_the_secret_may_come_from_the_environment_with_a_files_newline(swarm, monkeypatch):
    server = swarm.server(secret=SECRET)
    monkeypatch.setenv("AVERAGER_SECRET", f"{SECRET}\r\n")
    assert swarm.trainer(peer=server.address, min_trainers=1).average(filled(1)).trainers == ("trainer0",)


@DISAGREEMENTS
def test_joining_with_another_secret_is_an_error_that_says_which_side_has_what(swarm, theirs, ours, message):
    member = swarm.trainer(secret=theirs)
    stranger, tensors = swarm.trainer(join=member.address, secret=ours), filled(1)

    with pytest.raises(AuthError, match=message):
        stranger.average(tensors)

    assert tensors[0].tolist() == [1, 1, 1]
    assert len(member.status()["peers"]) == 1


@DISAGREEMENTS
def test_attaching_with_another_secret_is_the_same_error(swarm, theirs, ours, message):
    server = swarm.server(secret=theirs)
    with pytest.raises(AuthError, match=message):
        swarm.trainer(peer=server.address, secret=ours).average(filled(1))


def test_a_lone_trainer_with_the_wrong_secret_does_not_train_on_by_itself(swarm):
    stranger = swarm.trainer(join=swarm.server(secret=SECRET).address, secret=OTHER_SECRET, min_trainers=1)
    with pytest.raises(AuthError):
        stranger.average(filled(1))


def test_the_server_demands_a_certificate_made_from_its_secret(swarm):
    address = swarm.server(secret=SECRET).address

    assert ask_status(address, credentials_for(SECRET, "member")).roster.peers
    for own in (None, credentials_for(OTHER_SECRET, "stranger")):
        with pytest.raises(grpc.RpcError) as caught:
            ask_status(address, own)
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


def test_a_caller_is_who_its_certificate_says(swarm):
    with tls_channel(swarm.server(secret=SECRET).address, credentials_for(SECRET, "alice")) as channel:
        withdraw = trainer_pb2_grpc.TrainerServiceStub(channel).Withdraw
        with pytest.raises(grpc.RpcError) as caught:
            withdraw(trainer_pb2.ContributionId(trainer="bob"), timeout=DEADLINE_SECONDS)

    assert caught.value.code() == grpc.StatusCode.PERMISSION_DENIED


def test_certificates_hold_whatever_the_clock_says():
    own = credentials_for(SECRET, "alice")
    for certificate in own.authority, own.certificate:
        assert certificate.not_valid_before_utc.year <= 1970
        assert certificate.not_valid_after_utc.year > 3000


@pytest.mark.parametrize("secret", ["hunter2", "", " " * 20, b"bytes that are long enough"])
def test_a_short_or_odd_secret_is_refused_without_being_shown(secret):
    with pytest.raises(ConfigError, match="secret") as caught:
        Averager(secret=secret)
    assert not secret.strip() or str(secret) not in str(caught.value)


@pytest.mark.parametrize("options", [*BEYOND_LOOPBACK, {"peer": "peer.invalid"}], ids=str)
def test_going_beyond_loopback_without_a_secret_is_refused(monkeypatch, options):
    monkeypatch.setattr(Dialer, "__init__", None)  # so that even a broken guard opens no socket
    for insecure in (False, "false"):
        with pytest.raises(ConfigError, match="a secret is needed"):
            Averager(insecure=insecure, **options)


@pytest.mark.parametrize("options", BEYOND_LOOPBACK, ids=str)
def test_a_secret_or_insecure_allows_it(options):
    assert PeerSettings.of(secret=SECRET, **options).secret == SECRET
    assert PeerSettings.of(insecure=True, **options).secret is None


def test_no_secret_reaches_a_log_a_repr_or_an_error(any_swarm, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    trainers = any_swarm.trainers(2, secret=SECRET)
    results = average_together(trainers, filled(1, 3))
    with pytest.raises(AuthError) as caught:
        any_swarm.trainer(join=trainers[0].address, secret=OTHER_SECRET).average(filled(1))

    shown = [trainers, vars(trainers[0]), results, trainers[0].status(), trainers[0].state_dict()]
    shown += [PeerSettings.of(secret=SECRET), credentials_for(SECRET, "alice")]
    text = "".join([repr(shown), caplog.text, *capfd.readouterr(), *traceback.format_exception(caught.value)])

    assert "Cannot join" in caplog.text
    for private in (SECRET, OTHER_SECRET, "PRIVATE KEY"):
        assert private not in text
