import errno
import json
import re
import signal
import socket

import pytest

from averager.cli.status_command import fetch_report
from averager.errors import AuthError, PeerError
from averager.security.access import credentials_for
from averager.store import Store
from averager.transport import dialer
from averager.wire import greetings, pb
from tests.client.optim.learners import train
from tests.keeper.scenes import RUN, keeping, leave, pair, wait_until_kept
from tests.support import SECRET, free_address, on_peer_loop, wait_until


def ask(address, secret=None):
    return on_peer_loop(fetch_report(dialer.Dialer(credentials_for(secret, "asker")), address))


def test_json_from_any_peer_is_what_a_trainer_sees_and_needs_no_torch(launch, swarm, tmp_path):
    first, second = swarm.trainers(2, secret=SECRET)
    (tmp_path / "secret").write_text(SECRET)
    arguments = ["status", second.address, "--json", "--secret-file", tmp_path / "secret"]

    output, imports = launch(*arguments, PYTHONPROFILEIMPORTTIME="1").communicate()

    printed, returned = json.loads(output), first.status()
    assert printed.keys() == returned.keys()
    assert [peer["address"] for peer in printed["peers"] if peer["id"] == printed["asked"]] == [second.address]
    assert {trainer["name"] for trainer in printed["runs"]["default"]["trainers"]} == {"trainer0", "trainer1"}
    assert set(re.findall(r"\| +(torch|grpc)$", imports, re.MULTILINE)) == {"grpc"}


def test_a_kept_run_is_shown_after_its_trainers_have_left(launch, swarm, tmp_path):
    server = keeping(swarm, tmp_path, name="hub")
    learners = pair(swarm, server)
    train(learners, 1)
    wait_until_kept(server, 1)
    train(learners, 2)
    leave(*learners)

    def is_only_kept():
        run = ask(server.address).runs[RUN]
        return not run.trainers and run.kept_step == 3

    wait_until(is_only_kept, "the leader knows that the keeper alone has step 3")
    output, errors = launch("status", server.address).communicate()

    assert errors == ""
    assert re.search(r"Moving +resting at step 3 .*\nHeld up by +no trainers .*\nOn disk +step 3 ", output)
    assert re.search(r"^hub +default +3 +0 +[\d.]+ kB +1 to 3 *$", output, re.MULTILINE)


def test_a_trainer_sees_that_the_keeper_is_stuck(swarm, tmp_path, monkeypatch):
    def disk_is_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Store, "add_snapshot", disk_is_full)
    learners = pair(swarm, keeping(swarm, tmp_path))
    train(learners, 1)

    def stuck_keepers():
        return [keeper for keeper in learners[0].averager.status()["runs"][RUN]["keepers"] if keeper["trouble"]]

    (keeper,) = wait_until(stuck_keepers, "the status has the keeper's trouble")
    assert "No space left on device" in keeper["trouble"]
    assert (keeper["saved_step"], keeper["at_head"], keeper["restorable"]) == (0, False, [])


def test_the_table_survives_a_name_outside_the_terminals_encoding(launch, swarm):
    trainer = swarm.trainer(name="東京")
    process = launch("status", trainer.address, PYTHONIOENCODING="ascii")

    output, errors = process.communicate()

    assert (process.returncode, errors) == (0, "")
    assert output.startswith(r"1 peer and 1 trainer, led by \u6771\u4eac")


def test_watching_waits_for_a_peer_to_come_and_ends_on_ctrl_c(launch, swarm):
    address = free_address()
    process = launch("status", address, "--watch", "--json")
    assert "nothing listens on that port" in process.stderr.readline()

    swarm.server(listen=address)
    assert json.loads(process.stdout.readline())["peers"][0]["address"] == address

    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 0


def test_a_closed_port_is_one_line_of_error(launch):
    address = free_address()
    process = launch("status", address)

    assert process.communicate() == ("", f"Error: Cannot reach {address} (port): nothing listens on that port.\n")
    assert process.returncode == 1


def test_a_failed_name_lookup_is_named(monkeypatch):
    async def no_such_name(host, port):
        raise socket.gaierror

    monkeypatch.setattr(dialer.asyncio, "open_connection", no_such_name)  # a real lookup would leave the machine
    with pytest.raises(PeerError, match=r"\(name lookup\)"):
        ask(free_address())


@pytest.mark.parametrize(
    ("theirs", "ours", "reason"),
    [
        (SECRET, None, "it needs a secret"),
        (SECRET, SECRET * 2, "its secret differs"),
        (None, SECRET, "it runs without"),
    ],
)
def test_a_secret_that_does_not_match_is_named(swarm, theirs, ours, reason):
    with pytest.raises(AuthError, match=rf"\(secret\): {reason}"):
        ask(swarm.server(secret=theirs).address, ours)


def test_another_protocol_version_is_named(swarm, monkeypatch):
    address = swarm.server().address
    monkeypatch.setattr(greetings, "OLDEST_PROTOCOL_VERSION", 98)
    monkeypatch.setattr(greetings, "PROTOCOL_VERSION", 99)
    monkeypatch.setattr("averager.swarm.node.bare_greeting", lambda _: pb.Greeting(version=1, oldest_version=1))
    with pytest.raises(PeerError, match=r"\(protocol version\).*this side 98 to 99"):
        ask(address)
