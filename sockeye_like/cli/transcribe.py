"""The transcribe command, with the forms of its output."""

import collections
import contextlib
import dataclasses
import json
import logging
import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from sockeye_like.audio.kaldi_matrices import archive_entry
from sockeye_like.audio.recording import Recording, Unreadable
from sockeye_like.cli import Invocation
from sockeye_like.core.errors import UserError
from sockeye_like.core.results import Word
from sockeye_like.data.audio.corpora import files_of
from sockeye_like.device.devices import choose_device, using_device
from sockeye_like.families.speech.recognizer import SpeechTraits
from sockeye_like.inference.options import TranscribeSettings
from sockeye_like.inference.speech.inputs import CommandInput
from sockeye_like.inference.speech.subtitles import FORMATS, cues_of, subtitle_lines
from sockeye_like.inference.speech.transcriber import Outcome, Transcriber
from sockeye_like.storage.lines import split_tokens
from sockeye_like.storage.outputs import OutputGuard, progress_bar, writing_bytes, writing_lines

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
        recordings = f"{count - failed} recording{'s' * (count - failed != 1)}"
        logger.info("Transcribed %s in %.2f s on %s.", recordings, time.perf_counter() - start, device)
        if failed:
            raise UserError(f"{failed} of the {count} recordings have failed, and have no text.")


@contextlib.contextmanager
def writing_results(
    output: str | None, kind: str, recordings: Sequence[Recording], traits: SpeechTraits, guard: OutputGuard
) -> Iterator[Callable[[Recording, Outcome], None]]:
    if kind not in FORMATS:
        with writing_lines(output) as write:
            yield lambda recording, outcome: write([_line(recording, outcome, kind)])
    elif not traits.sample_rate:
        raise UserError(f"--output-type {kind} needs the audio: stored features do not tell where in it they lie.")
    elif traits.has_times:
        yield _Subtitles(output, kind, recordings, guard).add
    else:
        raise UserError(f"--output-type {kind} needs word times, which an attention model has only beside CTC.")


def check_posteriors(traits: SpeechTraits, recordings: Sequence[Recording]) -> None:
    if traits.ctc_units is None:
        raise UserError("--posteriors needs a model that was trained with CTC, and this one was not.")
    for key, count in collections.Counter(recording.id for recording in recordings).items():
        if count > 1 or split_tokens(key) != [key]:
            raise UserError(
                f"--posteriors: {key!r} cannot be a key of a Kaldi archive, which is one word and comes once. "
                "Give a manifest with an id column."
            )


def posteriors_entry(recording: Recording, outcome: Outcome) -> bytes:
    """An entry of a Kaldi archive. A recording without frames gets none, since Kaldi's decoders cannot use it."""
    if outcome.problem or not outcome.posteriors:
        return b""
    return archive_entry(recording.id, torch.cat(outcome.posteriors).numpy())


def show_partial(text: str) -> None:
    """On a terminal, the end of the text so far takes the place of the last one."""
    if sys.stderr.isatty():
        # It fills half of the columns, since a character may take two.
        end = text[-(shutil.get_terminal_size().columns // 2 - 1) :]
        print(f"\r\x1b[K{''.join(filter(str.isprintable, end))}\r", end="", file=sys.stderr, flush=True)


class _Subtitles:
    """One file for each audio file, however many segments of it are listed."""

    def __init__(self, output: str | None, kind: str, recordings: Sequence[Recording], guard: OutputGuard) -> None:
        self._kind, self._left = kind, collections.Counter(recording.path for recording in recordings)
        #: By file and channel
        self._words = collections.defaultdict[str, dict[int | None, list[Word]]](dict)
        self._outputs = dict.fromkeys(self._left, output)
        if len(self._left) > 1 or (output and (os.path.isdir(output) or output.endswith(os.sep))):
            if not output or os.path.isfile(output):
                raise UserError(f"Subtitles for {len(self._left)} files need a folder. Name one with --output.")
            self._outputs.update(_subtitle_paths(list(self._left), output, kind, guard))
        elif output and not os.access(output if os.path.exists(output) else os.path.dirname(output) or ".", os.W_OK):
            raise UserError(f"--output: cannot write {output}. Check that its folder exists and may be written.")

    def add(self, recording: Recording, outcome: Outcome) -> None:
        if outcome.words is None:
            outcome.problem = outcome.problem or Unreadable(f"{outcome.name} has more text than CTC can find times for")
        elif not outcome.problem:
            self._words[recording.path].setdefault(recording.channel, []).extend(outcome.words)
        self._left[recording.path] -= 1
        if not self._left[recording.path] and recording.path in self._words:
            # The two sides of a call may speak at once.
            channels = [sorted(side, key=lambda word: word.start) for side in self._words.pop(recording.path).values()]
            cues = sorted((cue for words in channels for cue in cues_of(words)), key=lambda cue: cue[0].start)
            with writing_lines(self._outputs[recording.path]) as write:
                write(subtitle_lines(cues, self._kind))


def _subtitle_paths(audio: Sequence[str], folder: str, kind: str, guard: OutputGuard) -> dict[str, str]:
    """Names subtitles as players look for them. Files that differ only in their endings keep those."""
    root = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in audio]) if audio else ""
    names = [os.path.relpath(path, root) for path in audio]
    stems = [os.path.splitext(name)[0] for name in names]
    counts = collections.Counter(stems)
    # The name that a.wav keeps beside a.mp3 is also the stem of a.wav.mp4.
    counts.update(name for name, stem in zip(names, stems, strict=True) if name != stem)
    paths = [f"{folder}/{stem if counts[stem] == 1 else name}.{kind}" for name, stem in zip(names, stems, strict=True)]
    guard.check_new(paths, "Move or delete the subtitles that are there, or choose another --output.")
    try:
        for place in set(map(os.path.dirname, paths)):
            os.makedirs(place, exist_ok=True)
    except OSError as error:
        raise UserError(f"--output: cannot make the folder {folder}: {error.strerror}.") from error
    return dict(zip(audio, paths, strict=True))


def _line(recording: Recording, outcome: Outcome, output_type: str) -> str:
    result = None if outcome.problem else outcome.transcription
    if output_type == "text":
        return result.text if result else ""
    fields: dict[str, Any] = dataclasses.asdict(result) if result else {"text": "", "words": None}
    fields["score"] = result.score if result and math.isfinite(result.score) else None
    return json.dumps({"id": os.fsencode(recording.id).decode(errors="replace"), **fields}, ensure_ascii=False)
