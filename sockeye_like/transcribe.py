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
        from sockeye_like.streams import check_not_an_input, progress_bar, writing_lines
        from sockeye_like.tasks.speech.sources import output_line, recordings_of, sources_of
        from sockeye_like.tasks.speech.transcriber import Transcriber

        stack.enter_context(Logs(config)).write_to(None)
        device = choose_device(config)
        stack.enter_context(using_device(device, config.tf32, config.threads))
        transcriber, recordings = Transcriber(Path(config.model), config.checkpoint, device), recordings_of(config)
        transcriber.check(config)
        audio = [one.path for one in recordings if Path(one.path).is_file()]
        check_not_an_input(config.output or "", [*input_paths(config), *audio])
        write = stack.enter_context(writing_lines(config.output))

        start, faulty = time.perf_counter(), 0
        bar = stack.enter_context(progress_bar(len(recordings), config.quiet, config.output))
        for recording, result in zip(recordings, transcriber.transcribe(sources_of(recordings), config), strict=True):
            if isinstance(result, UserError):
                faulty += 1
                logger.error("%s%s.", f"{config.input}, line {recording.line}: " if config.input else "", result)
            write([output_line(recording, None if isinstance(result, UserError) else result, config.output_type)])
            bar.update()
        logger.info("Transcribed %d recordings in %.2f s on %s.", len(recordings), time.perf_counter() - start, device)
        if faulty:
            raise UserError(f"{faulty} of the {len(recordings)} recordings could not be read, and their text is blank.")


def main(words: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    run_command(_transcribe, words)


if __name__ == "__main__":
    main()
