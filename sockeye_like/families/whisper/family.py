"""The Whisper family."""

import logging
from pathlib import Path
from typing import Any

import torch

from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.families.family import LoadOptions
from sockeye_like.families.hf.assets import quiet
from sockeye_like.families.hf.ctranslate2 import write_whisper_ctranslate2
from sockeye_like.families.hf.module import use_fast_attention
from sockeye_like.families.hf.speech import FineTuning, HfSpeechFamily
from sockeye_like.families.speech.family import SpeechData, SpeechModelToTrain
from sockeye_like.families.speech.options import SpeechSettings
from sockeye_like.families.speech.recognizer import SpeechRecognizer
from sockeye_like.families.whisper.ctranslate2 import CTranslate2Whisper
from sockeye_like.families.whisper.languages import chosen_languages
from sockeye_like.families.whisper.model import WhisperAssets, WhisperModel
from sockeye_like.families.whisper.recognizer import WhisperRecognizer, WhisperRequest
from sockeye_like.families.whisper.task import WhisperTask
from sockeye_like.storage.model_dir import ModelDir
from sockeye_like.tokenizers.whisper import WhisperTokens

logger = logging.getLogger(__name__)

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
        stored = {} if source.is_published else source.config
        self.units.adopt(stored.get("lenders", {}))
        given = self.languages.source_lang[:1] or stored.get("source_lang") or assets.stated_languages
        #: The language that is given, or else those that it was tuned on, or else all
        self._spoken = list(dict.fromkeys(map(self.units.language, given))) or list(self.units.languages) or ["en"]

    @property
    def target_lang(self) -> str | None:
        return self.assets.stated_target if self.source.is_published else super().target_lang

    def code_of(self, language: str) -> str:
        return self.units.code_of(language)

    def unused_settings(self, settings: SpeechSettings) -> list[str]:
        return [] if self.units.languages else ["extend_vocab"]

    def check_languages(self, settings: SpeechSettings) -> None:
        for language in () if settings.start.extend_vocab and self.units.languages else settings.recordings.source_lang:
            self.units.language(language, " --extend-vocab adds it." * bool(self.units.languages))

    def build(self, run: FineTuning, data: SpeechData) -> SpeechModelToTrain:
        use_fast_attention(run.network)
        model, tokens = WhisperModel(run.network).computing_in(run.dtype), self.units
        if run.parent.run:
            codes = self._as_begun(run.parent.run, data.training)
        else:
            listener = WhisperRecognizer(model, self.assets, tokens, WhisperRequest(self._spoken, None), is_tuned=False)
            codes = chosen_languages(data.training, self._spoken, listener, bool(run.settings.start.extend_vocab))
        data = data.speaking(codes, self.code_of)
        request = WhisperRequest(data.training.languages, data.target_lang(self.code_of))
        if any(group.language not in codes for group in data.validation.groups):
            raise UserError(
                f"Each validation recording needs one of the run's languages: {', '.join(request.languages)}. "
                "Add a column language, or give a --validation-manifest for each --manifest."
            )
        task = WhisperTask(model, self.assets, tokens, request.target, run.settings, data.training)
        logger.info("Share of the batches in full windows: %g (--full-window-share)", task.window_share)
        return run.model_to_train(
            task,
            data,
            recognizer=WhisperRecognizer(model, self.assets, tokens, request, is_tuned=True),
            summary=f"Language: {', '.join(request.languages)}"
            + f", translated into {request.target}" * bool(request.target),
            learning_rate=float(f"{_TINY_RATE * min(1, _TINY_WIDTH / self.assets.config.d_model) ** 2:.1g}"),
            lenders=tokens.lenders,
            chance_perplexity=self.assets.config.vocab_size,
        )

    def _as_begun(self, run: ModelDir, corpus: SpeechCorpus) -> list[str]:
        """A resumed run has no weights yet to detect with, so its groups keep the languages that it has stored."""
        self.units.adopt(run.config["lenders"])
        stored = run.config["source_lang"] * (len(corpus.groups) if len(run.config["source_lang"]) == 1 else 1)
        if len(stored) != len(corpus.groups):
            raise UserError(f"The run began with the languages {', '.join(stored)}, and the manifests now have others.")
        return [own if own in stored else code for (_, own), code in zip(corpus.groups, stored, strict=True)]

    @property
    def _request(self) -> WhisperRequest:
        """What it does unless it is told otherwise. An export may have been given a target language."""
        wanted = next(map(self.code_of, self.languages.target_lang), None)
        if wanted and self.target_lang not in (None, wanted):
            raise UserError(f"This speech model translates only into {self.target_lang}.")
        if wanted and not self.target_lang:
            self.assets.check_translates(self._spoken, wanted)
        return WhisperRequest(self._spoken, self.target_lang or wanted)

    def network(self, dtype: torch.dtype = torch.float32) -> Any:
        return self.read_network(self.units.classes, dtype)

    def load(self) -> SpeechRecognizer:
        source, is_tuned = self.source, not self.source.is_published
        if source.export and source.exported_for == "ctranslate2":
            return CTranslate2Whisper(
                source.foreign_weights(), source.export.dtype, self.assets, self.units, self._request, is_tuned
            )
        network = (self.as_published() if source.exported_for else self).network()
        return WhisperRecognizer(WhisperModel(network), self.assets, self.units, self._request, is_tuned)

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
        spoken, target = self._request
        if tokens.languages and (target or len(spoken) < len(tokens.languages)):
            language = tokens.lenders.get(spoken[0], spoken[0]) if len(spoken) == 1 else None
            generation.update(forced_decoder_ids=None)
            generation.language, generation.task = language, "translate" if target else "transcribe"
        with quiet():
            if program == "ctranslate2":
                write_whisper_ctranslate2(network, self.assets.tokenizer, folder, dtype)
            else:
                network.to(getattr(torch, dtype)).save_pretrained(folder)
            self.assets.extractor.save_pretrained(folder)
            self.assets.tokenizer.save_pretrained(folder)
        names = [f"{code} (give it as {tokens.lenders[code]})" if code in tokens.lenders else code for code in spoken]
        usage = [f"It is for the language {', '.join(names)}."] if len(spoken) < len(tokens.languages) else []
        return usage + [f"It translates into {target}, with the task translate."] * bool(target)
