"""The serve command."""

import contextlib
import logging
import os

from sockeye_like.cli import Invocation
from sockeye_like.core.extras import import_extra
from sockeye_like.device.devices import choose_device, using_device
from sockeye_like.process.lifecycle import ignore_stop_signals
from sockeye_like.serving.options import KEY_VARIABLE, ServeSettings

logger = logging.getLogger(__name__)


def run(settings: ServeSettings, invocation: Invocation) -> None:
    for module in ("starlette", "uvicorn", "python_multipart", "prometheus_client"):
        import_extra(module, "serve", "serve")
    from sockeye_like.serving.server import Server

    invocation.logs.write_to(None)
    device = choose_device(settings.device)
    server = Server(settings, os.environ.get(KEY_VARIABLE, "").strip(), device)
    with using_device(device, settings.device.tf32, settings.device.threads), server.listening() as address:
        logger.info("Listening at %s, and loading the models.", address)
        # A stop signal is how a server ends, and no failure.
        with contextlib.suppress(KeyboardInterrupt):
            logger.info("Ready on %s: %s. Open %s to try it.", device, ", ".join(server.load_models()), address)
            server.wait()
        ignore_stop_signals()
        logger.info("Stopping, once the requests in progress are answered.")
