"""From prepared text to the job of training a translation or a language model."""

import functools

from sockeye_like.config.factors import for_each_factor
from sockeye_like.config.model_file import CONFIG_NAME
from sockeye_like.config.train import TrainConfig
from sockeye_like.data.encoding import encode_rows
from sockeye_like.data.feed import ShuffledFeed, sorted_batches
from sockeye_like.data.mixing import mixed_examples
from sockeye_like.data.parallel_text import ParallelText, Row, split_tag
from sockeye_like.data.prepared import PreparedCorpus
from sockeye_like.data.subword_sampling import SubwordSampler
from sockeye_like.data.tokenizers import Subwords
from sockeye_like.errors import UserError
from sockeye_like.models.encoder_decoder import EncoderDecoder, ModelShape
from sockeye_like.protocols import Job
from sockeye_like.tasks.parameter_counts import parameter_counts
from sockeye_like.tasks.starting import start_of
from sockeye_like.tasks.translation.batches import lengths_of, load_batch, load_resplit_batch
from sockeye_like.tasks.translation.checkpoint_decoder import SampleTranslator
from sockeye_like.tasks.translation.model_config import ModelConfig
from sockeye_like.tasks.translation.shaping import shape_for
from sockeye_like.tasks.translation.task import TranslationTask

_UNITS = {"word": "target tokens", "max-word": "padded positions at most", "sentence": "sentences"}


def translation_job(
    config: TrainConfig, prepared: PreparedCorpus, text: ParallelText, inherited: ModelShape | None
) -> Job:
    """`text` is for validation."""
    codec, statistics, shape = prepared.codec, prepared.manifest.statistics, shape_for(config, prepared, inherited)
    if config.batch_type == "max-word" and config.batch_size <= max(statistics.longest):
        raise UserError(
            f"--batch-size {config.batch_size} cannot hold the longest sentence, of {max(statistics.longest)} "
            "tokens and its end symbol. Raise it, or lower --max-seq-len."
        )
    rows, is_tagged = list(text.rows()), bool(shape.tags)
    _check_tags(rows, text, shape)
    validation, validation_statistics = encode_rows(rows, codec, statistics.max_lengths, is_tagged)
    validation_statistics.require_pairs(text.name)
    model_config = ModelConfig(shape, codec.takes_raw_text, statistics.length_ratio, text.tag_side)
    model = EncoderDecoder(shape)
    start = start_of(model, config)
    sizes = f"{len(codec.source):,} source and " * shape.has_source + f"{len(codec.target):,} target tokens"
    summary = [
        *statistics.summary("Training data"),
        *validation_statistics.summary("Validation data"),
        f"Vocabulary: {sizes}" + ", shared" * (shape.has_source and codec.source.tokens == codec.target.tokens),
        *[f"Language tags: {' '.join(shape.tags)}"] * is_tagged,
        parameter_counts(model),
        f"Batch: {config.batch_size:,} {_UNITS[config.batch_type]}",
    ]
    decoder = None
    if config.decode_and_evaluate and shape.has_source:
        decoder = SampleTranslator(
            model, model_config, codec, list(filter(text.is_whole, rows)), config.decode_and_evaluate
        )
        summary.append(decoder.describe())
    embeddings = (
        {"source_embedding.weight": codec.source.tokens}
        if model.source_embedding and not config.ties_embeddings
        else {}
    )
    return Job(
        task=TranslationTask(
            model, config, for_each_factor(config, "target_factors_weight", len(shape.factors[1]), 1.0)
        ),
        feed=_feed(config, prepared, is_tagged),
        validation=sorted_batches(
            lengths_of(validation, is_tagged), functools.partial(load_batch, validation, is_tagged), config
        ),
        decoder=decoder,
        chance_perplexity=len(codec.target),
        files={CONFIG_NAME: model_config.to_yaml(), **codec.files()},
        summary=summary,
        batch_size=config.batch_size,
        warnings=statistics.warnings("Training data") + validation_statistics.warnings("Validation data"),
        start=start,
        embeddings=embeddings | {"target_embedding.weight": codec.target.tokens},
    )


def _feed(config: TrainConfig, prepared: PreparedCorpus, is_tagged: bool) -> ShuffledFeed:
    corpus, codec, varied = prepared.corpus, prepared.codec, None
    if strength := config.subword_sampling:
        if not isinstance(codec.tokenizer, Subwords):
            raise UserError("--subword-sampling needs raw text, with --subword or --subword-model.")
        samplers = [
            SubwordSampler(codec.tokenizer, vocabulary, strength) for vocabulary in (codec.source, codec.target)
        ]
        varied = functools.partial(load_resplit_batch, corpus, is_tagged, samplers)
    mix = (
        functools.partial(mixed_examples, prepared.manifest.corpora, config.corpus_weights)
        if config.corpus_weights
        else None
    )
    load = functools.partial(load_batch, corpus, is_tagged)
    return ShuffledFeed(lengths_of(corpus, is_tagged), load, config, config.seed, mix, varied)


def _check_tags(rows: list[Row], text: ParallelText, shape: ModelShape) -> None:
    for number, row in enumerate(rows if shape.tags else (), 1):
        if text.is_whole(row) and (tag := split_tag(row[1])[0]) not in shape.tags:
            path = text.source if text.tag_side == "source" else text.target
            raise UserError(
                f"{path}, line {number}: {tag} is none of the training data's tags, {' '.join(shape.tags)}."
            )
