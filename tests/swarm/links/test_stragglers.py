import pytest
from hypothesis import given
from hypothesis import strategies as st

from averager.swarm.links.stragglers import find_straggler
from averager.v1 import swarm_pb2 as pb

MARGIN_SECONDS = 10


def flows_after(seconds, **link_seconds):
    """Everyone streams to everyone, at the pace of the slower end."""

    def flow(sender, receiver):
        total = max(link_seconds[sender], link_seconds[receiver])
        return pb.Flow(sender=sender, fraction=min(seconds / total, 1), seconds=min(seconds, total))

    return {to: [flow(sender, to) for sender in link_seconds if sender != to] for to in link_seconds}


@pytest.mark.parametrize("slow", "abc")
def test_the_peer_on_every_slow_stream_is_the_crawler(slow):
    crawl = find_straggler(flows_after(3, **{"a": 1, "b": 1, "c": 1, slow: 100}), MARGIN_SECONDS)
    assert (crawl.peer, crawl.seconds_left) == (slow, pytest.approx(97))


@given(st.floats(0.01, 10_000), st.floats(0.01, 10_000))
def test_nobody_crawls_where_all_are_equally_slow(seconds, link):
    assert find_straggler(flows_after(seconds, a=link, b=link, c=link), MARGIN_SECONDS) is None


def test_a_crawler_that_is_nearly_done_may_finish():
    assert find_straggler(flows_after(90, a=1, b=1, c=100), MARGIN_SECONDS) is None


def test_starting_again_must_be_clearly_sooner():
    assert find_straggler(flows_after(3, a=30, b=30, c=100), MARGIN_SECONDS) is None
    assert find_straggler(flows_after(3, a=20, b=20, c=100), MARGIN_SECONDS).peer == "c"


def test_a_lone_reducer_is_not_blamed_for_its_slowest_sender():
    flows = {"hub": flows_after(3, hub=1, a=1, b=1, c=100)["hub"]}
    assert find_straggler(flows, MARGIN_SECONDS).peer == "c"


def test_streams_that_have_not_begun_prove_nothing():
    assert find_straggler({"a": [pb.Flow(sender="b", fraction=0, seconds=60)], "b": []}, MARGIN_SECONDS) is None
