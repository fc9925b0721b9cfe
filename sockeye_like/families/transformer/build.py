"""The model of our own that a run on text trains: its shape, from the flags and the prepared data, and its start."""

import dataclasses

import numpy as np

from sockeye_like.config.options import plain_values
from sockeye_like.config.reading import settings_from
from sockeye_like.core.errors import UserError
from sockeye_like.data.text.prepared import PreparedCorpus
from sockeye_like.device.meta import on_meta_unless_needed
from sockeye_like.families.text.collators import NativeCollator
from sockeye_like.families.text.family import ModelToTrain
from sockeye_like.families.text.options import TextSettings
from sockeye_like.families.transformer.family import TransformerConfig, with_token_ids
from sockeye_like.families.transformer.model import EncoderDecoder, LengthTask, ModelShape, Prepending
from sockeye_like.families.warm_start import parameter_counts, start_of
from sockeye_like.nn.embedding import Factor
from sockeye_like.nn.options import ModelOptions
from sockeye_like.storage.model_dir import CONFIG_NAME
from sockeye_like.tokenizers.options import SIDES
from sockeye_like.tokenizers.tokenizer import Tokenizers

_MOST_TAGS = 1000


def own_model(settings: TextSettings, prepared: PreparedCorpus, inherited: ModelShape | None) -> ModelToTrain:
    tokenizers, shape = prepared.tokenizers, shape_for(settings, prepared, inherited)
    ratio, tag_side = prepared.manifest.statistics.length_ratio, prepared.manifest.recipe["language_tag"]
    config = TransformerConfig(
        shape, tokenizers.takes_raw_text, ratio, tag_side, settings.languages, prepared.manifest.has_paragraphs
    )
    with on_meta_unless_needed():
        model, collator = EncoderDecoder(shape), NativeCollator.of(tokenizers, bool(shape.tags))
    if model.selection:
        model.selection.trains_encoder = not settings.selection.neural_vocab_selection_block_loss
    new = ["selection"] if shape.selection and inherited and not inherited.selection else []
    new += ["length_predictor"] if shape.length_task and inherited and not inherited.length_task else []
    start = start_of(model, settings.start, settings.model, model.output_layers, new)
    embeddings = {"target_embedding.weight": tokenizers.target.vocabulary.tokens}
    if model.source_embedding and not settings.model.ties_embeddings:
        embeddings = {"source_embedding.weight": tokenizers.source.vocabulary.tokens} | embeddings
    return ModelToTrain(
        model=model,
        config=config,
        files={CONFIG_NAME: config.to_yaml()},
        start=start,
        collator=collator,
        training_collator=collator,
        output_layers=model.output_layers,
        embeddings=embeddings,
        summary=[*([f"Language tags: {' '.join(shape.tags)}"] if shape.tags else []), parameter_counts(model)],
        warnings=[] if inherited else tokenizers.warnings(),
    )


def shape_for(settings: TextSettings, prepared: PreparedCorpus, inherited: ModelShape | None) -> ModelShape:
    tokenizers, values = prepared.tokenizers, plain_values(settings.model)
    if inherited:
        factors = [
            [
                dataclasses.replace(one, vocabulary_size=len(own))
                for one, own in zip(side, vocabularies[1:], strict=True)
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
            size + sum(one.size for one in own if one.combine == "concat")
            for size, own in zip(words, factors, strict=True)
        ]
        if widths[1] != words[1] and settings.model.ties_output:
            raise UserError("Concatenated target factors need --weight-tying-type none or src_trg.")
        values["transformer_model_size"] = widths
    options = settings_from(ModelOptions, values | {"num_embed": None}, "With the concatenated factors")
    source_length, target_length = prepared.manifest.statistics.max_lengths
    tags = _tags(prepared) if prepared.manifest.recipe["language_tag"] else []
    known = list(dict.fromkeys([*(inherited.tags if inherited and tags else ()), *tags]))
    length, is_hidden = settings.length, settings.prepending.transformer_block_prepended_cross_attention
    tag = settings.corpus.end_of_prepending_tag or prepared.manifest.recipe.get("end_of_prepending_tag")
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
