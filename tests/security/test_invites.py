"""An invite does all that a volunteer needs, under their own name alone, until it expires or is revoked."""

import datetime
import errno
import itertools
import os
import shutil
from pathlib import Path

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from typer.testing import CliRunner

from averager.cli import app
from averager.cli.invite_commands import parse_duration, revoke_invite
from averager.config.address import parse_address
from averager.security.access import credentials_for
from averager.security.authority import Authority
from averager.security.invites import read_invite, write_invite
from averager.transport.dialer import Dialer
from averager.v1 import peer_pb2, peer_pb2_grpc, swarm_pb2, trainer_pb2, trainer_pb2_grpc
from averager.wire.greetings import DialFailure, bare_greeting
from averager_client import AuthError, Averager, ConfigError, PeerError, SwarmOptimizer
from tests.security.test_secrets import OTHER_SECRET, ask_status, tls_channel
from tests.support import (
    DEADLINE_SECONDS,
    SECRET,
    average_together,
    filled,
    free_address,
    on_peer_loop,
    start,
    wait_until,
    wait_until_offered,
)
from tests.transport.test_services import reflect

FIRST_RELEASE = Path(__file__).with_name("version-1")


def invite(name, **lifetime):
    expires = [datetime.datetime.now(datetime.UTC) + datetime.timedelta(**lifetime)] if lifetime else []
    return write_invite(Authority(SECRET).invite(name, *expires))


def run(*arguments, secret=SECRET):
    return CliRunner().invoke(app, arguments, env={"AVERAGER_SECRET": secret}, catch_exceptions=False)


def revoke(name, address):
    revoke_invite(name, parse_address(address), SECRET)


def leader_name(trainer):
    status = trainer.status()
    return next((peer["name"] for peer in status["peers"] if peer["id"] == status["leader"]), None)


def assert_shut_out(swarm, address, name):
    with pytest.raises(AuthError, match=f"'{name}' has been revoked"):
        swarm.trainer(join=address, secret=invite(name), min_trainers=1).average(filled(1))


def test_a_printed_invite_works_in_place_of_the_secret_under_a_verified_name(any_swarm):
    token = run("invite", " Ada  L. ", "--expires", "7d").stdout.split()[-1]
    owner = any_swarm.trainer(secret=SECRET, name="owner")
    ada = any_swarm.trainer(secret=token, name="owner")

    results = average_together([owner, ada], tensors := filled(1, 3))

    assert [tensor[0] for tensor in tensors] == [2, 2]
    assert results[0].trainers == ("Ada L./owner", "owner")
    assert [t["invite"] for t in owner.status()["runs"]["default"]["trainers"]] == [None, "Ada L."]
    assert "invited" in run("status", owner.address, secret=token).stdout


def test_one_invite_serves_several_machines_and_volunteers_reduce_for_each_other(swarm):
    swarm.server(secret=SECRET)
    trainers = [swarm.trainer(secret=invite(name), name="pc", min_trainers=3) for name in ("ada", "ada", "Åsa")]

    results = average_together(trainers, tensors := filled(1, 2, 6, shape=(300_000,)))

    assert [tensor.unique().item() for tensor in tensors] == pytest.approx([3, 3, 3])
    assert results[0].trainers == ("ada/pc", "ada/pc-2", "Åsa/pc")


@pytest.mark.parametrize("command", [("invite", "bob"), ("revoke", "bob", "127.0.0.1:1")], ids=["invite", "revoke"])
def test_an_invite_can_neither_invite_nor_revoke(command):
    with pytest.raises(ConfigError, match="this is an invite"):
        run(*command, secret=invite("ada"))


def test_an_invite_holds_nothing_of_the_authoritys_key_and_its_certificate_no_name():
    authority, token = Authority(SECRET), invite("ada-lovelace")
    credentials = read_invite(token)

    assert credentials.key.public_key() != authority.holder("x").authority.public_key()
    assert b"lovelace" not in credentials.certificate.tbs_certificate_bytes
    assert token not in repr(credentials)


def test_a_certificate_signed_by_an_invite_is_refused(swarm):
    forger, ada = Authority(OTHER_SECRET), read_invite(invite("ada"))
    forger._key = ada.key
    with pytest.raises(grpc.RpcError):
        ask_status(swarm.server(secret=SECRET).address, forger.holder("forged"))


@pytest.mark.parametrize(
    ("peer", "carrier", "status"),
    [
        ({"id": "1@bob", "name": "bob/pc"}, "", "PERMISSION_DENIED"),
        ({"id": "1", "name": "owner"}, "", "PERMISSION_DENIED"),
        ({"id": "1@ada", "name": "bob/pc"}, "", "INVALID_ARGUMENT"),
        ({"id": "1@bob", "name": "bob/pc"}, "2@ada", "INVALID_ARGUMENT"),
    ],
    ids=["another volunteer", "a holder", "another's name", "another's carrier"],
)
def test_a_volunteer_cannot_pose_as_another(swarm, peer, carrier, status):
    hello = swarm_pb2.Hello(peer={"reachability": "REACHABILITY_OUTBOUND_ONLY", **peer}, carrier=carrier)
    with tls_channel(swarm.server(secret=SECRET).address, read_invite(invite("ada"))) as channel:
        orders = peer_pb2_grpc.PeerServiceStub(channel).Follow(iter([swarm_pb2.Notice(hello=hello)]))
        with pytest.raises(grpc.RpcError) as caught:
            next(orders)
    assert caught.value.code().name == status


@pytest.mark.parametrize("claimed", ["1", "1@bob"])
def test_a_volunteers_server_cannot_pose_as_another_either(swarm, claimed):
    server, dialer = swarm.server(secret=invite("ada")), Dialer(credentials_for(SECRET, "asker"))
    assert on_peer_loop(dialer.greet(server.address, None, DEADLINE_SECONDS)).peer.name == "ada/server"
    answer = bare_greeting()
    answer.peer.MergeFrom(swarm_pb2.PeerInfo(id=claimed, name="bob/server", address=server.address))
    server._peer.driver.node.on_greeting = lambda _: answer

    assert isinstance(on_peer_loop(dialer.greet(server.address, None, DEADLINE_SECONDS)), DialFailure)


def test_a_volunteers_server_hosts_only_their_own_trainers(swarm):
    server = swarm.server(secret=invite("ada"))
    assert swarm.trainer(peer=server.address, secret=invite("ada"), min_trainers=1).average(filled(1))
    with pytest.raises(AuthError, match="hosts only"):
        swarm.trainer(peer=server.address, secret=SECRET)


def test_a_revoked_volunteer_is_cut_off_in_mid_call_and_the_others_go_on(any_swarm, capsys):
    owner = any_swarm.trainer(secret=SECRET, name="owner")
    ada, bob = (any_swarm.trainer(secret=invite(name), name="pc") for name in ("Ada", "bob"))
    waiting = start(ada.average, filled(1))
    wait_until_offered(owner)

    revoke("ADA", owner.address)

    with pytest.raises(AuthError, match="revoked"):
        waiting.result()
    with pytest.raises(AuthError, match="revoked"):
        ada.average(filled(1))
    assert average_together([owner, bob], filled(1, 3))[0].trainers == ("bob/pc", "owner")
    assert "and 1 trainer." in capsys.readouterr().out


def test_a_revoked_optimizer_gets_the_same_error(any_swarm):
    owner, model = any_swarm.trainer(secret=SECRET), torch.nn.Linear(2, 2)
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = SwarmOptimizer(model, inner, any_swarm.trainer(secret=invite("ada")), batch_size=1)
    optimizer.sync()
    revoke("ada", owner.address)
    with pytest.raises(AuthError, match="revoked"):  # noqa: PT012
        while True:
            optimizer.sync()


def test_a_trainer_on_a_revoked_volunteers_own_server_gets_it_after_that_has_gone(swarm):
    owner = swarm.trainer(secret=SECRET)
    server = swarm.server(secret=invite("ada"), join=owner.address)
    ada = swarm.trainer(peer=server.address, secret=invite("ada"))
    wait_until(lambda: len(owner.status()["runs"]["default"]["trainers"]) == 2)
    greeting = bare_greeting()  # to the owner alone, so that the server has to find out by being turned away
    greeting.revocations.append(Authority(SECRET).revoke("ada"))
    on_peer_loop(Dialer(credentials_for(SECRET, "asker")).greet(owner.address, greeting, DEADLINE_SECONDS))
    wait_until(lambda: "revoked" in "".join(ada.status()["troubles"]))
    server.close()
    with pytest.raises(AuthError, match="revoked"):
        ada.average(filled(1))


def test_a_path_is_not_taken_for_the_secret():
    with pytest.raises(ConfigError, match="name of a file"):
        run("invite", "ada", secret=__file__)


def test_open_connections_end_whether_or_not_the_volunteer_plays_along(swarm):
    server = swarm.server(secret=SECRET)
    presence = trainer_pb2.Presence(trainer={"id": "1@ada", "name": "ada/pc", "min_trainers": 2})
    with tls_channel(server.address, read_invite(invite("ada"))) as channel:
        answers = trainer_pb2_grpc.TrainerServiceStub(channel).Attach(itertools.repeat(presence))
        next(answers)
        revoke("ada", server.address)

        with pytest.raises(grpc.RpcError, match="has been revoked"):
            list(answers)
        with pytest.raises(grpc.RpcError, match="has been revoked"):
            peer_pb2_grpc.PeerServiceStub(channel).GetStatus(peer_pb2.StatusRequest())
        assert not peer_pb2_grpc.PeerServiceStub(channel).Greet(bare_greeting()).HasField("leadership")


def test_health_and_reflection_answer_a_volunteer_until_the_invite_is_revoked(swarm):
    server, request = swarm.server(secret=SECRET), health_pb2.HealthCheckRequest()
    with tls_channel(server.address, read_invite(invite("ada"))) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        updates = health.Watch(request, timeout=DEADLINE_SECONDS)
        calls = [lambda: health.Check(request), lambda: reflect(channel, list_services=""), lambda: next(updates)]
        assert all(call() for call in calls)
        revoke("ada", server.address)

        for call in calls:
            with pytest.raises(grpc.RpcError, match="has been revoked"):
                call()


def test_a_revocation_outlives_its_leader_and_reaches_later_peers(swarm):
    first = swarm.trainer(secret=SECRET)
    revoke("ada", first.address)
    second = swarm.trainer(secret=invite("bob"))
    first.close()
    third = swarm.trainer(join=second.address, secret=invite("cy"))
    wait_until(lambda: len(third.status()["peers"]) == 2)
    second.close()

    assert_shut_out(swarm, third.address, "ada")


def test_a_revoked_leader_is_replaced_even_if_it_ignores_the_news(swarm):
    server = swarm.server(secret=invite("ada"))
    server._peer.driver.node.revocations.learn = lambda _: None
    others = [swarm.trainer(secret=invite(name), name="pc") for name in ("bob", "cy")]
    wait_until(lambda: all(not peer["outbound_only"] for peer in others[0].status()["peers"]))
    assert leader_name(others[0]) == "ada/server"

    revoke("ada", server.address)

    wait_until(lambda: [peer["invite"] for peer in others[0].status()["peers"]] in (["bob", "cy"], ["cy", "bob"]))
    assert average_together(others, filled(1, 3))[0].trainers == ("bob/pc", "cy/pc")


def test_a_revocation_outlives_a_servers_restart_and_a_damaged_one_stops_it(swarm, tmp_path):
    settings = {"secret": SECRET, "listen": free_address(), "state_dir": tmp_path}
    revoke("ada", (server := swarm.server(**settings)).address)
    server.close()

    assert_shut_out(swarm, swarm.server(**settings).address, "ada")

    (file,) = tmp_path.rglob("*.json")
    file.write_text(file.read_text().replace("ada", "bob"))
    elsewhere = settings | {"listen": free_address()}
    with pytest.raises(ConfigError, match="is damaged"):
        swarm.server(**elsewhere)
    file.unlink()
    swarm.server(**elsewhere)


@pytest.mark.parametrize("asked", ["that server", "another"])
@pytest.mark.parametrize(
    ("function", "code"), [("mkdir", errno.EROFS), ("fsync", errno.ENOSPC)], ids=["read-only", "full"]
)
def test_a_revocation_that_a_server_cannot_save_is_an_error_until_it_can(
    swarm, tmp_path, monkeypatch, asked, function, code
):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    settings = {"secret": SECRET, "name": "hub", "listen": free_address(), "state_dir": tmp_path / "state"}
    server, trainer = swarm.server(**settings), swarm.trainer(secret=SECRET)
    address = (server if asked == "that server" else trainer).address
    with monkeypatch.context() as broken:
        broken.setattr(os, function, fail)
        with pytest.raises(PeerError, match=f"only until a restart.*'hub'.*{os.strerror(code)}"):
            run("revoke", "ada", address)
    assert_shut_out(swarm, server.address, "ada")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]

    assert run("revoke", "ada", address).exit_code == 0
    swarm.close()
    assert_shut_out(swarm, swarm.server(**settings).address, "ada")


def test_the_revoked_volunteers_own_server_need_not_save_it(swarm, tmp_path):
    (tmp_path / "a file").touch()
    server = swarm.server(secret=invite("ada"), state_dir=tmp_path / "a file")
    assert run("revoke", "ada", server.address).exit_code == 0


def test_a_forged_revocation_does_nothing(swarm):
    owner, ada = swarm.trainer(secret=SECRET), swarm.trainer(secret=invite("ada"))
    greeting = bare_greeting()
    greeting.revocations.append(Authority(OTHER_SECRET).revoke("ada"))
    with tls_channel(owner.address, read_invite(invite("bob"))) as channel:
        assert not peer_pb2_grpc.PeerServiceStub(channel).Greet(greeting).revocations
    assert len(average_together([owner, ada], filled(1, 3))[0].trainers) == 2


def test_an_invite_that_expires_ends_its_calls(any_swarm):
    owner = any_swarm.trainer(secret=SECRET)
    with pytest.raises(AuthError, match="expired"):  # noqa: PT012
        placement = {"peer" if any_swarm.remote else "join": owner.address}
        any_swarm.trainer(secret=invite("ada", seconds=2), **placement).average(filled(1))
    wait_until(lambda: len(owner.status()["runs"]["default"]["trainers"]) == 1)


def test_an_expired_invite_is_refused_at_both_ends(swarm):
    token = invite("ada", days=-1)
    with pytest.raises(AuthError, match="expired on"):
        Averager(secret=token)
    with pytest.raises(grpc.RpcError):
        ask_status(swarm.server(secret=SECRET).address, read_invite(token))


@pytest.mark.parametrize("paste", ["\ufeff{}\r\n", '"{}"', "AVERAGER_SECRET={}"])
def test_an_invite_may_be_pasted_carelessly(paste):
    token = invite("ada")
    wrapped = "\r\n".join(token[first : first + 72] for first in range(0, len(token), 72))
    assert credentials_for(paste.format(wrapped).strip(), "").invite == "ada"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t[:-9], "cut short"),
        (lambda t: t[1:], "cut short"),
        (lambda t: t.replace("-1.", "-2.", 1), "version 2"),
    ],
)
def test_a_damaged_invite_is_named_and_not_shown(damage, message):
    with pytest.raises(ConfigError, match=message) as caught:
        Averager(secret=(token := damage(invite("ada"))))
    assert token[30:50] not in str(caught.value)


@pytest.mark.parametrize(("text", "hours"), [("7d", 168), (" 12 H", 12), ("90min", 1.5), ("2 weeks", 336)])
def test_expiry_takes_the_usual_spellings(text, hours):
    assert parse_duration(text) == datetime.timedelta(hours=hours)


@pytest.mark.parametrize(
    "arguments",
    [
        [""],
        ["a/b"],
        ["a\x1b"],
        ["a" * 41],
        ["averager-invite-1.x"],
        ["a", "--expires", "6M"],
        ["a", "--expires", "7"],
        ["a", "--expires", "3 months"],
    ],
)
def test_a_bad_name_or_expiry_is_refused(arguments):
    with pytest.raises(ConfigError, match="must"):
        run("invite", *arguments)


def test_what_the_first_release_stored_still_works(swarm, tmp_path):
    server = swarm.server(secret=SECRET, state_dir=shutil.copytree(FIRST_RELEASE, tmp_path / "state"))
    ada = swarm.trainer(secret=(FIRST_RELEASE / "invite").read_text(), name="pc", min_trainers=1)

    assert ada.average(filled(1)).trainers == ("Ada/pc",)
    assert_shut_out(swarm, server.address, "bob")
