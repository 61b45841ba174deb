"""What `--http` serves.

The status is sampled at a steady pace and each page is made at most once a sample, so no number of visitors
adds to the leader's load.
"""

import asyncio
import functools
import json
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib import resources

from averager.monitor import metrics, web
from averager.monitor.dashboard import dashboard_of
from averager.monitor.hosts import HostCheck
from averager.monitor.report import StatusReport, read_status
from averager.monitor.trends import Trends
from averager.monitor.web import Page
from averager.tasks import OnFailure, Tasks
from averager.wire import pb

SAMPLE_SECONDS = 2.0
_FILES = {
    "/": ("index.html", "text/html"),
    "/dashboard.css": ("dashboard.css", "text/css"),
    "/dashboard.js": ("dashboard.js", "text/javascript"),
    "/dom.js": ("dom.js", "text/javascript"),
    "/plot.js": ("plot.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}

Ask = Callable[[], Awaitable[pb.Status]]


class Site:
    def __init__(self, *, is_insecure: bool = False) -> None:
        self._trends, self._is_insecure = Trends(), is_insecure
        self.routes: dict[str, Callable[[], Page]] = {"/healthz": lambda: Page(b"ok\n")}
        for path, (name, content_type) in _FILES.items():
            body = (resources.files("averager.monitor") / "static" / name).read_bytes()
            self.routes[path] = functools.partial(Page, body, f"{content_type}; charset=utf-8")

    def show(self, report: StatusReport, now: float) -> None:
        self._trends.record(report, now)
        stamp = {"peer": report.asked, "sampled_at": now}  # by which a page tells a restart, and a sample that is old
        pages: dict[str, Callable[[], Page]] = {
            "/metrics": lambda: Page(metrics.exposition(report), metrics.CONTENT_TYPE),
            "/status.json": lambda: _json(report.as_dict()),
            "/dashboard.json": lambda: _json(dashboard_of(report, self._trends, is_insecure=self._is_insecure) | stamp),
        }
        self.routes.update({path: functools.cache(make) for path, make in pages.items()})


@asynccontextmanager
async def monitoring(
    listener: socket.socket, hosts: HostCheck, site: Site, ask: Ask, on_failure: OnFailure
) -> AsyncIterator[None]:
    tasks = Tasks(on_failure)

    async def sample() -> None:
        site.show(read_status(await ask()), time.monotonic())

    async def keep_sampling() -> None:
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            await sample()

    await sample()
    tasks.spawn(keep_sampling())
    try:
        async with web.serving(listener, hosts, site.routes):
            yield
    finally:
        await tasks.finish(0)


def _json(value: object) -> Page:
    return Page(json.dumps(value, default=vars, separators=(",", ":")).encode(), "application/json")
