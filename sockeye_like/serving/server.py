"""Putting the routes together, and running the server from before its models are loaded until it is stopped."""

import base64
import contextlib
import hashlib
import ipaddress
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from importlib import resources

import prometheus_client
import torch
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response

from sockeye_like.config.options import options_of
from sockeye_like.core.errors import RunFailed, UserError
from sockeye_like.inference.options import SearchOptions
from sockeye_like.inference.text.batch_sizes import fastest_batch_size
from sockeye_like.serving.gate import Gate
from sockeye_like.serving.libretranslate import LibreTranslate
from sockeye_like.serving.openai_audio import OpenAIAudio
from sockeye_like.serving.options import KEY_VARIABLE, ServeSettings
from sockeye_like.serving.text_models import ENGINE_SETTINGS, load_text_models
from sockeye_like.storage.model_dir import ModelDir
from sockeye_like.tasks.table import task_of
from sockeye_like.tokenizers.options import LanguageOptions

logger = logging.getLogger(__name__)

_TEXT_SETTINGS = (
    *ENGINE_SETTINGS,
    *options_of(LanguageOptions),
    *(name for name in options_of(SearchOptions) if name not in ("beam_size", "greedy")),
)


class _HTTPServer(uvicorn.Server):
    def __init__(self, app: Starlette, gate: Gate) -> None:
        # Unlike httptools, h11 limits the size of a request's head.
        super().__init__(uvicorn.Config(app, http="h11", log_config=None, access_log=False, lifespan="off"))
        self._gate = gate

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._gate.stop()
        await super().shutdown(sockets)


class Server:
    def __init__(self, settings: ServeSettings, key: str, device: torch.device) -> None:
        self._settings, self._has_key, self._device = settings, bool(key), device
        self._gate = Gate(key, settings.limits.max_queue)
        self.app = app = Starlette()
        self._text = LibreTranslate(app, self._gate, settings, fastest_batch_size(device))
        self._speech = OpenAIAudio(app, self._gate, settings)
        app.add_route("/health", self._health)
        app.add_route("/metrics", self._metrics)
        app.add_route("/", _page)

    @contextlib.contextmanager
    def listening(self) -> Iterator[str]:
        """Yields the server's address. Leaving the context answers the requests that were accepted."""
        # What the form parser logs quotes the request.
        logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
        server = _HTTPServer(self.app, self._gate)
        with _bound(self._settings.host, self._settings.port) as listener:
            host, port = listener.getsockname()[:2]
            if not (self._has_key or ipaddress.ip_address(host).is_loopback):
                logger.warning("Anyone who can reach this machine can use the server. Set %s.", KEY_VARIABLE)
            self._thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
            self._thread.start()
            try:
                yield f"http://{f'[{host}]' if ':' in host else host}:{port}"
            finally:
                server.should_exit = True
                self._thread.join()

    def load_models(self) -> list[str]:
        """Returns the language pairs and the names of the speech models."""
        settings, device = self._settings, self._device
        speech = [name for name in settings.models if task_of(ModelDir.open(name)).command == "transcribe"]
        text = [name for name in settings.models if name not in speech]
        if not text and (flags := settings.given(*_TEXT_SETTINGS)):
            raise UserError(f"{', '.join(flags)}: only for text models. A request for speech names its own language.")
        self._text.models = load_text_models(text, settings, device)
        if speech:
            from sockeye_like.serving.speech_models import load_speech_models

            self._speech.models = load_speech_models(speech, settings, device)
        self._gate.is_ready = True
        return [*(" to ".join(pair) for pair in self._text.models), *self._speech.models]

    def wait(self) -> None:
        """Wait until a signal's handler raises."""
        while self._thread.is_alive():
            time.sleep(0.2)
        raise RunFailed("The HTTP server has ended by itself.")

    async def _health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok"}) if self._gate.is_ready else JSONResponse({"status": "loading"}, 503)

    async def _metrics(self, request: Request) -> Response:
        if not self._gate.has_key(request):
            return JSONResponse({"error": "Invalid API key."}, 401)
        content = prometheus_client.generate_latest(self._gate.registry)
        return Response(content, media_type=prometheus_client.CONTENT_TYPE_LATEST)


async def _page(_: Request) -> Response:
    html = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    parts = re.findall(r"<(style|script)>(.*?)</\1>", html, re.S)
    digests = (hashlib.sha256(part.encode()).digest() for _, part in parts)
    style, script = (f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)
    policy = f"default-src 'none'; connect-src 'self'; img-src data:; style-src {style}; script-src {script}"
    return HTMLResponse(html, headers={"Content-Security-Policy": policy})


def _bound(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "it is no address of this machine"
        raise UserError(f"Cannot listen on {host}, port {port}: {cause}. Change --host or --port.") from error
    # Otherwise the body of an answer waits 40 ms for the client to acknowledge its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
