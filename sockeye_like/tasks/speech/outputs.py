"""What the transcribe command writes: lines, log-posteriors and partial results."""

import collections
import dataclasses
import json
import math
import os
import shutil
import sys
from collections.abc import Sequence
from typing import Any

import torch

from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.kaldi_matrices import archive_entry
from sockeye_like.data.audio.recording import Recording
from sockeye_like.data.lines import split_tokens
from sockeye_like.tasks.speech.model_folder import SpeechModel
from sockeye_like.tasks.speech.transcriber import Outcome


def output_line(recording: Recording, outcome: Outcome, output_type: str) -> str:
    result = None if outcome.problem else outcome.transcription
    if output_type == "text":
        return result.text if result else ""
    fields: dict[str, Any] = dataclasses.asdict(result) if result else {"text": "", "words": None}
    fields["score"] = result.score if result and math.isfinite(result.score) else None
    return json.dumps({"id": os.fsencode(recording.id).decode(errors="replace"), **fields}, ensure_ascii=False)


def check_archive(model: SpeechModel, recordings: Sequence[Recording]) -> None:
    if model.network.ctc is None:
        raise UserError("--posteriors needs a model that was trained with CTC, and this one was not.")
    for key, count in collections.Counter(one.id for one in recordings).items():
        if count > 1 or split_tokens(key) != [key]:
            raise UserError(
                f"--posteriors: {key!r} cannot be a key of a Kaldi archive, which is one word and comes once. "
                "Give a manifest with an id column."
            )


def posteriors_entry(recording: Recording, outcome: Outcome) -> bytes:
    """Nothing for a recording without frames, since Kaldi's decoders have no use for one."""
    if outcome.problem or not outcome.posteriors:
        return b""
    return archive_entry(recording.id, torch.cat(outcome.posteriors).numpy())


def show_partial(text: str) -> None:
    """On a terminal, the end of the text so far takes the place of the last one."""
    if sys.stderr.isatty():
        # Half of the columns, since a character may take two.
        end = text[-(shutil.get_terminal_size().columns // 2 - 1) :]
        print(f"\r\x1b[K{''.join(filter(str.isprintable, end))}\r", end="", file=sys.stderr, flush=True)
