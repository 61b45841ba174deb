from averager import limits
from averager_client._rounds.serials import OfferSerials


def test_each_keys_serials_rise_by_one():
    serials = OfferSerials()
    assert [serials.next_for(key) for key in "aababa"] == [1, 2, 3, 3, 4, 4]


def test_a_key_that_was_forgotten_never_repeats_one():
    serials = OfferSerials()
    last = max(serials.next_for("old") for _ in range(3))
    for key in range(limits.OFFERS_A_PEER):
        serials.next_for(str(key))
    assert "old" not in serials._last
    assert serials.next_for("old") > last
