"""Addresses as people type them. Nothing here opens a socket."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from averager.config.address import parse_address, parse_join
from averager.config.settings import PeerSettings
from averager.errors import ConfigError


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        (" Lab.Example.org:7701\n", "lab.example.org:7701"),
        ("lab", "lab:7700"),
        ("192.0.2.1", "192.0.2.1:7700"),
        ("::1", "[::1]:7700"),
        ("[0:0::1]:80", "[::1]:80"),
        ("[0:0::1]", "[::1]:7700"),
        ("[::1]:80", "[::1]:80"),
        (" peer_1:80\n", "peer_1:80"),
    ],
)
def test_an_address_has_one_canonical_form(text, canonical):
    assert str(parse_address(text)) == canonical


@pytest.mark.parametrize(
    "text",
    ["", ":7700", "7700", 7700, "lab:", "lab:port", "lab:65536", "http://lab:7700", "my lab", "192.0.2.300", "1.2.3"],
)
def test_a_malformed_address_is_refused_with_an_example(text):
    with pytest.raises(ConfigError, match="HOST:PORT, such as"):
        parse_address(text)


@given(st.text("a1.:[]%- ", max_size=12) | st.ip_addresses().map(str))
def test_any_text_is_refused_or_reads_back_the_same(text):
    try:
        address = parse_address(text)
    except ConfigError:
        return
    assert parse_address(str(address)) == address


@pytest.mark.parametrize("join", ["a:1, b:2,", ["a:1", "b:2"], ("a:1,b:2", "A:1"), ["a:1, b:2,", "A:1"]])
def test_join_is_a_list_or_a_comma_separated_string(join):
    assert list(map(str, parse_join(join))) == ["a:1", "b:2"]


@pytest.mark.parametrize("text", ["localhost", "127.0.0.1", "127.8.8.8", "::1"])
def test_loopback_is_recognised(text):
    assert parse_address(text).is_loopback


@pytest.mark.parametrize("text", ["0.0.0.0", "::", "192.0.2.1", "localhost.example.org", "127.0.0.1.example.org"])
def test_nothing_else_passes_for_loopback(text):
    assert not parse_address(text).is_loopback


@pytest.mark.parametrize("options", [{"advertise": "0.0.0.0"}, {"join": "[::]:7700"}, {"join": "lab:0"}], ids=str)
def test_an_address_that_nobody_could_dial_is_refused(options):
    with pytest.raises(ConfigError, match="cannot be dialled"):
        PeerSettings.of(insecure=True, **options)
