"""The Whisper family."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sockeye_like.core.errors import UserError
from sockeye_like.families.family import LoadOptions
from sockeye_like.families.hf.assets import quiet
from sockeye_like.families.hf.ctranslate2 import write_whisper_ctranslate2
from sockeye_like.families.hf.module import use_fast_attention
from sockeye_like.families.hf.speech import FineTuning, HfSpeechFamily
from sockeye_like.families.speech.family import SpeechData, SpeechModelToTrain
from sockeye_like.families.speech.options import SpeechSettings
from sockeye_like.families.speech.recognizer import SpeechRecognizer
from sockeye_like.families.whisper.ctranslate2 import CTranslate2Whisper
from sockeye_like.families.whisper.model import WhisperAssets, WhisperModel
from sockeye_like.families.whisper.recognizer import WhisperRecognizer
from sockeye_like.families.whisper.task import WhisperTask
from sockeye_like.storage.model_dir import ModelDir
from sockeye_like.tokenizers.whisper import WhisperTokens

logger = logging.getLogger(__name__)

_RECORDINGS_FOR_LANGUAGE = 5
#: The width of Whisper tiny and the rate that suits it. Wider models take less.
_TINY_WIDTH, _TINY_RATE = 384, 1e-4


class Whisper(HfSpeechFamily):
    assets: WhisperAssets
    units: WhisperTokens

    def __init__(self, source: ModelDir, options: LoadOptions) -> None:
        super().__init__(source, options)
        self.assets = assets = WhisperAssets.read(source)
        self.sample_rate = int(assets.extractor.sampling_rate)
        try:
            self.units = WhisperTokens(assets.tokenizer, assets.generation, assets.config)
        except KeyError as error:
            raise UserError(f"The tokenizer of {assets.name} is not Whisper's: it lacks {error}.") from error
        given = self.languages.source_lang or (assets.stated_languages if source.is_published else ())
        #: The language that is given, or else the one that it was tuned on
        self.language: str | None = self.units.language(given[0]) if given else source.config.get("source_lang")

    def unused_settings(self, settings: SpeechSettings) -> list[str]:
        return ["extend_vocab"]

    def build(self, run: FineTuning, data: SpeechData) -> SpeechModelToTrain:
        use_fast_attention(run.network)
        model, tokens, language = WhisperModel(run.network).computing_in(run.dtype), self.units, self.language
        if not language and tokens.languages:
            rows = np.unique(np.linspace(0, len(data.training.lines) - 1, _RECORDINGS_FOR_LANGUAGE).astype(int))
            detector = WhisperRecognizer(model, self.assets, tokens, None, is_tuned=False)
            language = detector.detect_language([data.training.features_of(row) for row in rows])
            logger.info("Whisper hears the language %s in the data. --source-lang names another.", language)
        language = tokens.language(language or "en")
        task = WhisperTask(model, self.assets, tokens, language, run.settings, data.training)
        logger.info("Share of the batches in full windows: %g (--full-window-share)", task.window_share)
        recognizer = WhisperRecognizer(model, self.assets, tokens, language, is_tuned=True)
        return run.model_to_train(
            task,
            data,
            recognizer=recognizer,
            summary=f"Language: {language}",
            learning_rate=float(f"{_TINY_RATE * min(1, _TINY_WIDTH / self.assets.config.d_model) ** 2:.1g}"),
            language=language,
            chance_perplexity=self.assets.config.vocab_size,
        )

    def network(self, dtype: torch.dtype = torch.float32) -> Any:
        return self.read_network(self.units.classes, dtype)

    def load(self) -> SpeechRecognizer:
        source, is_tuned = self.source, not self.source.is_published
        if source.export and source.exported_for == "ctranslate2":
            return CTranslate2Whisper(
                source.foreign_weights(), source.export.dtype, self.assets, self.units, self.language, is_tuned
            )
        model = self.as_published() if source.exported_for else self
        return WhisperRecognizer(WhisperModel(model.network()), model.assets, model.units, self.language, is_tuned)

    def export(self, program: str, folder: Path, dtype: str) -> list[str]:
        self.refuse_language_flags()
        network, tokens = self.network(), self.units
        network.generation_config = generation = self.assets.generation
        generation.alignment_heads = list(map(list, self.assets.alignment_heads))
        # Older and tuned models lack these settings, without which no other program can run them.
        for name, value in tokens.generation_settings().items():
            if getattr(generation, name, None) is None:
                setattr(generation, name, value)
        if not self.source.is_published:
            # It has learned to end at once on silence. As published that is forbidden, so it would write a word.
            generation.begin_suppress_tokens = [token for token in tokens.banned_first if token != tokens.end]
        if self.language and tokens.languages:
            generation.update(forced_decoder_ids=None)
            generation.language, generation.task = self.language, "transcribe"
        with quiet():
            if program == "ctranslate2":
                write_whisper_ctranslate2(network, self.assets.tokenizer, folder, dtype)
            else:
                network.to(getattr(torch, dtype)).save_pretrained(folder)
            self.assets.extractor.save_pretrained(folder)
            self.assets.tokenizer.save_pretrained(folder)
        return [f"It is for the language {self.language}."] if self.language else []
