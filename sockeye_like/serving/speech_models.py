"""The speech models of a server, and transcribing a batch of uploads with one."""

import dataclasses
import os
from collections.abc import Callable, Sequence

import torch

from sockeye_like.audio.files import open_recording
from sockeye_like.audio.recording import Recording, Unreadable
from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import Direction
from sockeye_like.device import cuda
from sockeye_like.families.speech.search_options import RecognitionOptions
from sockeye_like.inference.speech.transcriber import AudioSource, Outcome, Transcriber
from sockeye_like.serving.options import ServeSettings

#: What messages call an upload, in place of its temporary path
_NAME = "The recording"


class ServedSpeechModel:
    def __init__(self, name: str, settings: ServeSettings, device: torch.device) -> None:
        self._transcriber, self._device = Transcriber(name, None, device), device
        self._transcriber.check_input(is_audio=True)
        self.traits, search = self._transcriber.traits, settings.search
        self._options = RecognitionOptions(beam_size=1 if search.greedy else search.beam_size)
        self._transcriber.decoder(self._options)

    def transcribe(self, direction: Direction, paths: Sequence[str], at_each_step: Callable[[], None]) -> list[Outcome]:
        options = dataclasses.replace(self._options, source_lang=direction[0], target_lang=direction[1])
        sources = [AudioSource(_NAME, open_recording(Recording(path, _NAME))) for path in paths]
        with cuda.as_current(self._device):
            return list(self._transcriber.transcribe(sources, options, at_each_step=at_each_step))

    def seconds_of(self, path: str, most: float) -> float:
        """Counts a file's seconds by decoding it, since a header may lie. It stops soon after `most`."""
        samples = 0
        try:
            with open_recording(Recording(path, _NAME)) as sound:
                for block in sound.blocks:
                    if (samples := samples + len(block)) > most * sound.rate:
                        break
        except Unreadable as error:
            raise UserError(f"{str(error).replace(path, _NAME)}.") from error
        return samples / sound.rate


def load_speech_models(
    names: Sequence[str], settings: ServeSettings, device: torch.device
) -> dict[str, ServedSpeechModel]:
    """Loads each model under the last part of its name."""
    models: dict[str, ServedSpeechModel] = {}
    for name in names:
        if (short_name := os.path.basename(os.path.abspath(name))) in models:
            raise UserError(f"Two speech models are named {short_name}, and a request cannot choose. Rename a folder.")
        models[short_name] = ServedSpeechModel(name, settings, device)
    return models
