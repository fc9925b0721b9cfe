"""From prepared text to the job of training a translation or a language model."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from sockeye_like.config.model import ModelOptions
from sockeye_like.config.model_file import CONFIG_NAME
from sockeye_like.config.options import plain_values
from sockeye_like.config.reading import settings_from
from sockeye_like.config.text import SIDES
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Job
from sockeye_like.data.feed import ShuffledFeed, mixed_examples, sorted_batches
from sockeye_like.data.text.encoding import encode_rows
from sockeye_like.data.text.parallel_text import ParallelText, Row, split_tag, training_texts
from sockeye_like.data.text.prepared import PreparedCorpus
from sockeye_like.data.text.splitters import Subwords
from sockeye_like.data.text.statistics import Statistics
from sockeye_like.data.text.subword_sampling import SubwordSampler
from sockeye_like.data.text.tokenizers import Tokenizers
from sockeye_like.data.text.unknown import unknown_warnings
from sockeye_like.models.encoder_decoder import EncoderDecoder, ModelShape
from sockeye_like.nn.embedding import Factor
from sockeye_like.tasks.freezing import parameter_counts
from sockeye_like.tasks.translation.batches import Framing, lengths_of, load_batch, load_resplit_batch
from sockeye_like.tasks.translation.checkpoint_decoder import SampleTranslator, validation_sample
from sockeye_like.tasks.translation.model_folder import ModelConfig
from sockeye_like.tasks.translation.options import TextSettings
from sockeye_like.tasks.translation.task import TranslationTask
from sockeye_like.tasks.warm_start import start_of

_UNITS = {"word": "target tokens", "max-word": "padded positions at most", "sentence": "sentences"}


def translation_job(
    settings: TextSettings, prepared: PreparedCorpus, text: ParallelText, inherited: ModelShape | None
) -> Job:
    """`text` is for validation."""
    tokenizers, statistics = prepared.tokenizers, prepared.manifest.statistics
    shape = shape_for(settings, prepared, inherited)
    if settings.batches.batch_type == "max-word" and settings.batches.batch_size <= max(statistics.longest):
        raise UserError(
            f"--batch-size {settings.batches.batch_size} cannot hold the longest sentence, of "
            f"{max(statistics.longest)} tokens and its end symbol. Raise it, or lower --max-seq-len."
        )
    rows, is_tagged = list(text.rows()), bool(shape.tags)
    _check_tags(rows, text, shape)
    validation, validation_statistics = encode_rows(rows, tokenizers, statistics.max_lengths, is_tagged)
    validation_statistics.require_pairs(text.name)
    warnings = [
        *_data_warnings("Training data", statistics, training_texts(settings.corpus), tokenizers, bool(inherited)),
        *_data_warnings("Validation data", validation_statistics, [text], tokenizers),
        *([] if inherited else tokenizers.warnings()),
    ]
    model_config = ModelConfig(shape, tokenizers.takes_raw_text, statistics.length_ratio, text.tag_side)
    model = EncoderDecoder(shape)
    start = start_of(model, settings.start, settings.model)
    summary = [
        *statistics.summary("Training data"),
        *validation_statistics.summary("Validation data"),
        _describe_vocabularies(tokenizers, shape),
        *([f"Language tags: {' '.join(shape.tags)}"] if is_tagged else []),
        parameter_counts(model),
        f"Batch: {settings.batches.batch_size:,} {_UNITS[settings.batches.batch_type]}",
    ]
    decoder = None
    if settings.checkpoints.decode_and_evaluate and shape.has_source:
        sample = validation_sample(
            list(filter(text.is_whole, rows)), settings.checkpoints.decode_and_evaluate, tokenizers, shape
        )
        ranking = settings.stopping.optimized_metric, settings.checkpoints.cache_metric
        decoder = SampleTranslator(model, model_config, tokenizers, sample, needs_ter="ter" in ranking)
        summary.append(decoder.describe())
    embeddings = (
        {"source_embedding.weight": tokenizers.source.vocabulary.tokens}
        if model.source_embedding and not settings.model.ties_embeddings
        else {}
    )
    return Job(
        task=TranslationTask(model, settings.loss, settings.factors.each(1, "weight", len(shape.factors[1]), 1.0)),
        feed=_feed(settings, prepared, is_tagged),
        validation=sorted_batches(
            lengths_of(validation, is_tagged),
            functools.partial(load_batch, validation, Framing.of(tokenizers, is_tagged)),
            settings.batches,
        ),
        decoder=decoder,
        chance_perplexity=len(tokenizers.target.vocabulary),
        files={CONFIG_NAME: model_config.to_yaml(), **tokenizers.files()},
        summary=summary,
        batch_size=settings.batches.batch_size,
        batch_size_setting="--batch-size (--batch-type max-word makes it a hard limit)",
        output_layers=[model.output, *model.factor_outputs],
        warnings=warnings,
        start=start,
        embeddings=embeddings | {"target_embedding.weight": tokenizers.target.vocabulary.tokens},
    )


def _data_warnings(
    title: str, counted: Statistics, texts: Sequence[ParallelText], tokenizers: Tokenizers, is_fine_tuning: bool = False
) -> list[str]:
    warnings = counted.warnings(title)
    for side, (name, tokenizer) in enumerate(zip(SIDES, tokenizers, strict=True)):
        lines = (row[side] for text in texts for row in text.rows())
        warnings += unknown_warnings(
            f"{title}, {name}", counted.unknown[side], counted.tokens[side], lines,
            tokenizer.splitter, tokenizer.vocabulary, is_fine_tuning,
        )  # fmt: skip
    return warnings


def _describe_vocabularies(tokenizers: Tokenizers, shape: ModelShape) -> str:
    source, target = (side.vocabulary for side in tokenizers)
    if not shape.has_source:
        return f"Vocabulary: {len(target):,} target tokens"
    line = f"Vocabulary: {len(source):,} source and {len(target):,} target tokens"
    return f"{line}, shared" if source.tokens == target.tokens else line


def _feed(settings: TextSettings, prepared: PreparedCorpus, is_tagged: bool) -> ShuffledFeed:
    corpus, tokenizers, varied = prepared.corpus, prepared.tokenizers, None
    framing = Framing.of(tokenizers, is_tagged)
    if strength := settings.sampling.subword_sampling:
        samplers = []
        for side in tokenizers:
            if not isinstance(side.splitter, Subwords):
                raise UserError("--subword-sampling needs raw text, with --subword or --subword-model.")
            samplers.append(SubwordSampler(side.splitter, side.vocabulary, strength))
        varied = functools.partial(load_resplit_batch, corpus, framing, samplers)
    mix = (
        functools.partial(mixed_examples, prepared.manifest.corpora, settings.sampling.corpus_weights)
        if settings.sampling.corpus_weights
        else None
    )
    load = functools.partial(load_batch, corpus, framing)
    return ShuffledFeed(lengths_of(corpus, is_tagged), load, settings.batches, settings.seed, mix, varied)


def _check_tags(rows: list[Row], text: ParallelText, shape: ModelShape) -> None:
    for number, row in enumerate(rows if shape.tags else (), 1):
        if text.is_whole(row) and (tag := split_tag(row[1])[0]) not in shape.tags:
            path = text.source if text.tag_side == "source" else text.target
            raise UserError(
                f"{path}, line {number}: {tag} is none of the training data's tags, {' '.join(shape.tags)}."
            )


_MOST_TAGS = 1000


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
    return ModelShape(
        options,
        (len(tokenizers.source.vocabulary), len(tokenizers.target.vocabulary)),
        (source_length, target_length),
        factors,
        known,
        tokenizers.source.special.pad,
    )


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
