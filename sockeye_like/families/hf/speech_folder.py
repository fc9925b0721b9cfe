"""A pretrained speech model, as published or as a folder of ours that was tuned from one.

That folder needs no hub: ``pretrained/`` has the configuration, the feature extractor and Whisper's tokenizer, and
``params.*`` the weights under transformers' names. A CTC model has its alphabet in our own order, with the blank first.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.options import RecordingOptions
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.data.audio.preparing import Recipe
from sockeye_like.data.prepared_folder import digest_of
from sockeye_like.families.hf.speech import HfSpeechAssets
from sockeye_like.families.wav2vec2.model import SYMBOL_IDS, CtcModel, CtcRecognizer, replace_output_layer
from sockeye_like.families.whisper.model import WhisperModel
from sockeye_like.families.whisper.recognizer import WhisperRecognizer
from sockeye_like.nn.lora import load_whole_weights
from sockeye_like.storage.hub import ModelFiles
from sockeye_like.storage.model_dir import CONFIG_NAME, PRETRAINED, config_bytes, is_transformers_model, reading_config
from sockeye_like.storage.weights import BEST_NAME, params_name
from sockeye_like.tasks.table import task_of
from sockeye_like.tokenizers.units import SPACE, Characters, Labeling, Units
from sockeye_like.tokenizers.vocabulary import RESERVED, Vocabulary
from sockeye_like.tokenizers.whisper import WhisperTokens


@dataclass(frozen=True)
class PretrainedSpeech:
    """Everything but the weights, which `network` reads. It is a `Parent`."""

    #: For a tuned model, `folder` is ours, and the rest names the model that it began as.
    origin: ModelFiles
    description: HfSpeechAssets
    units: Units | WhisperTokens
    is_tuned: bool = False
    #: What Whisper was tuned on
    language: str | None = None

    @classmethod
    def open(cls, name: str) -> "PretrainedSpeech":
        if is_transformers_model(name):
            origin = ModelFiles.find(name)
            description = HfSpeechAssets.read(origin.folder, name)
            return cls(origin, description, _whisper_tokens(description) or _published_units(description))
        folder = Path(name)
        task_of(folder, "transcribe")
        with reading_config(folder) as (content, _):
            description = HfSpeechAssets.read(folder / PRETRAINED, str(folder / PRETRAINED), is_ours=True)
            origin = ModelFiles(content[PRETRAINED]["name"], folder, content[PRETRAINED]["revision"])
            units = _whisper_tokens(description) or Units.read(folder, "char")
            return cls(origin, description, units, True, content["source_lang"])

    @property
    def sample_rate(self) -> int:
        return int(self.description.extractor.sampling_rate)

    @property
    def has_output_units(self) -> bool:
        """A model that was only pretrained on audio has none."""
        return isinstance(self.units, WhisperTokens) or len(self.units.vocabulary) > len(RESERVED)

    def recipe(self, listing: Manifest, options: RecordingOptions, extend: bool) -> Recipe:
        units = self.units
        if isinstance(units, Units) and (extend or not self.has_output_units):
            # The space too, so that a model tuned on single words can part them later.
            units = units.extended([*(one.text for one in listing.recordings), SPACE])
        return Recipe.for_samples(listing, options, units, self.sample_rate)

    def units_of(self, corpus: SpeechCorpus, extend: bool) -> Labeling | None:
        facts, units = corpus.description, self.units
        if not facts.has_samples or (facts.sample_rate, facts.unit_kind) != (self.sample_rate, units.kind):
            return None
        if isinstance(units, Units):
            return corpus.units if corpus.units.begins_with(units, extend or not self.has_output_units) else None
        return units if facts.unit_files == {name: digest_of(own) for name, own in units.files().items()} else None

    def files(self, description: dict[str, bytes]) -> dict[str, bytes]:
        """For a model folder. `description` has transformers' files."""
        origin = {"name": self.origin.name, "revision": self.origin.revision}
        return {
            CONFIG_NAME: config_bytes("speech", {PRETRAINED: origin, "source_lang": self.language}),
            **{f"{PRETRAINED}/{name}": content for name, content in description.items()},
            **(self.units.files() if isinstance(self.units, Units) else {}),
        }

    def network(self, dtype: torch.dtype = torch.float32, checkpoint: int | None = None) -> Any:
        """On the CPU, in evaluation mode, with any adapters merged."""
        description, units = self.description, self.units
        if self.is_tuned:
            path = self.origin.folder / (BEST_NAME if checkpoint is None else params_name(checkpoint))
            rows = len(units.vocabulary) if isinstance(units, Units) else units.classes
            network = description.network_with(load_whole_weights(path), rows, dtype, path)
            network.config.update(SYMBOL_IDS if isinstance(units, Units) else {})
            return network
        if checkpoint is not None:
            raise UserError(f"{self.origin.name} has no checkpoints, since it was not trained here.")
        network = description.published_network(self.origin, dtype)
        if isinstance(units, Units):
            replace_output_layer(network, _published_rows(description), units.vocabulary.tokens)
        return network

    def with_language(self, wanted: str | None) -> "PretrainedSpeech":
        if wanted and isinstance(self.units, WhisperTokens):
            return dataclasses.replace(self, language=self.units.language(wanted))
        return self

    def loaded(self, checkpoint: int | None) -> CtcRecognizer | WhisperRecognizer:
        self.check_recognizes()
        network = self.network(checkpoint=checkpoint)
        return self.recognizer(CtcModel(network) if isinstance(self.units, Units) else WhisperModel(network))

    def recognizer(self, model: Any) -> CtcRecognizer | WhisperRecognizer:
        if isinstance(self.units, Units):
            return CtcRecognizer(model, self.description, self.units)
        return WhisperRecognizer(model, self.description, self.units, self.language)

    def check_recognizes(self) -> None:
        if not self.has_output_units:
            raise UserError(f"{self.origin.name} was only pretrained, and knows no letters. Train it with --finetune.")


def _whisper_tokens(description: HfSpeechAssets) -> WhisperTokens | None:
    if not description.config.is_encoder_decoder:
        return None
    try:
        return WhisperTokens(description.tokenizer, description.generation, description.config)
    except KeyError as error:
        raise UserError(f"The tokenizer of {description.name} is not Whisper's: it lacks {error}.") from error


def _published_units(description: HfSpeechAssets) -> Units:
    return Units("char", Characters(), Vocabulary(list(dict.fromkeys([*RESERVED, *_published_rows(description)]))))


def _published_rows(description: HfSpeechAssets) -> dict[str, int]:
    """Each token's row in the output layer, under our name for it."""
    if (tokenizer := description.tokenizer) is None:
        return {}
    symbols = tokenizer.pad_token, tokenizer.unk_token, tokenizer.bos_token, tokenizer.eos_token
    # The padding is the blank, even if it has a second role, as <s> has in models from fairseq.
    ours = {str(tokenizer.word_delimiter_token): SPACE, " ": SPACE}
    ours |= reversed(list(zip(symbols, RESERVED, strict=True)))
    rows = sorted(tokenizer.get_vocab().items(), key=lambda entry: entry[1])
    in_case = str.lower if tokenizer.do_lower_case else str
    return {
        ours.get(token, in_case(token)): row
        for token, row in rows
        if row < description.config.vocab_size and (token in ours or token not in RESERVED)
    }
