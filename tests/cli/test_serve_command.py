import json
import re
import shlex
import signal
import socket

import pytest
import torch

from averager import __version__
from averager.cli import serve_command
from averager.config.address import parse_address
from averager.config.secret import parse_secret
from tests.monitor.samples import fetch
from tests.support import SECRET, average_together, wait_until


def logged_next(process):
    line = process.stderr.readline()
    assert line.startswith("{"), f"not a JSON record: {line!r}"
    return json.loads(line)["message"]


def test_a_swarm_grows_from_the_printed_lines_and_signals_end_it_cleanly(launch, swarm):
    http_flags = "--http", "127.0.0.1:0", "--http-allow-host", "lab.example"
    first = launch("serve", "--listen", "127.0.0.1:0", *http_flags, AVERAGER_SECRET=SECRET)
    listening, _, in_python, in_shell, dashboard = (first.stdout.readline() for _ in range(5))
    http = parse_address(re.fullmatch(r"Dashboard: http://(.*)/\n", dashboard)[1])
    second = launch(*shlex.split(in_shell)[1:], AVERAGER_SECRET=SECRET, AVERAGER_LOG_FORMAT="json", AVERAGER_NAM="x")
    warning = logged_next(second)
    while not logged_next(second).startswith("Listening on"):
        pass
    join = re.fullmatch(r' +Averager\(join="(.*)"\)\n', in_python)[1]
    trainers, tensors = swarm.trainers(2, join=join, secret=SECRET), [[torch.zeros(3)], [torch.ones(3)]]

    average_together(trainers, tensors)

    assert "with mutual TLS" in listening
    assert tensors[0][0].tolist() == [0.5] * 3
    assert fetch(http, "/healthz").text == "ok\n"
    assert [fetch(http, "/", Host=host).status for host in ("lab.example", "other.example")] == [200, 403]
    expected = {"averager_peers 4.0", 'averager_trainer_rounds_total{run="default",trainer="trainer0"} 1.0'}
    wait_until(lambda: expected <= set(fetch(http, "/metrics").text.splitlines()), f"the metrics hold {expected}")

    swarm.close()
    second.send_signal(signal.SIGINT)
    json_output, json_log = second.communicate()
    first.send_signal(signal.SIGTERM)
    _, text_log = first.communicate()

    assert (first.returncode, second.returncode) == (0, 0)
    assert "Traceback" not in text_log + json_log
    assert SECRET not in text_log + json_log
    assert json_output == ""
    assert warning == "Ignoring the unknown variable AVERAGER_NAM. Did you mean 'AVERAGER_NAME'?"


def test_a_taken_port_is_one_line_of_error(launch):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        process = launch("serve", "--listen", address)
        output, errors = process.communicate()

    assert (process.returncode, output) == (2, "")
    assert re.fullmatch(f"Error: Cannot listen on {address}: the port is taken.*\n", errors)


def test_listening_beyond_loopback_without_a_secret_is_refused(launch):
    process = launch("serve", "--listen", "0.0.0.0:0")

    assert "Make one with `averager secret`" in process.communicate()[1]
    assert process.returncode == 2


@pytest.mark.parametrize(("host", "warns"), [("127.0.0.1", False), ("0.0.0.0", True)])
def test_a_dashboard_beyond_loopback_gets_a_warning(monkeypatch, caplog, host, warns):
    monkeypatch.setattr(serve_command, "bind", lambda *_: None)
    serve_command.bind_http(parse_address(host))
    assert ("needs no secret" in caplog.text) == warns


def test_the_lines_for_another_machine_carry_insecure_only_where_it_is_needed():
    assert serve_command.banner("[::]:7700", "[2001:db8::1]:7700", secured=False)[2:] == [
        '    Averager(join="[2001:db8::1]:7700", insecure=True)',
        '    averager serve --join "[2001:db8::1]:7700" --listen 0.0.0.0:7700 --insecure',
    ]
    assert serve_command.banner("0.0.0.0:7700", "lab:7700", secured=True)[1:] == [
        "To join from another machine, with the same AVERAGER_SECRET or an invite:",
        '    Averager(join="lab:7700")',
        "    averager serve --join lab:7700 --listen 0.0.0.0:7700",
    ]


def test_each_secret_is_new_and_usable(launch):
    one, other = (launch("secret").communicate()[0] for _ in range(2))

    assert one != other
    assert parse_secret(one) == one.strip()


@pytest.mark.parametrize(
    ("arguments", "expected"), [("--version", f"averager {__version__}"), ("serve --help", "Run a standalone peer")]
)
def test_help_and_version_import_nothing_slow(launch, arguments, expected):
    output, imports = launch(*arguments.split(), PYTHONPROFILEIMPORTTIME="1").communicate()

    assert expected in output
    assert set(re.findall(r"\| +(torch|grpc|numpy|typer)$", imports, re.MULTILINE)) == {"typer"}
