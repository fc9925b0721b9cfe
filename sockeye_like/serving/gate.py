"""What every request to a model passes through: the key, the limits, the metrics, and errors in its API's form."""

import asyncio
import hmac
import logging
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import parse_qsl

import prometheus_client
from fastapi import HTTPException, Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException as AnyHTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message

from sockeye_like.core.errors import UserError

logger = logging.getLogger(__name__)

#: A client that sends slowly holds a place in the queue.
SECONDS_FOR_A_BODY = 120.0
_MOST_FIELDS = 100

Handler = Callable[[Request], Awaitable[Response]]


class Gate:
    def __init__(self, key: str, max_queue: int) -> None:
        """With an empty `key`, none is asked for."""
        self._key, self._max_queue, self._in_progress = key.encode(errors="replace"), max_queue, 0
        self.is_ready = False
        self.registry = registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=registry)
        own: dict[str, Any] = {"namespace": "sockeye_like", "registry": registry}
        self._requests = prometheus_client.Counter("requests", "Answered requests.", ["route", "status"], **own)
        self._seconds = prometheus_client.Histogram("request_seconds", "Time to an answer.", ["route"], **own)
        waiting = prometheus_client.Gauge("requests_in_progress", "Accepted and not yet answered.", **own)
        waiting.set_function(lambda: self._in_progress)
        self.batch_sizes = prometheus_client.Histogram(
            "batch_size", "Lines or recordings in a batch.", ["kind"], buckets=[2**one for one in range(9)], **own
        )

    def has_key(self, request: Request, field: object = None) -> bool:
        """As a bearer token, or in the `field` of a body."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        given = (
            token.strip().encode("latin-1") if scheme.lower() == "bearer" else b"",
            str(field or "").encode(errors="replace"),
        )
        return not self._key or any(hmac.compare_digest(one, self._key) for one in given)

    def guarded(self, handler: Handler, most_bytes: int, error_body: Callable[[int, str], object]) -> Handler:
        async def endpoint(request: Request) -> Response:
            start, route = time.perf_counter(), request.scope["route"].path
            try:
                response = await self._admitted(handler, request, most_bytes)
            except Exception as error:
                status, message = _explained(error, route)
                headers = {"Retry-After": "1"} if status == 503 else None
                response = JSONResponse(error_body(status, message.encode(errors="replace").decode()), status, headers)
            self._requests.labels(route, response.status_code).inc()
            self._seconds.labels(route).observe(time.perf_counter() - start)
            return response

        return endpoint

    async def _admitted(self, handler: Handler, request: Request, most_bytes: int) -> Response:
        if not self.is_ready:
            raise HTTPException(503, "The models are still loading.")
        if self._in_progress >= self._max_queue:
            raise HTTPException(503, f"The server is busy with {self._max_queue} requests (--max-queue).")
        too_large = HTTPException(413, f"The request has more than {most_bytes:,} bytes.")
        if int(request.headers.get("content-length", 0)) > most_bytes:
            raise too_large
        received, deadline = 0, asyncio.get_running_loop().time() + SECONDS_FOR_A_BODY

        async def receive() -> Message:
            nonlocal received
            async with asyncio.timeout_at(deadline):
                message = await request.receive()
            if (received := received + len(message.get("body", b""))) > most_bytes:
                raise too_large
            return message

        self._in_progress += 1
        try:
            return await handler(Request(request.scope, receive))
        finally:
            self._in_progress -= 1


async def form_of(request: Request, files: int, most_bytes: int = 2**20) -> FormData:
    """`most_bytes` is for a field that is no file."""
    try:
        if media_type(request) == "application/x-www-form-urlencoded":
            # Starlette reads bytes that are not percent-encoded as Latin-1, but `curl -d` sends them as UTF-8.
            text = (await request.body()).decode()
            return FormData([*parse_qsl(text, keep_blank_values=True, errors="strict", max_num_fields=_MOST_FIELDS)])
        return await request.form(max_files=files, max_fields=_MOST_FIELDS, max_part_size=most_bytes)
    except (LookupError, ValueError) as error:
        raise HTTPException(400, "The body is not a well-formed form in UTF-8.") from error


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _explained(error: Exception, route: str) -> tuple[int, str]:
    if isinstance(error, AnyHTTPException):
        return error.status_code, error.detail
    if isinstance(error, UserError):
        return 400, str(error).removeprefix("Line 0: ")
    if isinstance(error, TimeoutError | ClientDisconnect):
        return 408, f"The body did not arrive within {SECONDS_FOR_A_BODY:g} seconds."
    # An error's own text may quote the user's.
    place = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request to %s failed with %s, at:\n%s", route, type(error).__name__, place.rstrip())
    return 500, "The server failed on this request. Its log says where."
