import socket

import pytest

from averager.config.address import Address
from averager.monitor.hosts import HostCheck

LOOPBACK, EVERYWHERE = Address("127.0.0.1", 7780), Address("0.0.0.0", 7780)
PROXIED = {b"x-forwarded-for": b"192.0.2.1"}


def admits(check, host, headers=None):
    return check.admits({b"host": host.encode(), **(headers or {})})


@pytest.mark.parametrize(
    "host",
    ["127.0.0.1:7780", "[::1]:7780", "192.0.2.1", "localhost:8000", "LocalHost.", "a.localhost", "typed:7780", "desk"],
)
@pytest.mark.parametrize("allowed", [(), ["lab.example"]])
def test_addresses_and_local_names_are_always_answered(monkeypatch, host, allowed):
    monkeypatch.setattr(socket, "gethostname", lambda: "Desk")
    assert admits(HostCheck(LOOPBACK, "typed", allowed), host)


@pytest.mark.parametrize(
    "host", ["other.example:7780", "other.example", "localhost.example", "127.0.0.1.example", "notlocalhost", "", "é"]
)
def test_other_names_are_refused_on_loopback_only(host):
    assert not admits(HostCheck(LOOPBACK), host)
    assert admits(HostCheck(EVERYWHERE), host)


@pytest.mark.parametrize("headers", [PROXIED, {b"authorization": b"Basic YTpi"}])
@pytest.mark.parametrize("host", ["lab.example", "lab.example:8443"])
def test_a_proxy_that_passes_on_its_own_name_needs_no_setting(host, headers):
    assert admits(HostCheck(LOOPBACK), host, headers)


def test_a_page_gains_nothing_by_setting_a_proxys_headers():
    assert not admits(HostCheck(LOOPBACK), "other.example:7780", PROXIED)
    assert not admits(HostCheck(LOOPBACK._replace(port=80)), "other.example", PROXIED)


@pytest.mark.parametrize("listening", [LOOPBACK, EVERYWHERE])
def test_once_names_are_given_no_others_are_answered(listening):
    check = HostCheck(listening, allowed=["lab.example"])
    assert admits(check, "lab.example:7780")
    assert not admits(check, "other.example", PROXIED)
