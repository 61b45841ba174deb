"""The page in a real browser. With SCREENSHOTS set to a folder, each test leaves its last view there."""

import itertools
import os
import re
from http import HTTPStatus
from pathlib import Path

import pytest

from averager.monitor import web
from averager.monitor.report import read_status
from averager.monitor.site import Site
from averager.wire import pb
from tests.monitor.browser import CHROMIUM, DESKTOP, PHONE, Browser
from tests.monitor.samples import ODD_NAME_SHOWN, busy_status, kept_status, learning_status, odd_status, on_a_port
from tests.support import wait_until

pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium")
each_size = pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])


class Page:
    def __init__(self, browser, site, address):
        self.evaluate, self._browser, self.site, self._address = browser.evaluate, browser, site, address
        self._terms = itertools.count(1)

    def show(self, status, size=DESKTOP):
        """Returns once it is drawn, which the term in the headline tells."""
        status.roster.leadership.term = term = next(self._terms)
        self.site.show(read_status(status), 2.0 * term)
        if term == 1:
            self._browser.open(f"http://{self._address}/", size)
        self.wait_for(f"in term {term} ")

    def words(self):
        return " ".join(self.evaluate("document.body?.innerText ?? ''").split())

    def wait_for(self, text):
        wait_until(lambda: text in self.words(), f"the page says {text!r}")

    def boxes(self, selector):
        return self.evaluate(
            f"[...document.querySelectorAll({selector!r})].map((n) => n.getBoundingClientRect().toJSON())"
        )


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    assert CHROMIUM, "CI must install Chromium"
    yield (browser := Browser(tmp_path_factory.mktemp("profile")))
    browser.close()


@pytest.fixture
def page(browser, request):
    with on_a_port(web.serving, (site := Site()).routes) as address:
        yield Page(browser, site, address)
        if folder := os.environ.get("SCREENSHOTS"):
            Path(folder, f"{request.node.name}.png").write_bytes(browser.screenshot(captureBeyondViewport=True))
        browser.open("about:blank")
    complaints, browser.complaints = browser.complaints, []
    assert complaints == []


def empty_status():
    return pb.Status(asked="h", roster=busy_status().roster)


@each_size
def test_the_first_screen_answers_four_questions_in_order(page, size):
    page.show(learning_status(), size)

    answers = r"LEARNING loss 2.25 .* MOVING step 1,200 512 samples .* HELD UP BY 'slow' .* ON DISK step 1,199"
    assert re.search(f"Live .*{answers}", page.words())
    assert "fast 60,000 62% ada 24,000 25% slow 12,000 12%" in page.words()
    assert all(box["bottom"] <= size[1] and box["right"] <= size[0] for box in page.boxes(".answer"))
    lines = page.evaluate("[...document.querySelectorAll('path.line')].map((line) => line.getAttribute('d'))")
    assert [len(re.findall("[MLH]", line)) for line in lines] == [150, 1, 150, 1, 1]  # the points of each plot


@each_size
def test_an_empty_swarm_says_how_to_join(page, size):
    page.show(empty_status(), size)

    assert 'Averager(join="127.0.0.1:7700")' in page.words()
    assert "Live" not in page.words()
    assert page.boxes("[data-plot]") == []


@each_size
def test_a_stall_is_plain(page, size):
    page.show(status := learning_status(), size)
    del status.trainers[1]
    status.runs[0].idle_seconds = 40
    status.runs[0].lost.add(name="slow", age_seconds=38)
    page.show(status)

    words = page.words()
    assert "Live" not in words
    assert "stalled at step 1,200 0 samples a second, last step 40 s ago" in words
    assert "too few trainers, 1 of 2 Lost: 'slow'." in words
    assert "slow lost 38 s ago" in words.replace("slowlost", "slow lost")


@each_size
def test_the_longest_names_push_nothing_off_the_screen(page, size):
    status, name = learning_status(), "W" * 128
    status.runs[0].name = status.keepers[0].keeper.run = status.roster.peers[0].name = name
    status.runs[0].chronicle.credits[name[:64]] = 1
    for line in status.trainers:
        line.trainer.run, line.trainer.name = name, name[:-1] + line.trainer.name[0]
    page.show(status, size)

    assert page.evaluate("document.documentElement.scrollWidth") <= size[0]
    for table, columns in ("Trainers", 5 if size == PHONE else 9), ("Credits", 3), ("Keepers", 3), ("Peers", 2):
        [section], headings = page.boxes(f"section[data-key={table}]"), page.boxes(f"[data-key={table}] th")
        assert headings[columns - 1]["right"] <= section["right"] <= size[0]


def test_names_stay_plain_text(page):
    page.show(odd_status())

    assert len(page.boxes("img")) == 1  # the logo
    assert f"Run {ODD_NAME_SHOWN}" in page.words()
    assert f"is stuck: {ODD_NAME_SHOWN}" in page.words()
    assert "\u202e" not in page.evaluate("document.body.outerHTML")


def test_the_page_says_what_is_kept_and_marks_a_stuck_keeper(page):
    page.show(kept_status())

    assert "The keeper of run 'gpt' on 'laptop' is stuck: the disk is full" in page.words()
    assert "hub gpt 1,199 1 900 MB 64, 1100 to 1199" in page.words()
    assert len(page.boxes("td.alarming .tag.stuck")) == 1


def test_a_selection_and_the_focus_stay_while_the_figures_go_on(page):
    page.show(status := learning_status(), PHONE)
    page.evaluate("""
        const table = document.querySelector(".scroller");
        table.focus();
        table.scrollLeft = 50;
        getSelection().selectAllChildren(table.querySelector("[data-key=slow] bdi"));
    """)
    status.trainers[1].trainer.activity.step = 4321
    del status.trainers[0]
    page.show(status)

    assert "slow 4,321" in page.words()
    assert page.evaluate("[`${getSelection()}`, document.activeElement.ariaLabel, table.scrollLeft]") == [
        "slow",
        "Trainers",
        50,
    ]


def test_old_figures_are_dimmed_and_dated_and_a_restart_is_named(page):
    page.show(status := learning_status())
    page.site.routes["/dashboard.json"] = lambda: web.Page(b"", status=HTTPStatus.BAD_GATEWAY)
    page.wait_for("These figures are from")
    assert re.search(r"No answer .*loss 2.25", page.words())
    assert page.evaluate("getComputedStyle(document.querySelector('main')).opacity") == "0.45"

    status.asked = "its new id"
    page.show(status)
    assert re.search(r"Live .*The peer restarted", page.words())


@each_size
def test_nothing_moves_when_a_note_goes_the_run_ends_or_another_starts(page, size):
    def places():
        return [
            (box["top"], box["height"]) for box in page.boxes("article:first-of-type :is(.answer, section, figure)")
        ]

    page.show(status := learning_status(), size)
    before = places()
    status.trainers[0].ClearField("waiting")
    page.show(status)
    assert places() == before

    other = empty_status()
    other.trainers.add(trainer=pb.Trainer(run="another", name="new"))
    page.show(other)
    assert places() == before
    assert re.search(r"Run gpt .*loss 2.25 .*ended at step 1,200 .*Run another", page.words())
