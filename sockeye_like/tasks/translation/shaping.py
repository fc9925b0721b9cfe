"""The shape of the text model that a run trains, from its flags, its data and any model that it starts from."""

import dataclasses

import numpy as np

from sockeye_like.config.factors import SIDES, for_each_factor
from sockeye_like.config.model import ModelOptions
from sockeye_like.config.options import plain_values
from sockeye_like.config.reading import config_from
from sockeye_like.config.train import TrainConfig
from sockeye_like.data.codec import Codec
from sockeye_like.data.prepared import PreparedCorpus
from sockeye_like.data.vocabulary import UNK
from sockeye_like.errors import UserError
from sockeye_like.models.encoder_decoder import ModelShape
from sockeye_like.nn.embedding import Factor

_MOST_TAGS = 1000


def shape_for(config: TrainConfig, prepared: PreparedCorpus, inherited: ModelShape | None) -> ModelShape:
    codec, values = prepared.codec, plain_values(config, ModelOptions)
    if inherited:
        factors = [
            [
                dataclasses.replace(one, vocabulary_size=len(own))
                for one, own in zip(side, vocabularies[1:], strict=True)
            ]
            for side, vocabularies in zip(inherited.factors, codec.vocabularies, strict=True)
        ]
    else:
        words = [given or size for given, size in zip(config.num_embed, config.transformer_model_size, strict=True)]
        factors = [_factors(config, codec, side, words[side]) for side in (0, 1)]
        widths = [
            size + sum(one.size for one in own if one.combine == "concat")
            for size, own in zip(words, factors, strict=True)
        ]
        if widths[1] != words[1] and config.ties_output:
            raise UserError("Concatenated target factors need --weight-tying-type none or src_trg.")
        values["transformer_model_size"] = widths
    options = config_from(ModelOptions, values | {"num_embed": None}, "With the concatenated factors")
    source_length, target_length = prepared.manifest.statistics.max_lengths
    tags = _tags(prepared) if prepared.manifest.recipe["language_tag"] else []
    known = list(dict.fromkeys([*(inherited.tags if inherited and tags else ()), *tags]))
    return ModelShape(options, (len(codec.source), len(codec.target)), (source_length, target_length), factors, known)


def _factors(config: TrainConfig, codec: Codec, side: int, word_size: int) -> list[Factor]:
    words, *vocabularies = codec.vocabularies[side]
    prefix, count = f"{SIDES[side]}_factors", len(vocabularies)
    settings = ("combine", "sum"), ("num_embed", word_size), ("share_embedding", False)
    columns, factors = [for_each_factor(config, f"{prefix}_{name}", count, usual) for name, usual in settings], []
    for vocabulary, combine, size, is_shared in zip(vocabularies, *columns, strict=True):
        factors.append(Factor(len(vocabulary), size if combine == "concat" else word_size, combine, is_shared))
        if is_shared and (vocabulary.tokens != words.tokens or factors[-1].size != word_size):
            raise UserError(f"--{SIDES[side]}-factors-share-embedding needs the words' own vocabulary and width.")
    return factors


def _tags(prepared: PreparedCorpus) -> list[str]:
    target = prepared.corpus.target
    ids = np.unique(target.ids[target.starts, 0]).tolist()
    if UNK in ids:
        raise UserError("A language tag is not in the vocabulary. Lift its limits, or fine-tune with --extend-vocab.")
    if len(ids) > _MOST_TAGS:
        raise UserError(f"--language-tag: the lines begin with {len(ids):,} different tokens. Do they all have a tag?")
    return prepared.codec.target.decode(ids)
