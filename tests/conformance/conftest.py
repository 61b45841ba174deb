from collections import Counter, defaultdict

import pytest

from tests.conformance.story import Story
from tests.support import Server


@pytest.fixture(scope="module")
def server():
    server = Server()
    yield server
    server.close()


@pytest.fixture
def check(server, record_property):
    def check(case):
        record_property("optimizer", case.names[1])
        refusals = Story(case, server).play()
        assert refusals.keys() == case.refusals.keys(), refusals
        for situation, cause in case.refusals.items():
            assert cause in refusals[situation]
        record_property("outcome", "refused" if refusals else "matched")

    return check


def pytest_terminal_summary(terminalreporter):
    """Counts the outcomes of the full form, by optimizer."""
    counts = defaultdict(Counter)
    for report in (*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")):
        if "everything.py" in report.nodeid and (facts := dict(report.user_properties)):
            counts[facts["optimizer"]][facts.get("outcome", "failed")] += 1
    if counts:
        terminalreporter.section("conformance")
        for name, count in [*sorted(counts.items()), ("all", sum(counts.values(), Counter()))]:
            figures = (f"{count[outcome]:5} {outcome}" for outcome in ("matched", "refused", "failed"))
            terminalreporter.line(f"{name:40}{''.join(figures)}")
