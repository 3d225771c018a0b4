"""Serves one page that changes, to this machine alone."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

from burnish.core.errors import BurnishError
from burnish.core.plan import digest
from burnish.report.page import Page, waiting_page

_LOOPBACK = "127.0.0.1"
_OWN_NAMES = (_LOOPBACK, "localhost")


class Edition(NamedTuple):
    version: object  # while its `repr` stays the same, so does the page
    page: Callable[[], Page]


class Server(ThreadingHTTPServer):
    """It works only when it is asked, and makes each edition once: it shares the cores with what is being timed."""

    def __init__(self, latest: Callable[[], Edition], port: int = 0) -> None:
        try:
            super().__init__((_LOOPBACK, port), _Handler)
        except OSError as error:
            raise BurnishError(f"Cannot listen on port {port}: {error.strerror}. Give --port another.") from None
        self._latest, self._lock, self._made = latest, threading.Lock(), ("", b"")

    @property
    def url(self) -> str:
        return f"http://{_LOOPBACK}:{self.server_port}/"

    def current(self) -> tuple[str, bytes]:
        """A tag for the page, and the page."""
        with self._lock:
            try:
                edition = self._latest()
                if (tag := f'"{digest(edition.version)}"') != self._made[0]:
                    self._made = tag, edition.page().html(is_live=True).encode()
            except BurnishError as error:
                self._made = f'"{digest(str(error))}"', waiting_page(str(error)).html(is_live=True).encode()
            return self._made


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30

    def do_GET(self) -> None:
        # A site on the internet can point its own name at loopback, and must not read the model's source that way.
        if self.headers.get("Host", "").partition(":")[0] not in _OWN_NAMES:
            return self.send_error(HTTPStatus.FORBIDDEN, f"Use {self.server.url}")
        if urlsplit(self.path).path != "/":
            return self.send_error(HTTPStatus.NOT_FOUND)
        tag, page = self.server.current()
        is_known = self.headers.get("If-None-Match") == tag
        self.send_response(HTTPStatus.NOT_MODIFIED if is_known else HTTPStatus.OK)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Content-Length", str(len(page)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("ETag", tag)
        self.end_headers()
        self.wfile.write(b"" if is_known else page)

    def handle(self) -> None:
        with suppress(ConnectionError):  # the reader has closed the tab
            super().handle()

    def log_message(self, *_: object) -> None:
        pass
