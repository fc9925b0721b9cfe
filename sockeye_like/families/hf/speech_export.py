"""Writing Whisper or a model of the wav2vec2 family for other programs."""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from sockeye_like.core.errors import UserError
from sockeye_like.families.hf.assets import quiet
from sockeye_like.families.hf.ctranslate2 import write_whisper_ctranslate2
from sockeye_like.families.hf.speech_folder import PretrainedSpeech
from sockeye_like.tokenizers.options import LanguageOptions
from sockeye_like.tokenizers.units import SPACE, Units


class SpeechExport:
    """An `Exportable`."""

    def __init__(self, name: str, languages: LanguageOptions, checkpoint: int | None) -> None:
        self._model = PretrainedSpeech.open(name).with_language(next(iter(languages.source_lang), None))
        unused = ("target_lang", "prompt", "chat_template")
        if flags := languages.changed(*unused, *(["source_lang"] if isinstance(self._model.units, Units) else [])):
            raise UserError(f"This speech model takes no {' or '.join(flags)}.")
        self._model.check_recognizes()
        self._network, units = self._model.network(checkpoint=checkpoint), self._model.units
        if not isinstance(units, Units):
            self._network.generation_config = generation = self._model.description.generation
            if self._model.is_tuned:
                # It has learned to end at once on silence. As published that is forbidden, so it would write a word.
                generation.begin_suppress_tokens = [one for one in units.banned_first if one != units.end]
            if self._model.language and units.languages:
                generation.update(forced_decoder_ids=None)
                generation.language, generation.task = self._model.language, "transcribe"

    def write_transformers(self, folder: Path, dtype: str) -> None:
        with quiet():
            self._network.to(getattr(torch, dtype)).save_pretrained(folder)
        self._write_processor(folder)

    def write_ctranslate2(self, folder: Path, dtype: str, for_export: bool) -> None:
        if isinstance(self._model.units, Units):
            raise UserError("Of the speech models, only Whisper goes to CTranslate2. Use --format transformers.")
        write_whisper_ctranslate2(self._network, self._model.description.tokenizer, folder, dtype)
        self._write_processor(folder)

    def usage(self) -> list[str]:
        return [f"It is for the language {self._model.language}."] if self._model.language else []

    def _write_processor(self, folder: Path) -> None:
        description, units = self._model.description, self._model.units
        with quiet():
            description.extractor.save_pretrained(folder)
            (_ctc_tokenizer(units) if isinstance(units, Units) else description.tokenizer).save_pretrained(folder)


def _ctc_tokenizer(units: Units) -> transformers.Wav2Vec2CTCTokenizer:
    """Other programs expect a bar between words, unless that is a letter here."""
    delimiter = SPACE if "|" in units.vocabulary.tokens else "|"
    ids = {delimiter if token == SPACE else token: index for index, token in enumerate(units.vocabulary.tokens)}
    with tempfile.TemporaryDirectory(prefix="sockeye-like-") as folder:
        Path(folder, "vocab.json").write_text(json.dumps(ids))
        return transformers.Wav2Vec2CTCTokenizer(
            f"{folder}/vocab.json", word_delimiter_token=delimiter, clean_up_tokenization_spaces=False
        )
