"""The page in a real browser, whose virtual clock skips the pauses between refreshes."""

import html
import itertools
import os
import re
import shutil
import subprocess
from http import HTTPStatus

import pytest

from averager.monitor import web
from averager.monitor.report import read_status
from averager.monitor.site import Site
from averager.v1 import peer_pb2 as pb
from tests.monitor.samples import ODD_NAME_SHOWN, busy_status, kept_status, odd_status, on_a_port

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--enable-logging=stderr",
    "--virtual-time-budget=7000",
    "--dump-dom",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]

pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium")


@pytest.fixture
def browse(tmp_path):
    """The page's HTML after one refresh for each status. None stands for a peer that has gone."""

    def browse(*statuses):
        assert CHROMIUM, "CI must install Chromium"
        site, pages = Site(), []
        for index, status in enumerate(statuses):
            if status is None:
                pages.append(web.Page(b"", status=HTTPStatus.BAD_GATEWAY))
            else:
                site.show(read_status(status), 2.0 * index)
                pages.append(site.routes["/dashboard.json"]())
        site.routes["/dashboard.json"] = itertools.chain(pages, itertools.repeat(pages[-1])).__next__
        with on_a_port(web.serving, site.routes) as address:
            command = [CHROMIUM, *FLAGS, f"--user-data-dir={tmp_path}", f"http://{address}/"]
            browser = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
        assert not re.findall(r".*:CONSOLE.*", browser.stderr)  # script errors, and breaches of the policy
        return browser.stdout

    return browse


def words_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def test_the_page_follows_a_swarm_from_its_start(browse):
    later = busy_status()
    later.runs[0].rounds = 42

    page = browse(pb.Status(troubles=["nobody answers"]), busy_status(), later)

    words = words_of(page)
    assert "led by hub in term 3 JSON Metrics Live" in words
    assert "Run gpt 2 trainers (needs 2), 42 rounds" in words
    assert "fast bfloat16 int8 1,200 512 3 MB 25% 75% 0 s" in words
    assert "Round time gpt 250 ms" in words
    assert "nobody answers" not in words
    lines = re.findall(r'<path class="line" d="([^"]*)"', page)
    assert [len(re.findall("[MLH]", line)) for line in lines] == [2, 3, 3, 3]  # the points of each series


def test_the_page_says_what_is_kept_and_marks_a_stuck_keeper(browse):
    page = browse(kept_status())

    words = words_of(page)
    assert "The keeper of run 'gpt' on 'laptop' is stuck: the disk is full" in words
    assert "Run vit kept at step 12, no trainers now Keepers 1 of 3 stuck" in words  # with no empty table between
    assert "hub gpt 1,199 1 900 MB 64, 1100 to 1199" in words
    assert '<td class="alarming"><bdi>laptop</bdi><span class="tag stuck">' in page


def test_names_stay_plain_text_and_stay_shown_when_the_peer_goes(browse):
    page = browse(odd_status(), None)

    assert page.count("<img") == 1  # the logo
    assert f"Run {ODD_NAME_SHOWN}" in words_of(page)
    assert f"is stuck: {ODD_NAME_SHOWN}" in words_of(page)
    assert "\u202e" not in page
    assert "The peer does not answer" in words_of(page)
