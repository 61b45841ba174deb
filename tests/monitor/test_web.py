import logging
import socket
import time
from contextlib import ExitStack
from email.utils import parsedate_to_datetime

import pytest

from averager.cli.serve_command import bind_http
from averager.errors import ConfigError
from averager.monitor import site, web
from tests.monitor.samples import busy_status, fetch, on_a_port
from tests.support import DEADLINE_SECONDS, wait_until

LARGE = bytes(32 * 2**20)  # more than a socket's buffers hold
ROUTES = {"/": lambda: web.Page(b"hello"), "/large": lambda: web.Page(LARGE)}


@pytest.fixture
def address(caplog, monkeypatch):
    monkeypatch.setattr(web, "DEADLINE_SECONDS", 10 * DEADLINE_SECONDS)  # so that no test passes by waiting for it
    with on_a_port(web.serving, ROUTES) as address:
        yield address
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.WARNING]


def connect(address):
    return socket.create_connection(address, timeout=DEADLINE_SECONDS)


def test_pages_can_only_be_read(address):
    assert fetch(address, "/?query").text == "hello"
    assert fetch(address, "/", "HEAD").headers["Content-Length"] == "5"
    assert fetch(address, "/", "POST").status == 405
    assert fetch(address, "/../site.py").status == 404


@pytest.mark.parametrize("path", ["/", "/missing"])
def test_every_response_is_dated(address, path):
    before = int(time.time())
    assert before <= parsedate_to_datetime(fetch(address, path).headers["Date"]).timestamp() <= time.time()


def test_a_page_that_has_pointed_its_own_name_here_reads_nothing(address):
    response = fetch(address, "/", Host=f"rebound.example:{address.port}")
    assert (response.status, "--http-allow-host" in response.text) == (403, True)


def test_pages_may_load_nothing_from_elsewhere_and_nothing_inline(address):
    policy = fetch(address, "/").headers["Content-Security-Policy"]

    assert policy.startswith("default-src 'none';")
    assert {word for rule in policy.split(";") for word in rule.split()[1:]} == {"'none'", "'self'", "'script'"}


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        pytest.param(b"GET / HTTP/1.0\r\n\r\n", b"200", id="HTTP 1.0"),
        pytest.param(b"\x16\x03\x01\x02\x00\x01", b"400", id="TLS"),
        pytest.param(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"405", id="gRPC"),
        pytest.param(b"GET /\xff\x00 HTTP/1.1\r\n\r\n", b"400", id="binary path"),
        pytest.param(b"GET /".ljust(2**15 + 1, b"a"), b"431", id="endless"),
    ],
)
def test_an_odd_request_gets_an_answer(address, request_bytes, status):
    with connect(address) as client, client.makefile("rb") as answer:
        client.sendall(request_bytes)
        assert answer.readline().split()[1] == status


def test_clients_that_leave_early_or_never_read_harm_nobody(address):
    connect(address).close()
    with connect(address) as deaf:
        with connect(address) as leaving:
            for client in (deaf, leaving):
                client.sendall(b"GET /large HTTP/1.0\r\n\r\n")
                assert client.recv(4) == b"HTTP"
        assert fetch(address, "/").text == "hello"


def test_idle_clients_cannot_lock_others_out(address):
    with ExitStack() as stack:
        idle = [stack.enter_context(connect(address)) for _ in range(web.MOST_CONNECTIONS)]

        assert fetch(address, "/").text == "hello"
        assert idle[0].recv(1) == b""


def test_a_silent_client_is_dropped_at_the_deadline(address, monkeypatch):
    monkeypatch.setattr(web, "DEADLINE_SECONDS", 0.01)
    with connect(address) as client:
        assert client.recv(1) == b""


def test_stopping_does_not_wait_for_clients(monkeypatch):
    monkeypatch.setattr(web, "DEADLINE_SECONDS", 10 * DEADLINE_SECONDS)
    with ExitStack() as stack:
        with on_a_port(web.serving, ROUTES) as address:
            idle = stack.enter_context(connect(address))
            fetch(address, "/")  # connections are accepted in order, so the idle one has been
        assert idle.recv(1) == b""


def test_a_taken_port_is_named(address):
    with pytest.raises(ConfigError, match=f"http: Cannot listen on {address}: the port is taken"):
        bind_http(address)


def test_visitors_cause_no_questions_to_the_leader(monkeypatch):
    monkeypatch.setattr(site, "SAMPLE_SECONDS", 10 * DEADLINE_SECONDS)
    questions = []

    async def ask():
        questions.append(None)
        return busy_status()

    with on_a_port(site.monitoring, site.Site(), ask, pytest.fail) as address:
        assert [fetch(address, path).status for path in ("/metrics", "/status.json", "/dashboard.json")] == [200] * 3
    assert len(questions) == 1


def test_a_failure_of_sampling_reaches_the_owner(monkeypatch):
    monkeypatch.setattr(site, "SAMPLE_SECONDS", 0.01)
    status, failures = busy_status(), []

    async def ask():
        status.runs[0].rounds += 1
        if status.runs[0].rounds == 43:
            raise RuntimeError("one bad sample")
        return status

    with on_a_port(site.monitoring, site.Site(), ask, failures.append):
        wait_until(lambda: failures)
    assert str(failures[0]) == "one bad sample"
