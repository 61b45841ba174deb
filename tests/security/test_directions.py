"""Invites that say where the swarm is, and which run to join."""

import json

import pytest
import torch

from averager.security.access import directions_in
from averager.security.invites import Directions
from averager_client import Averager
from tests.security.test_invites import invite
from tests.support import SECRET, wait_until


@pytest.fixture
def make_invite(launch):
    return lambda *flags: launch("invite", "ada", *flags, AVERAGER_SECRET=SECRET).communicate()


def test_the_invite_alone_leads_a_trainer_a_server_and_the_commands_there(
    swarm, launch, make_invite, monkeypatch, dead_address, tmp_path
):
    holder = swarm.trainer("Zoë's run", secret=SECRET)
    token, _ = make_invite("--join", dead_address, "--join", holder.address, "--run", " Zoë's run ")
    monkeypatch.setenv("AVERAGER_SECRET", token)

    with Averager(name="laptop", outbound_only=True, timeout=60) as volunteer:
        future = holder.average_async(torch.ones(1))
        assert "ada/laptop" in volunteer.average(torch.ones(1)).trainers == future.result().trainers

    launch("serve", "--listen", "127.0.0.1:0", "--name", "box", "--state-dir", tmp_path)
    wait_until(lambda: "ada/box" in [peer["name"] for peer in holder.status()["peers"]])
    assert list(json.loads(launch("status", "--json").communicate()[0])["runs"]) == ["Zoë's run"]
    assert 'Nobody holds a model of run "Zoë\'s run"' in launch("pull", "--output", tmp_path / "x").communicate()[1]


def test_arguments_win(swarm, make_invite, dead_address):
    server = swarm.server(secret=SECRET)
    token, _ = make_invite("--join", dead_address, "--run", "theirs")

    for place in "join", "peer":
        status = swarm.trainer("default", secret=token, **{place: server.address}).status
        wait_until(lambda: status()["leader"] and "default" in status()["runs"])  # noqa: B023
        assert (list(status()["runs"]), status()["troubles"]) == (["default"], [])


def test_an_invite_without_directions_has_none_and_the_commands_ask_for_an_address(launch):
    assert directions_in(token := invite("ada")) == directions_in(SECRET) == Directions("", "")
    assert "Give ADDR" in launch("status", AVERAGER_SECRET=token).communicate()[1]


def test_addresses_that_cannot_work_are_named(make_invite):
    assert "leads only to the machine that dials it" in make_invite("--join", "localhost")[1]
    assert make_invite("--join", "0.0.0.0")[0] == ""
    assert "holds 8 addresses" in make_invite("--join", ",".join(f"host{n}.invalid" for n in range(9)))[1]


def test_the_longest_directions_fit(make_invite):
    hosts = [f"{'.'.join(['a' * 60] * 4)}{n}.invalid:7700" for n in range(8)]
    token, _ = make_invite("--join", ",".join(hosts), "--run", "𝔸" * 128)

    assert directions_in(token) == Directions(",".join(hosts), "𝔸" * 128)
