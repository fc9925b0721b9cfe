"""The serve command."""

import contextlib
import logging
import os
from collections.abc import Sequence

from sockeye_like.config.reading import read_settings
from sockeye_like.core.extras import import_extra
from sockeye_like.process.lifecycle import environment, ignore_stop_signals, keep_freed_memory, run_command
from sockeye_like.serving.options import KEY_VARIABLE, ServeSettings

logger = logging.getLogger(__name__)


def _serve(words: list[str]) -> None:
    settings = read_settings(ServeSettings, "serve", words)
    with contextlib.ExitStack() as stack:
        stack.enter_context(environment(settings.device.env))
        for module in ("fastapi", "uvicorn", "python_multipart", "prometheus_client"):
            import_extra(module, "serve", "serve")
        from sockeye_like.device.devices import choose_device, using_device
        from sockeye_like.process.logs import Logs
        from sockeye_like.serving.server import Server

        stack.enter_context(Logs(settings)).write_to(None)
        device = choose_device(settings.device)
        stack.enter_context(using_device(device, settings.device.tf32, settings.device.threads))
        server = Server(settings, os.environ.get(KEY_VARIABLE, "").strip())
        address = stack.enter_context(server.listening())
        logger.info("Listening at %s, and loading the models.", address)
        # A stop signal is how a server ends, and no failure.
        with contextlib.suppress(KeyboardInterrupt):
            logger.info("Ready on %s: %s. Open %s to try it.", device, ", ".join(server.load_models(device)), address)
            server.wait()
        ignore_stop_signals()
        logger.info("Stopping, once the requests in progress are answered.")


def main(words: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    run_command(_serve, words)
