"""The wav2vec2 family. A fine-tuned model has its alphabet in the native order, with the blank first."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.options import RecordingOptions
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.data.audio.preparing import Recipe
from sockeye_like.families.family import LoadOptions
from sockeye_like.families.hf.assets import quiet
from sockeye_like.families.hf.speech import FineTuning, HfSpeechFamily
from sockeye_like.families.speech.family import ONLY_ATTENTION_TRANSLATES, SpeechData, SpeechModelToTrain
from sockeye_like.families.speech.options import SpeechSettings
from sockeye_like.families.wav2vec2.model import SYMBOL_IDS, CtcModel, Wav2Vec2Assets, replace_output_layer
from sockeye_like.families.wav2vec2.task import CtcTask, Wav2Vec2Recognizer
from sockeye_like.storage.model_dir import ModelDir
from sockeye_like.tokenizers.units import SPACE, Characters, Units
from sockeye_like.tokenizers.vocabulary import RESERVED, Vocabulary

_LEARNING_RATE = 1e-4


class Wav2Vec2(HfSpeechFamily):
    assets: Wav2Vec2Assets
    units: Units

    def __init__(self, source: ModelDir, options: LoadOptions) -> None:
        super().__init__(source, options)
        self.assets = Wav2Vec2Assets.read(source)
        self.sample_rate = int(self.assets.extractor.sampling_rate)
        if source.is_published:
            tokens = list(dict.fromkeys([*RESERVED, *_published_rows(self.assets)]))
            self.units = Units("char", Characters(), Vocabulary(tokens))
        else:
            self.units = Units.read(source.folder, "char")
        #: A model that was only pretrained on audio has no alphabet.
        self._has_alphabet = len(self.units.vocabulary) > len(RESERVED)

    def recipe(self, manifest: Manifest, options: RecordingOptions, extend: bool) -> Recipe:
        units = self.units
        if extend or not self._has_alphabet:
            # The space too, so that a model tuned on single words can part them later.
            units = units.extended([*(recording.text for recording in manifest.recordings), SPACE])
        return Recipe.for_samples(manifest, options, units, self.sample_rate or 0)

    def units_of(self, corpus: SpeechCorpus, extend: bool) -> Units | None:
        fits = self.has_input_of(corpus) and corpus.units.begins_with(self.units, extend or not self._has_alphabet)
        return corpus.units if fits else None

    def unused_settings(self, settings: SpeechSettings) -> list[str]:
        smoothing = ["label_smoothing"] if settings.loss.label_smoothing else []
        return ["full_window_share", "label_smoothing_impl", *smoothing]

    def build(self, run: FineTuning, data: SpeechData) -> SpeechModelToTrain:
        if data.target_lang(self.code_of):
            raise UserError(ONLY_ATTENTION_TRANSLATES)
        old_tokens, units = self.units.vocabulary.tokens if run.parent.needs_weights else (), data.training.units
        replace_output_layer(run.network, {token: row for row, token in enumerate(old_tokens)}, units.vocabulary.tokens)
        model = CtcModel(run.network).computing_in(run.dtype)
        return run.model_to_train(
            CtcTask(model, self.assets),
            data,
            recognizer=Wav2Vec2Recognizer(model, self.assets, units),
            summary=f"Output units: {len(units.vocabulary):,} classes",
            learning_rate=_LEARNING_RATE,
            alphabet=units,
        )

    def network(self, dtype: torch.dtype = torch.float32) -> Any:
        network = self.read_network(len(self.units.vocabulary), dtype)
        if self.source.is_published:
            replace_output_layer(network, _published_rows(self.assets), self.units.vocabulary.tokens)
        network.config.update(SYMBOL_IDS)
        return network

    def load(self) -> Wav2Vec2Recognizer:
        self._require_alphabet()
        model = self.as_published() if self.source.exported_for else self
        return Wav2Vec2Recognizer(CtcModel(model.network()), model.assets, model.units)

    def export(self, program: str, folder: Path, dtype: str) -> list[str]:
        self.refuse_language_flags("source_lang", "target_lang")
        self._require_alphabet()
        if program == "ctranslate2":
            raise UserError("Of the speech models, only Whisper goes to CTranslate2. Use --format transformers.")
        with quiet():
            self.network().to(getattr(torch, dtype)).save_pretrained(folder)
            self.assets.extractor.save_pretrained(folder)
            _ctc_tokenizer(self.units).save_pretrained(folder)
        return []

    def _require_alphabet(self) -> None:
        if not self._has_alphabet:
            raise UserError(f"{self.source.name} was only pretrained, and knows no letters. Train it with --finetune.")


def _published_rows(assets: Wav2Vec2Assets) -> dict[str, int]:
    """Each token's row in the output layer, under our name for it."""
    if (tokenizer := assets.tokenizer) is None:
        return {}
    symbols = tokenizer.pad_token, tokenizer.unk_token, tokenizer.bos_token, tokenizer.eos_token
    # The padding is the blank, even if it has a second role, as <s> has in models from fairseq.
    renamed = {str(tokenizer.word_delimiter_token): SPACE, " ": SPACE}
    renamed |= reversed(list(zip(symbols, RESERVED, strict=True)))
    rows = sorted(tokenizer.get_vocab().items(), key=lambda entry: entry[1])
    in_case = str.lower if tokenizer.do_lower_case else str
    return {
        renamed.get(token, in_case(token)): row
        for token, row in rows
        if row < assets.config.vocab_size and (token in renamed or token not in RESERVED)
    }


def _ctc_tokenizer(units: Units) -> transformers.Wav2Vec2CTCTokenizer:
    """The tokenizer of an export. Other programs expect a bar between words, unless that is a letter here."""
    delimiter = SPACE if "|" in units.vocabulary.tokens else "|"
    ids = {delimiter if token == SPACE else token: index for index, token in enumerate(units.vocabulary.tokens)}
    with tempfile.TemporaryDirectory(prefix="sockeye-like-") as folder:
        Path(folder, "vocab.json").write_text(json.dumps(ids))
        return transformers.Wav2Vec2CTCTokenizer(
            f"{folder}/vocab.json", word_delimiter_token=delimiter, clean_up_tokenization_spaces=False
        )
