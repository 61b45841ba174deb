"""Each setting that a release documents takes effect, from a config file, a variable or a flag."""

import json
import re
import socket

import grpc
import pytest
import torch

from averager.v1.swarm_pb2 import Trainer
from averager.v1.trainer_pb2 import Attached, Presence
from benchmarks import releases
from tests.releases.processes import raises_in_worker
from tests.releases.sides import leader_of
from tests.support import DEADLINE_SECONDS, SECRET, wait_until

# Two servers, since `insecure` means nothing beside a secret.
SECURED = {
    "listen": "127.0.0.1:0",
    "join": None,  # the test's to fill in
    "http": "127.0.0.1:0",
    "name": "Zoë's hub",
    "bandwidth": 123.5,
    "memory": "2MB",
    "state_dir": "kept",
    "secret_file": "secret.txt",
    "log_format": "json",
}
# The address is one that is kept for documentation. The server stays alone, so nobody dials it.
OPEN = {"listen": "127.0.0.1:0", "advertise": "192.0.2.1:7711", "insecure": True, "silence": 47}
ONLY_VARIABLES = ["AVERAGER_CONFIG", "AVERAGER_SECRET", "AVERAGER_USE_PROXY"]

# The release reads one source too, which shows that the checks expect what it did.
SOURCES = [("old", "utf-16"), *(("new", source) for source in ("utf-8", "utf-8-sig", "utf-16", "variables", "flags"))]


def variable_of(key):
    return f"AVERAGER_{key.upper()}"


def flag_of(key):
    return f"--{key.replace('_', '-')}"


def as_variables(settings):
    return {variable_of(key): ",".join(value) if key == "join" else value for key, value in settings.items()}


def as_flags(settings):
    for key, value in settings.items():
        for item in value if key == "join" else [value]:
            yield from [flag_of(key)] if item is True else [flag_of(key), item]


def serve_from(source, side, settings):
    """Returns the server, and the folder that its relative paths start from."""
    is_file = source not in ("variables", "flags")
    base = side.folder / "elsewhere" if is_file else side.folder
    base.mkdir(exist_ok=True)
    (base / "secret.txt").write_text(f"{SECRET}\n", source if is_file else "utf-8")
    if source == "variables":
        return side.serve(**as_variables(settings)), base
    if source == "flags":
        return side.serve(*as_flags(settings)), base
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in {"version": 1, **settings}.items()]
    (base / "averager.toml").write_text("".join(lines), source, newline="\n" if source == "utf-8" else "\r\n")
    if source == "utf-8-sig":
        return side.serve(AVERAGER_CONFIG="elsewhere/averager.toml", AVERAGER_SILENCE=None), base
    return side.serve("--config", "elsewhere/averager.toml", AVERAGER_SILENCE=None), base


def told_on_attaching(address):
    """The status does not show the silence limit, but a peer tells it to its trainers."""
    presence = Presence(trainer=Trainer(id="0123456789abcdef", run="default", name="asker", min_trainers=1))
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        attach = channel.stream_stream(
            "/averager.v1.TrainerService/Attach", Presence.SerializeToString, Attached.FromString
        )
        return next(attach(iter([presence]), timeout=DEADLINE_SECONDS))


def test_these_tests_cover_all_that_the_release_documents(release):
    page, keys = releases.read(release.name, "docs/settings.md"), {*SECURED, *OPEN}
    assert set(re.findall(r"^\|[^|]*\|[^|]*\| `(\w+)` \|", page, re.MULTILINE)) - keys == set()
    documented = set(re.findall(r"^\|[^|]*\| `(AVERAGER_\w+)` \|", page, re.MULTILINE))
    assert documented - set(map(variable_of, keys)) == set(ONLY_VARIABLES)


@pytest.mark.parametrize(("reader", "source"), SOURCES)
def test_the_settings_of_a_secured_server_take_effect(old, new, dead_address, reader, source):
    side, member = old if reader == "old" else new, old.trainer()
    server, base = serve_from(source, side, {**SECURED, "join": [dead_address, member.address()]})
    assert not server.address.endswith(":7700")

    def listed():
        return [peer for peer in member.status()["peers"] if peer["standalone"]]

    (peer,) = wait_until(listed, "the server has joined, which takes the secret")
    assert (peer["name"], peer["declared_mbps"], peer["address"]) == ("Zoë's hub", 123.5, server.address)

    server.fetch("/healthz")

    trainer = side.trainer("alone", peer=server.address, min_trainers=1)
    trainer.average([torch.ones(1000)])
    with raises_in_worker("PeerError"):
        trainer.average([torch.ones(1_000_000)])

    side.command("revoke", "ada", server.address).output()
    wait_until(lambda: list(base.glob("kept/revoked/*/*.json")), "the revocation is in the state folder")

    records = [json.loads(line) for line in server.stderr.split("\n") if line.startswith("{") and line.endswith("}")]
    assert records
    assert all(record.keys() >= {"time", "level", "logger", "message"} for record in records)


@pytest.mark.parametrize(("reader", "source"), SOURCES)
def test_the_settings_of_an_open_server_take_effect(old, new, reader, source):
    server, _ = serve_from(source, old if reader == "old" else new, OPEN)
    told = told_on_attaching(server.address)
    assert (told.address, told.silence_seconds) == ("192.0.2.1:7711", 47)


@pytest.mark.parametrize("secret", [{"AVERAGER_SECRET": SECRET}, {"AVERAGER_SECRET_FILE": "secret.txt"}], ids=min)
def test_no_variable_is_called_unknown(new, dead_address, secret):
    (new.folder / "empty.toml").touch()
    (new.folder / "secret.txt").write_text(SECRET)
    settings = {**SECURED, **OPEN, "join": [dead_address], "advertise": "127.0.0.1", "secret_file": None}
    others = {"AVERAGER_CONFIG": "empty.toml", "AVERAGER_USE_PROXY": "false", "AVERAGER_MADE_UP": "1"}
    server = new.serve(**{**as_variables(settings), **others, **secret})
    assert server.address
    assert re.findall(r"unknown variable (\w+)", server.stderr) == ["AVERAGER_MADE_UP"]


def test_trainers_and_commands_read_the_secret_from_their_environment(old, new):
    holder = old.trainer()
    (new.folder / "secret.txt").write_text(SECRET)
    from_file = {"AVERAGER_SECRET": None, "AVERAGER_SECRET_FILE": "secret.txt"}
    for variables in {"AVERAGER_SECRET": SECRET}, from_file:
        trainer = new.trainer(worker=new.own_worker(**variables), join=holder.address(), secret=None)
        assert leader_of(trainer.status())["name"] == holder.name()
        assert leader_of(new.status(holder.address(), **variables))["name"] == holder.name()
    assert new.status(holder.address(), "--secret-file", "secret.txt", AVERAGER_SECRET=None)["leader"]


def test_trainers_read_the_silence_limit_from_their_environment(new):
    trainer = new.trainer(worker=new.own_worker(AVERAGER_SILENCE=47), secret=None)
    assert told_on_attaching(trainer.address()).silence_seconds == 47


def test_a_proxy_is_used_on_request(new, dead_address):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy.settimeout(DEADLINE_SECONDS)
        variables = {
            "grpc_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}",
            "no_proxy": None,
            "no_grpc_proxy": None,
        }
        new.command("status", dead_address, AVERAGER_USE_PROXY="true", **variables)
        with proxy.accept()[0] as connection, connection.makefile("rb") as request:
            assert request.readline().startswith(f"CONNECT {dead_address} ".encode())
