"""Errors, guards and streams of events, as the protocol has them."""

import asyncio
import contextlib
import ipaddress
import json
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pumice._core import DeviceError, Error
from pumice.llm import ContextError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
}


class RefusalError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: Exception) -> "RefusalError":
        if isinstance(error, RefusalError):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail)
        if isinstance(error, ValidationError):
            first = max(
                error.errors(), key=lambda own: len(own["loc"])
            )  # of a union's, the nearest
            # pydantic also names the member of a union that it was trying.
            place = ".".join(
                own for own in map(str, first["loc"]) if "[" not in own and own != "str"
            )
            return cls(
                400, f"{place or 'the body'}: {first['msg']}", param=place.partition(".")[0] or None
            )
        if isinstance(error, ContextError):
            return cls(400, str(error), "context_length_exceeded")
        if isinstance(error, Error):
            return cls(500 if isinstance(error, DeviceError) else 400, str(error))
        return cls(500, "the server failed; its log says why")

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return json_response(self.body, self.status, headers.get(self.status))


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since a request may hold half a character, which an error then repeats."""
    return Response(json.dumps(body), status, headers, "application/json")


def is_loopback(host: str | None) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


class Guard:
    """Refuses a request before its body is read, or as soon as that is too large."""

    def __init__(self, app: ASGIApp, api_key: str | None, most_bytes: int, is_local: bool) -> None:
        self._app, self._key, self._most_bytes, self._is_local = app, api_key, most_bytes, is_local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            self._check(scope)
        except RefusalError as refusal:
            return await refusal.response()(scope, receive, send)
        count = 0

        async def counting() -> Message:
            nonlocal count
            message = await receive()
            self._check_size(count := count + len(message.get("body", b"")))
            return message

        return await self._app(scope, counting, send)

    def _check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if scope["path"] in ("/health", "/v1/health"):
            return
        if self._key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(
                key.encode("latin-1"), self._key.encode()
            ):
                raise RefusalError(401, "the API key is wrong or missing", "invalid_api_key")
        elif self._is_local and not self._is_from_here(headers):
            raise RefusalError(
                403, "with no API key, this server answers only to localhost's own names and pages"
            )
        if (length := headers.get("content-length", "")).isdecimal():
            self._check_size(int(length))

    @staticmethod
    def _is_from_here(headers: Headers) -> bool:
        """Any web page can have a browser send to this machine, even under the page's own name."""
        with contextlib.suppress(ValueError):
            places = f"//{headers.get('host', 'localhost')}", headers.get("origin", "//localhost")
            return all(is_loopback(urlsplit(place).hostname) for place in places)
        return False

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            raise RefusalError(
                413,
                f"the request is over the limit of {self._most_bytes >> 20} MB",
                "request_too_large",
            )


@contextlib.contextmanager
def on_leaving(request: Request, stop: Callable[[], None]) -> Iterator[None]:
    """Calls `stop` when the client drops, and at the end. The body must have been read."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        stop()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
        stop()


class EventStream(Response):
    """Server-sent events. Those that are ready together are written together."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncIterator[list[Any]], held: contextlib.ExitStack) -> None:
        self._events, self._held = events, held
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(events: list[Any]) -> None:
            body = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})

        with self._held:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                async for events in self._events:
                    await write(events)
            except RefusalError as refusal:
                await write([refusal.body])
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
