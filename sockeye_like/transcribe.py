"""The transcribe command."""

import contextlib
import logging
import time
from collections.abc import Sequence
from pathlib import Path

from sockeye_like.config.reading import input_paths, read_config
from sockeye_like.config.transcribe import TranscribeConfig
from sockeye_like.errors import UserError
from sockeye_like.process import environment, keep_freed_memory, run_command

logger = logging.getLogger("sockeye_like.transcribe")


def _transcribe(words: list[str]) -> None:
    config = read_config(TranscribeConfig, "transcribe", words)
    with contextlib.ExitStack() as stack:
        stack.enter_context(environment(config.env))
        from sockeye_like.devices import choose_device, using_device
        from sockeye_like.logs import Logs
        from sockeye_like.streams import check_not_an_input, progress_bar, writing_bytes, writing_lines
        from sockeye_like.tasks.speech.inputs import CommandInput
        from sockeye_like.tasks.speech.outputs import check_archive, output_line, posteriors_entry, show_partial
        from sockeye_like.tasks.speech.transcriber import Transcriber

        stack.enter_context(Logs(config)).write_to(None)
        device = choose_device(config)
        stack.enter_context(using_device(device, config.tf32, config.threads))
        transcriber = Transcriber(Path(config.model), config.checkpoint, device)
        transcriber.recognition(config, config.streaming)
        given, archive = CommandInput(config, transcriber), None
        check_not_an_input(config.output or "", [*input_paths(config), *given.paths])
        if config.posteriors:
            check_archive(transcriber.model, given.recordings)
            check_not_an_input(config.posteriors, [*input_paths(config), *given.paths], "--posteriors")
            archive = stack.enter_context(writing_bytes(config.posteriors, "--posteriors"))
        write = stack.enter_context(writing_lines(config.output))
        if config.streaming:
            logger.info("Streaming: text follows its audio by at most %.2f s.", transcriber.model.config.latency)

        start, count, faulty = time.perf_counter(), len(given.recordings), 0
        bar = stack.enter_context(progress_bar(count, config.quiet or config.streaming, config.output))
        outcomes = transcriber.transcribe(
            given.sources(), config, bool(archive), show_partial if config.streaming else None
        )
        for recording, outcome in zip(given.recordings, outcomes, strict=True):
            if config.streaming:
                show_partial("")
            if outcome.fault:
                faulty += 1
                logger.error("%s%s.", given.place_of(recording), outcome.fault)
            write([output_line(recording, outcome, config.output_type)])
            if archive:
                archive(posteriors_entry(recording, outcome))
            bar.update()
        logger.info("Transcribed %d recordings in %.2f s on %s.", count, time.perf_counter() - start, device)
        if faulty:
            raise UserError(f"{faulty} of the {count} recordings could not be read, and their text is blank.")


def main(words: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    run_command(_transcribe, words)


if __name__ == "__main__":
    main()
