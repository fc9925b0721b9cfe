"""What every request to a model passes through: the key, the limits, the metrics, and errors in its API's form."""

import asyncio
import contextlib
import hmac
import logging
import math
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import prometheus_client
from starlette.applications import Starlette
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message

from sockeye_like.core.errors import UserError

logger = logging.getLogger(__name__)

SECONDS_FOR_A_BODY = 120.0
#: How long a stopping server waits for the rest of a body, if its client has shown the key
SECONDS_AFTER_A_STOP = 10.0
#: nginx's status for a request whose client has left. It shows only in the metrics.
_CLIENT_LEFT = 499
_MOST_FIELDS = 100

Handler = Callable[[Request], Awaitable[Response]]
#: From a status and a message to the JSON of an API's error
ErrorBody = Callable[[int, str], object]
Result = TypeVar("Result")


class Gate:
    def __init__(self, key: str, max_queue: int) -> None:
        """With an empty `key`, none is asked for."""
        self._key, self._max_queue, self._in_progress = key.encode(errors="replace"), max_queue, 0
        self.is_ready = False
        #: The time of the stop, by the event loop's clock
        self._stopped_at = math.inf
        #: Each wait for a part of a body, and how long it may go on after a stop
        self._waits: dict[asyncio.Timeout, float] = {}
        self.registry = registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=registry)
        shared: dict[str, Any] = {"namespace": "sockeye_like", "registry": registry}
        self._requests = prometheus_client.Counter("requests", "Answered requests.", ["route", "status"], **shared)
        self._seconds = prometheus_client.Histogram("request_seconds", "Time to an answer.", ["route"], **shared)
        waiting = prometheus_client.Gauge("requests_in_progress", "Accepted and not yet answered.", **shared)
        waiting.set_function(lambda: self._in_progress)
        self.batch_sizes = prometheus_client.Histogram(
            "batch_size",
            "Lines or recordings in a batch.",
            ["kind"],
            buckets=[2**power for power in range(9)],
            **shared,
        )

    def has_key(self, request: Request, field: object = None) -> bool:
        """Whether the key comes as a bearer token, or in the `field` of a body."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        given = (
            token.strip().encode("latin-1") if scheme.lower() == "bearer" else b"",
            str(field or "").encode(errors="replace"),
        )
        return not self._key or any(hmac.compare_digest(key, self._key) for key in given)

    def stop(self) -> None:
        """Cut short the waits for unfinished bodies. Call it in the event loop."""
        self._stopped_at = asyncio.get_running_loop().time()
        for wait, grace in self._waits.items():
            if not wait.expired():
                wait.reschedule(min(wait.when() or math.inf, self._stopped_at + grace))

    @contextlib.contextmanager
    def place_in_queue(self) -> Iterator[None]:
        """Count a request that has shown the key, or refuse it if the queue is full."""
        if self._in_progress >= self._max_queue:
            raise HTTPException(503, f"The server is busy with {self._max_queue} requests (--max-queue).")
        self._in_progress += 1
        try:
            yield
        finally:
            self._in_progress -= 1

    def add_route(
        self, app: Starlette, route: str, methods: list[str], handler: Handler, most_bytes: int, error_body: ErrorBody
    ) -> None:
        async def endpoint(request: Request) -> Response:
            start = time.perf_counter()
            try:
                response = await self._admitted(handler, request, most_bytes)
            except Exception as error:
                status, message = _explained(error, route)
                headers = {"Retry-After": "1"} if status == 503 else None
                response = JSONResponse(error_body(status, message.encode(errors="replace").decode()), status, headers)
            self._requests.labels(route, response.status_code).inc()
            self._seconds.labels(route).observe(time.perf_counter() - start)
            return response

        app.add_route(route, endpoint, methods)

    async def _admitted(self, handler: Handler, request: Request, most_bytes: int) -> Response:
        if not self.is_ready:
            raise HTTPException(503, "The models are still loading.")
        too_large = HTTPException(413, f"The request has more than {most_bytes:,} bytes.")
        if int(request.headers.get("content-length", 0)) > most_bytes:
            raise too_large
        received, is_whole, deadline = 0, False, asyncio.get_running_loop().time() + SECONDS_FOR_A_BODY
        grace = SECONDS_AFTER_A_STOP if self.has_key(request) else 0.0

        async def receive() -> Message:
            nonlocal received, is_whole
            # All that can follow a whole body is the news that the client has left.
            message = await (request.receive() if is_whole else self._receive_in_time(request, deadline, grace))
            if (received := received + len(message.get("body", b""))) > most_bytes:
                raise too_large
            is_whole = not message.get("more_body")
            return message

        return await handler(Request(request.scope, receive))

    async def _receive_in_time(self, request: Request, deadline: float, grace: float) -> Message:
        wait = asyncio.timeout_at(min(deadline, self._stopped_at + grace))
        self._waits[wait] = grace
        try:
            async with wait:
                return await request.receive()
        except TimeoutError as error:
            if self._stopped_at + grace < deadline:
                raise HTTPException(503, "The server is stopping.") from error
            raise HTTPException(408, f"The body did not arrive within {SECONDS_FOR_A_BODY:g} seconds.") from error
        finally:
            del self._waits[wait]


async def while_connected(request: Request, work: Awaitable[Result]) -> Result:
    """Cancel `work` if the client leaves. Read the body first, since this discards what is left of it."""

    async def until_it_leaves() -> Result:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(until_it_leaves())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        return (working if working.done() else watching).result()
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.gather(working, watching, return_exceptions=True)


async def form_of(request: Request, files: int, most_bytes: int = 2**20) -> FormData:
    """`most_bytes` limits each field that is no file."""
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
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, UserError):
        return 400, str(error)
    if isinstance(error, ClientDisconnect):
        return _CLIENT_LEFT, "The client has left."
    # An error's text may quote the user's.
    place = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request to %s failed with %s, at:\n%s", route, type(error).__name__, place.rstrip())
    return 500, "The server failed on this request. Its log says where."
