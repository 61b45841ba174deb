"""A read-only HTTP server that is safe to run on a peer's own loop.

A connection gets one small request, one answer and a deadline, and their number is capped.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from email.utils import formatdate
from http import HTTPStatus
from typing import NamedTuple

import h11

from averager.monitor.hosts import HostCheck

MOST_CONNECTIONS = 64
DEADLINE_SECONDS = 10.0
_LONGEST_REQUEST_BYTES = 2**15  # browsers send along the cookies of everything else on localhost
_HEADERS = [
    ("Connection", "close"),
    ("Allow", "GET, HEAD"),
    ("Cache-Control", "no-store"),
    ("X-Content-Type-Options", "nosniff"),
    ("Referrer-Policy", "no-referrer"),
    (
        "Content-Security-Policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
]


class Page(NamedTuple):
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    status: HTTPStatus = HTTPStatus.OK


Routes = Mapping[str, Callable[[], Page]]

_UNKNOWN_HOST = Page(
    b"This peer does not answer to that host name. Add it with `averager serve --http-allow-host NAME`.\n",
    status=HTTPStatus.FORBIDDEN,
)


@asynccontextmanager
async def serving(listener: socket.socket, hosts: HostCheck, routes: Routes) -> AsyncIterator[None]:
    connections = _Connections(hosts, routes)
    server = await asyncio.start_server(connections.serve, sock=listener)
    try:
        yield
    finally:
        server.close()
        await connections.end()


class _Connections:
    def __init__(self, hosts: HostCheck, routes: Routes) -> None:
        self._hosts, self._routes = hosts, routes
        self._open: dict[asyncio.StreamWriter, asyncio.Event] = {}  # the oldest first, and when each has ended

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._open) >= MOST_CONNECTIONS:  # the oldest goes, or idle clients could lock out a health check
            oldest = next(iter(self._open))
            del self._open[oldest]
            oldest.transport.abort()
        ended = self._open[writer] = asyncio.Event()
        try:
            with suppress(OSError):  # TimeoutError is one
                async with asyncio.timeout(DEADLINE_SECONDS):
                    await self._respond(reader, writer)
        finally:
            self._open.pop(writer, None)
            writer.transport.abort()
            ended.set()

    async def end(self) -> None:
        for writer, ended in list(self._open.items()):
            writer.transport.abort()
            await ended.wait()

    async def _respond(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection, wants_body = h11.Connection(h11.SERVER, _LONGEST_REQUEST_BYTES), True
        try:
            while (request := connection.next_event()) is h11.NEED_DATA:
                connection.receive_data(await reader.read(4096))
        except h11.RemoteProtocolError as error:
            page = _refusal(HTTPStatus(error.error_status_hint))
        else:
            if not isinstance(request, h11.Request):
                return
            page, wants_body = self._page_for(request), request.method != b"HEAD"
        if not writer.is_closing():
            writer.write(_head_of(page, connection) + (page.body if wants_body else b""))
            writer.close()
            await writer.wait_closed()

    def _page_for(self, request: h11.Request) -> Page:
        if request.method not in (b"GET", b"HEAD"):
            return _refusal(HTTPStatus.METHOD_NOT_ALLOWED)
        if not self._hosts.admits(dict(request.headers)):
            return _UNKNOWN_HOST
        route = self._routes.get(request.target.partition(b"?")[0].decode("latin-1"))
        return route() if route else _refusal(HTTPStatus.NOT_FOUND)


def _refusal(status: HTTPStatus) -> Page:
    return Page(f"{status.phrase}\n".encode(), status=status)


def _head_of(page: Page, connection: h11.Connection) -> bytes:
    headers = [("Content-Type", page.content_type), ("Content-Length", str(len(page.body))), *_HEADERS]
    headers.append(("Date", formatdate(usegmt=True)))
    return connection.send(h11.Response(status_code=page.status, reason=page.status.phrase, headers=headers))
