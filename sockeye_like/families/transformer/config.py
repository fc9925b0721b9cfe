"""The shape of a native text model: from the flags and the prepared data, and in its ``config`` file."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sockeye_like.config.options import plain_values
from sockeye_like.config.reading import settings_from
from sockeye_like.core.errors import UserError
from sockeye_like.data.text.prepared import PreparedCorpus
from sockeye_like.families.text.family import TextConfig, TrainingInfo
from sockeye_like.families.text.options import SELECTION_KINDS, TextSettings
from sockeye_like.families.transformer.model import LengthTask, ModelShape, Prepending
from sockeye_like.nn.embedding import Factor
from sockeye_like.nn.options import ModelOptions
from sockeye_like.storage.model_dir import CONFIG_NAME, ModelDir, config_bytes
from sockeye_like.tokenizers.options import SIDES
from sockeye_like.tokenizers.tokenizer import Tokenizers

_MOST_TAGS = 1000


@dataclass(frozen=True)
class TransformerConfig:
    shape: ModelShape
    training: TrainingInfo
    #: Whether a subword model lies in the folder
    raw_text: bool
    #: The side whose lines began with a tag in training
    language_tag: str | None

    @property
    def for_translator(self) -> TextConfig:
        return TextConfig(self.shape, self.training.length_ratio, self.training.traits, self.language_tag)

    def to_yaml(self) -> bytes:
        shape = self.shape
        content = {
            "raw_text": self.raw_text,
            "vocabulary_sizes": list(shape.vocabulary_sizes),
            **self.training.to_config(),
            "factors": [list(map(dataclasses.asdict, side)) for side in shape.factors],
            "language_tag": self.language_tag,
            "tags": list(shape.tags),
            "vocabulary_selection": shape.selection,
            "length_task": shape.length_task and dataclasses.asdict(shape.length_task),
            "prepending": shape.prepending and dataclasses.asdict(shape.prepending),
            "model": plain_values(shape.options),
        }
        return config_bytes("translation" if shape.has_source else "lm", content)

    @classmethod
    def read(cls, source: ModelDir) -> "TransformerConfig":
        content, training = source.config, TrainingInfo.read(source)
        with source.using_config():
            source_size, target_size = map(int, content["vocabulary_sizes"])
            shape = ModelShape(
                settings_from(ModelOptions, content["model"], str(source.folder / CONFIG_NAME)),
                (source_size, target_size),
                training.max_lengths,
                [[Factor(**factor) for factor in side] for side in content["factors"]],
                list(map(str, content["tags"])),
                selection=SELECTION_KINDS.parse(content["vocabulary_selection"] or "none"),
                length_task=LengthTask(**task) if (task := content["length_task"]) else None,
                prepending=Prepending(**tag) if (tag := content["prepending"]) else None,
            )
            return cls(shape, training, bool(content["raw_text"]), content["language_tag"])

    def read_tokenizers(self, folder: Path) -> Tokenizers:
        shape = self.shape
        tokenizers = Tokenizers.read(folder, self.raw_text, list(map(len, shape.factors)))
        sides = zip(shape.vocabulary_sizes, shape.factors, strict=True)
        sizes = [[words, *(factor.vocabulary_size for factor in factors)] for words, factors in sides]
        if [list(map(len, side)) for side in tokenizers.vocabularies] != sizes:
            raise UserError(f"The vocabularies in {folder} do not have the sizes that its config states.")
        return tokenizers


def with_token_ids(shape: ModelShape, tokenizers: Tokenizers) -> ModelShape:
    """Adds the ids that the model itself looks for."""
    source, tag_id = tokenizers.source, None
    if shape.prepending:
        tag = shape.prepending.tag
        if source.splitter.split(tag) != [tag] or source.vocabulary.lacking([tag]):
            raise UserError(
                f"--end-of-prepending-tag {tag} is no token of the source vocabulary. It must stand between spaces in "
                "the training text, which must be tokenized: --subword would split it."
            )
        (tag_id,) = source.vocabulary.encode([tag])
    return dataclasses.replace(shape, pad_id=source.special.pad, prepending_id=tag_id)


def shape_for(settings: TextSettings, prepared: PreparedCorpus, inherited: ModelShape | None) -> ModelShape:
    tokenizers, values = prepared.tokenizers, plain_values(settings.model)
    if inherited:
        factors = [
            [
                dataclasses.replace(factor, vocabulary_size=len(vocabulary))
                for factor, vocabulary in zip(side, vocabularies[1:], strict=True)
            ]
            for side, vocabularies in zip(inherited.factors, tokenizers.vocabularies, strict=True)
        ]
    else:
        words = [
            given or size
            for given, size in zip(settings.model.num_embed, settings.model.transformer_model_size, strict=True)
        ]
        factors = [_factors(settings, tokenizers, side, words[side]) for side in (0, 1)]
        widths = [
            size + sum(factor.size for factor in side if factor.combine == "concat")
            for size, side in zip(words, factors, strict=True)
        ]
        if widths[1] != words[1] and settings.model.ties_output:
            raise UserError("Concatenated target factors need --weight-tying-type none or src_trg.")
        values["transformer_model_size"] = widths
    options = settings_from(ModelOptions, values | {"num_embed": None}, "With the concatenated factors")
    source_length, target_length = prepared.info.statistics.max_lengths
    tags = _tags(prepared) if prepared.info.recipe["language_tag"] else []
    known = list(dict.fromkeys([*(inherited.tags if inherited and tags else ()), *tags]))
    length, is_hidden = settings.length, settings.prepending.transformer_block_prepended_cross_attention
    tag = settings.corpus.end_of_prepending_tag or prepared.info.recipe["end_of_prepending_tag"]
    if is_hidden and not tag:
        raise UserError("--transformer-block-prepended-cross-attention needs --end-of-prepending-tag.")
    shape = ModelShape(
        options,
        (len(tokenizers.source.vocabulary), len(tokenizers.target.vocabulary)),
        (source_length, target_length),
        factors,
        known,
        selection=settings.selection.neural_vocab_selection,
        length_task=LengthTask(length.length_task, length.length_task_layers) if length.length_task else None,
        prepending=Prepending(tag, is_hidden) if tag else None,
    )
    return with_token_ids(shape, tokenizers)


def _factors(settings: TextSettings, tokenizers: Tokenizers, side: int, word_size: int) -> list[Factor]:
    words, *vocabularies = tokenizers.vocabularies[side]
    defaults = ("combine", "sum"), ("num_embed", word_size), ("share_embedding", False)
    columns, factors = [settings.factors.each(side, name, len(vocabularies), usual) for name, usual in defaults], []
    for vocabulary, combine, size, is_shared in zip(vocabularies, *columns, strict=True):
        factors.append(Factor(len(vocabulary), size if combine == "concat" else word_size, combine, is_shared))
        if is_shared and (vocabulary.tokens != words.tokens or factors[-1].size != word_size):
            raise UserError(f"--{SIDES[side]}-factors-share-embedding needs the words' own vocabulary and width.")
    return factors


def _tags(prepared: PreparedCorpus) -> list[str]:
    target = prepared.corpus.target
    ids = np.unique(target.ids[target.starts[:], 0]).tolist()
    if prepared.tokenizers.target.special.unknown in ids:
        raise UserError("A language tag is not in the vocabulary. Lift its limits, or fine-tune with --extend-vocab.")
    if len(ids) > _MOST_TAGS:
        raise UserError(f"--language-tag: the lines begin with {len(ids):,} different tokens. Do they all have a tag?")
    return prepared.tokenizers.target.vocabulary.decode(ids)
