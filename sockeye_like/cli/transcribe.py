"""The transcribe command."""

import contextlib
import logging
import sys
import time
from collections.abc import Sequence

from sockeye_like.config.reading import read_settings
from sockeye_like.core.errors import UserError
from sockeye_like.inference.options import TranscribeSettings
from sockeye_like.process.lifecycle import environment, keep_freed_memory, run_command
from sockeye_like.storage.output_guard import OutputGuard

logger = logging.getLogger(__name__)


def _transcribe(words: list[str]) -> None:
    settings = read_settings(TranscribeSettings, "transcribe", words)
    guard = OutputGuard(settings, settings.audio or [settings.input or sys.stdin])
    with contextlib.ExitStack() as stack:
        stack.enter_context(environment(settings.device.env))
        from sockeye_like.cli.transcripts import check_archive, posteriors_entry, show_partial, writing_results
        from sockeye_like.data.audio.corpora import files_of
        from sockeye_like.device.devices import choose_device, using_device
        from sockeye_like.inference.speech.inputs import CommandInput
        from sockeye_like.inference.speech.transcriber import Transcriber
        from sockeye_like.process.logs import Logs
        from sockeye_like.storage.outputs import progress_bar, writing_bytes

        stack.enter_context(Logs(settings)).write_to(None)
        device = choose_device(settings.device)
        stack.enter_context(using_device(device, settings.device.tf32, settings.device.threads))
        transcriber = Transcriber(settings.model, settings.checkpoint, device)
        transcriber.decoder(settings.search, settings.streaming)
        given, archive = CommandInput(settings, transcriber), None
        guard.add_inputs(files_of(given.recordings))
        if settings.posteriors:
            check_archive(transcriber.traits, given.recordings)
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


def main(words: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    run_command(_transcribe, words)
