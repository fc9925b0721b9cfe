"""The transcribe command."""

import contextlib
import logging
import sys
import time

from sockeye_like.cli.command import Invocation
from sockeye_like.cli.transcripts import posteriors_entry, show_partial, writing_results
from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.corpora import files_of
from sockeye_like.device.devices import choose_device, using_device
from sockeye_like.inference.options import TranscribeSettings
from sockeye_like.inference.speech.inputs import CommandInput
from sockeye_like.inference.speech.transcriber import Transcriber
from sockeye_like.storage.outputs import progress_bar, writing_bytes

logger = logging.getLogger(__name__)


def run(settings: TranscribeSettings, invocation: Invocation) -> None:
    (guard := invocation.guard).add_inputs(settings.audio or [settings.input or sys.stdin])
    invocation.logs.write_to(None)
    with contextlib.ExitStack() as stack:
        device = choose_device(settings.device)
        stack.enter_context(using_device(device, settings.device.tf32, settings.device.threads))
        transcriber = Transcriber(settings.model, settings.checkpoint, device)
        transcriber.decoder(settings.search, settings.streaming)
        given, archive = CommandInput(settings, transcriber), None
        guard.add_inputs(files_of(given.recordings))
        if settings.posteriors:
            check_posteriors(transcriber.traits, given.recordings)
        write = stack.enter_context(
            writing_results(settings.output, settings.output_type_in_use, given.recordings, transcriber.traits, guard)
        )
        if settings.posteriors:
            archive = stack.enter_context(writing_bytes(settings.posteriors, "--posteriors"))
        if settings.streaming:
            logger.info("Streaming: text follows its audio by at most %.2f s.", transcriber.traits.latency)

        start, count, failed = time.perf_counter(), len(given.recordings), 0
        bar = stack.enter_context(progress_bar(count, settings.log.quiet or settings.streaming, settings.output))
        outcomes = transcriber.transcribe(
            given.sources(), settings.search, bool(archive), show_partial if settings.streaming else None
        )
        for recording, outcome in zip(given.recordings, outcomes, strict=True):
            if settings.streaming:
                show_partial("")
            write(recording, outcome)
            if outcome.problem:
                failed += 1
                logger.error("%s%s.", recording.place, outcome.problem)
            if archive:
                archive(posteriors_entry(recording, outcome))
            bar.update()
        logger.info("Transcribed %d recordings in %.2f s on %s.", count - failed, time.perf_counter() - start, device)
        if failed:
            raise UserError(f"{failed} of the {count} recordings have failed, and have no text.")
