"""The family of the native text models, which are also Sockeye's."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import torch

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import describe_directions, is_same_direction
from sockeye_like.data.text.prepared import PreparedCorpus
from sockeye_like.device.meta import on_meta_unless_needed
from sockeye_like.families.family import LoadOptions, Parent, stored_weights
from sockeye_like.families.text.collators import NativeCollator, Padding
from sockeye_like.families.text.family import TextBuilder, TextFamily, TextModelToTrain, TrainingInfo
from sockeye_like.families.text.options import TextSettings
from sockeye_like.families.transformer.config import TransformerConfig, shape_for, with_token_ids
from sockeye_like.families.transformer.ctranslate2 import positions_of, write_ctranslate2
from sockeye_like.families.transformer.model import EncoderDecoder, ModelShape
from sockeye_like.families.warm_start import parameter_counts, start_of
from sockeye_like.nn.sockeye_weights import in_our_layout
from sockeye_like.storage.model_dir import CONFIG_NAME, ModelDir
from sockeye_like.storage.weights import Weights, belonging_to_the_config
from sockeye_like.tokenizers.options import LanguageOptions
from sockeye_like.tokenizers.splitters import SUBWORD_MODEL_NAME, Subwords
from sockeye_like.tokenizers.tokenizer import Frame, Tokenizers
from sockeye_like.tokenizers.vocabulary import Vocabulary


class Transformer(TextFamily):
    model: EncoderDecoder

    def __init__(self, source: ModelDir, options: LoadOptions) -> None:
        super().__init__(source, options)
        stored = TransformerConfig.read(source)
        self.tokenizers = stored.read_tokenizers(source.folder)
        self.shape = with_token_ids(stored.shape, self.tokenizers)
        self.config = dataclasses.replace(stored, shape=self.shape).for_translator
        self.has_encoder = self.shape.has_source
        self.collator = NativeCollator.of(self.tokenizers, bool(self.shape.tags))
        # CTranslate2 adds the source's end symbol itself.
        special = self.tokenizers.target.special
        self.frame = Frame((), (), (special.start,), (special.end,))
        self.languages.refuse_prompt()
        (wanted,), known = self.languages.directions, stored.training.languages.directions
        if not any(is_same_direction(wanted, direction) for direction in known):
            listed = describe_directions(known)
            raise UserError(f"This model was trained on {listed}. Leave out --source-lang and --target-lang.")

    @classmethod
    def read(cls, folder: str | Path, checkpoint: int | None = None) -> "Transformer":
        """Opens a model that must be a native text model."""
        source = ModelDir.open_for_training(folder)
        if source.is_pretrained or source.model_type not in ("translation", "lm"):
            kind = "pretrained" if source.is_pretrained else source.model_type
            raise UserError(f"{folder} holds a {kind} model, and only a native text model can be used here.")
        return cls(source, LoadOptions(checkpoint=checkpoint))

    @classmethod
    def tokenizers_for_corpus(
        cls, parent: ModelDir, languages: LanguageOptions, task: str, extend: bool | None
    ) -> Tokenizers:
        languages.refuse_prompt()
        return super().tokenizers_for_corpus(parent, languages, task, extend)

    @classmethod
    def builder(cls, settings: TextSettings, parent: Parent | None) -> TextBuilder:
        settings.languages.refuse_prompt()
        start = cls(parent.source, LoadOptions()) if parent else None
        build = functools.partial(_build, settings, inherited=start.shape if start else None)
        return TextBuilder(build, start.tokenizers if start else None)

    def load(self) -> EncoderDecoder:
        shape = self.shape
        if self.options.clamp_to_dtype:
            shape = dataclasses.replace(shape, options=dataclasses.replace(shape.options, clamp_to_dtype=True))
        # Building a model draws its first weights; the caller's random stream is left alone.
        with torch.random.fork_rng(devices=[]):
            model = EncoderDecoder(shape).eval()
        if self.loads_later:
            return model
        weights, path = stored_weights(self.source, self.options.checkpoint)
        weights = in_our_layout(weights, shape.options, model.state_dict().keys(), path)
        with belonging_to_the_config(path):
            model.load_state_dict(weights)
        _check_ties(model, weights, path)
        self.saved_as = str(weights["output.weight"].dtype).removeprefix("torch.")
        return model

    def convert(self, folder: Path, dtype: str, banned: Sequence[int] = ()) -> None:
        write_ctranslate2(self.model, [side.vocabulary.tokens for side in self.tokenizers], folder, dtype, banned)

    @property
    def ctranslate2_positions(self) -> int:
        return positions_of(self.shape)

    def export(self, program: str, folder: Path, dtype: str) -> list[str]:
        if program == "transformers":
            raise UserError("--format transformers is for models that were tuned from one of its own. Use ctranslate2.")
        target = self.tokenizers.target
        self.convert(folder, dtype, target.vocabulary.banned)
        if isinstance(target.splitter, Subwords):
            (folder / SUBWORD_MODEL_NAME).write_bytes(target.splitter.model)
        return []


def read_language_model(folder: str, vocabulary: Vocabulary) -> EncoderDecoder:
    """Reads the model of --lm, for shallow fusion into the search of a model with this `vocabulary`."""
    stored = Transformer.read(folder)
    if stored.config.shape.has_source:
        raise UserError(f"--lm {folder} is a translation model. Give one that was trained with --task lm.")
    if stored.tokenizers.target.vocabulary.tokens != vocabulary.tokens:
        raise UserError(
            f"--lm {folder} has another vocabulary than the model. Train it with the model's vocab.trg.0.json as "
            "--target-vocab, and with its subword.model, if it has one, as --subword-model."
        )
    return stored.model


def _build(settings: TextSettings, prepared: PreparedCorpus, inherited: ModelShape | None) -> TextModelToTrain:
    tokenizers, shape = prepared.tokenizers, shape_for(settings, prepared, inherited)
    training = TrainingInfo.of(settings.languages, prepared.info)
    config = TransformerConfig(shape, training, tokenizers.takes_raw_text, prepared.info.recipe["language_tag"])
    with on_meta_unless_needed():
        model, collator = EncoderDecoder(shape), NativeCollator.of(tokenizers, bool(shape.tags))
    if model.selection:
        model.selection.trains_encoder = not settings.selection.neural_vocab_selection_block_loss
    new = ["selection"] if shape.selection and inherited and not inherited.selection else []
    new += ["length_predictor"] if shape.length_task and inherited and not inherited.length_task else []
    has_grown = bool(inherited and inherited.vocabulary_sizes != shape.vocabulary_sizes)
    options = dataclasses.replace(settings.start, extend_vocab=settings.start.extend_vocab or has_grown)
    start = start_of(model, options, settings.model, model.output_layers, new)
    embeddings = {"target_embedding.weight": tokenizers.target.vocabulary.tokens}
    if model.source_embedding and not settings.model.ties_embeddings:
        embeddings = {"source_embedding.weight": tokenizers.source.vocabulary.tokens} | embeddings
    return TextModelToTrain(
        model=model,
        config=config.for_translator,
        files={CONFIG_NAME: config.to_yaml()},
        start=start,
        collator=collator,
        output_layers=model.output_layers,
        embeddings=embeddings,
        can_pack=shape.can_pack,
        # Their losses would count a row that is added.
        padding=None if shape.selection or shape.length_task else Padding(tokenizers.source.special.pad),
        summary=[*([f"Language tags: {' '.join(shape.tags)}"] if shape.tags else []), parameter_counts(model)],
        warnings=[] if inherited else tokenizers.warnings(),
    )


def _check_ties(model: EncoderDecoder, weights: Weights, path: Path) -> None:
    """Loading lets the last of several tied tensors win without a word."""
    for name in weights.keys() & {"source_embedding.weight", "target_embedding.weight"}:
        if not torch.allclose(model.get_parameter(name), weights[name].float(), rtol=0, atol=0, equal_nan=True):
            raise UserError(f"The config ties {name} to another matrix, but in {path} the two differ.")
