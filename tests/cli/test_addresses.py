import pytest

from averager.address import parse_address, parse_join
from averager.errors import ConfigError


@pytest.mark.parametrize(
    ("typed", "canonical"),
    [
        ("Lab.Example.org", "lab.example.org:7700"),
        (" peer_1:80\n", "peer_1:80"),
        ("[::1]:80", "[::1]:80"),
        ("[0:0::1]", "[::1]:7700"),
        ("::1", "[::1]:7700"),
    ],
)
def test_usual_spellings_of_an_address_are_read(typed, canonical):
    assert str(parse_address(typed)) == canonical


@pytest.mark.parametrize("typed", ["", "7700", ":7700", "lab:", "lab:65536", "1.2.3", "http://lab:80", "a b", 7700])
def test_what_is_no_address_is_refused_with_an_example(typed):
    with pytest.raises(ConfigError, match="HOST:PORT, such as"):
        parse_address(typed)


def test_join_takes_lists_and_commas_and_drops_repeats():
    assert [str(address) for address in parse_join(["a, b:1,", "A:7700"])] == ["a:7700", "b:1"]
