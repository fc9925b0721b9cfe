"""From prepared text to the job of training a translation or a language model."""

import dataclasses
import functools
import random
import time
from collections.abc import Callable, Sequence
from typing import cast

import torch

from sockeye_like.core.errors import UserError
from sockeye_like.core.metric_names import LENGTH_METRIC, TEXT_METRICS
from sockeye_like.core.protocols import Job
from sockeye_like.data.batching import BlockBatchLoader, Examples, LayingOut, sorted_batches
from sockeye_like.data.corpus import ParallelCorpus, Sequences
from sockeye_like.data.options import OrderOptions
from sockeye_like.data.text.encoding import encode_rows
from sockeye_like.data.text.parallel_text import ParallelText, Row
from sockeye_like.data.text.prepared import PreparedCorpus, Statistics
from sockeye_like.data.text.validation_checks import validation_warnings
from sockeye_like.families.text.collators import (
    Collator,
    NativeCollator,
    packed_layout,
    preference_layout,
    resplit_layout,
)
from sockeye_like.families.text.family import TextConfig, TextModelToTrain
from sockeye_like.families.text.model import TextModel, TextShape
from sockeye_like.families.text.options import TextSettings
from sockeye_like.inference.options import SearchOptions, TextOptions
from sockeye_like.inference.text.pipeline import Pipeline
from sockeye_like.inference.text.requests import Request
from sockeye_like.inference.text.torch_engine import TorchEngine
from sockeye_like.inference.text.translator import Translator
from sockeye_like.losses.sampled_softmax import ClassSampler
from sockeye_like.metrics.scores import choose_tokenizer, length_ratio, word_count
from sockeye_like.metrics.table import checkpoint_metrics
from sockeye_like.nn.fast_paths import sparing_memory
from sockeye_like.storage.lines import split_tokens
from sockeye_like.tasks.text.shapes import TextShapes
from sockeye_like.tasks.text.task import Teachers, TranslationTask
from sockeye_like.tokenizers.options import SIDES
from sockeye_like.tokenizers.prompts import LINE_BREAK
from sockeye_like.tokenizers.splitters import Subwords, SubwordSampler, join_marked_subwords
from sockeye_like.tokenizers.tokenizer import RowSplitter, Tokenizers, split_tag
from sockeye_like.tokenizers.unknown import unknown_warnings

_UNITS = {"word": "target tokens", "max-word": "padded positions at most", "sentence": "sentences"}
#: In positions, for a model up to that width and for a wider one, from benchmarks/pass_size.py
_NARROW, _LARGEST_CPU_PASSES = 256, (3072, 1536)
_PAIRS_FOR_BASE, _PAIRS_FOR_BIG = 300_000, 10_000_000
_NOT_PACKED = (
    "Batches are sorted by length, not packed. Packing needs a plain Transformer of our own, without a teacher, "
    "preferences, --subword-sampling, --batch-type max-word, or layers and losses of yours."
)


def translation_job(
    settings: TextSettings,
    prepared: PreparedCorpus,
    training: Sequence[ParallelText],
    validation_text: ParallelText,
    built: TextModelToTrain,
    data_summary: Sequence[str],
    teachers: Teachers | None,
) -> Job:
    """`training` is empty where the data was prepared before."""
    tokenizers, statistics, batches = prepared.tokenizers, prepared.info.statistics, settings.batches_in_use
    model, shape, collator = built.model, built.config.shape, built.collator
    training_collator = built.training_collator or collator
    longest = ParallelCorpus(*(Sequences.of([[[0] * length]]) for length in statistics.longest))
    (width,) = training_collator.lengths(longest).padded.tolist()
    if batches.batch_type == "max-word" and batches.batch_size < width:
        raise UserError(
            f"A batch size of {batches.batch_size} cannot hold the longest sentence, of "
            f"{width - 1} tokens and its end symbol. Raise it, or lower --max-seq-len."
        )
    lines: list[int] = []
    rows = list(validation_text.rows(lines.append))
    numbers = lines or range(1, len(rows) + 1)
    _check_tags(rows, numbers, validation_text, shape)
    limits = list(map(min, statistics.max_lengths, shape.capacity or statistics.max_lengths))
    has_rejected = prepared.corpus.rejected is not None
    validation, validation_statistics = encode_rows(rows, tokenizers, limits, collator.is_tagged, lines, has_rejected)
    validation_statistics.require_pairs(validation_text.name)
    is_fine_tuning = bool(settings.start.finetune)
    warnings = [
        *prepared.info.warnings,
        *_data_warnings("Training data", statistics, training, tokenizers, is_fine_tuning),
        *_data_warnings("Validation data", validation_statistics, [validation_text], tokenizers),
        *built.warnings,
    ]
    if not (settings.start.is_resumed or prepared.info.held_out_files):
        warnings += validation_warnings(validation_text, rows, numbers, prepared)
    summary = [
        *data_summary,
        *validation_statistics.summary("Validation data"),
        _describe_vocabularies(tokenizers, shape),
        *built.summary,
        *_preset_hint(settings, prepared),
    ]
    decoder = None
    if (size := settings.checkpoints.decode_and_evaluate) and shape.has_source:
        splitter = tokenizers.row_splitter(collator.is_tagged)
        sample = validation_sample(list(filter(validation_text.is_whole, rows)), size, splitter, limits)
        decoder = SampleTranslator(model, built.config, tokenizers, collator, sample, settings)
        summary.append(decoder.describe())
    if teachers:
        teachers.check_fits(tokenizers, collator, shape)
        names, share = ", ".join(settings.teacher.teacher_model or ()), settings.teacher.teacher_share
        summary.append(f"Distillation: {share:.0%} of each target comes from {names}")
    factor_weights = settings.factors.each(1, "weight", len(shape.factors[1]), 1.0)
    stored = cast(torch.nn.Module, model).state_dict().keys() - built.start.base_weights.keys()
    pad_id = tokenizers.source.special.pad
    # A user's layers and losses would have to know of packing and padding, and a CUDA graph would skip their Python.
    modification = built.start.modification
    is_plain = not (teachers or has_rejected or settings.has_custom_losses or (modification and modification.is_needed))
    has_known_lengths = not settings.sampling.subword_sampling and batches.batch_type != "max-word"
    if (packs := batches.batch_order == "packed") and not (is_plain and built.can_pack and has_known_lengths):
        packs, batches = False, dataclasses.replace(batches, batch_order="shuffled")
        (warnings if settings.given("batch_order") else summary).append(_NOT_PACKED)
    # transformers' models are padded with an id of none of their tokens.
    source_pad = -1 if tokenizers.signature else pad_id
    batch_loader = _batch_loader(settings, batches, prepared, training_collator, source_pad)
    lay_out = (
        functools.partial(preference_layout, validation, collator, source_pad)
        if validation_statistics.rejected_tokens
        else None
    )
    sampler = None
    if samples := settings.softmax.sampled_softmax:
        frequencies = prepared.corpus.target.frequencies(len(tokenizers.target.vocabulary))
        sampler = ClassSampler(torch.from_numpy(frequencies), samples)
    task = TranslationTask(
        model,
        settings.loss,
        factor_weights,
        settings.selection,
        teachers,
        settings.length,
        pad_id,
        packs,
        sampler,
        settings.preference.preference_beta,
    )
    is_uniform = is_plain and not (built.may_skip_parameters or samples)
    return Job(
        task=task,
        batch_loader=batch_loader,
        validation=sorted_batches(
            collator.lengths(validation), functools.partial(collator.batch, validation), batches, lay_out
        ),
        decoder=decoder,
        chance_perplexity=len(tokenizers.target.vocabulary),
        files={**built.files, **tokenizers.files()},
        summary=summary,
        data_sizes=[*statistics.sizes("Training data"), *validation_statistics.sizes("Validation data")],
        batch_size=batches.batch_size,
        batch_unit=_UNITS[batches.batch_type],
        largest_cpu_pass=_LARGEST_CPU_PASSES[next(model.output.parameters()).size(-1) > _NARROW],
        length_setting="--max-seq-len",
        output_layers=built.output_layers,
        warnings=warnings,
        start=built.start,
        embeddings={name: tokens for name, tokens in built.embeddings.items() if name in stored},
        untraceable=built.untraceable,
        may_skip_parameters=built.may_skip_parameters,
        overflows_float16=built.overflows_float16,
        fixed_shapes=TextShapes(built.padding, task.masked_loss) if built.padding and is_uniform else None,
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


def _preset_hint(settings: TextSettings, prepared: PreparedCorpus) -> list[str]:
    count, tokenizers = prepared.info.statistics.kept, prepared.tokenizers
    if tokenizers.signature:
        name = "translation/finetune" if settings.task == "translation" else None
    elif settings.task == "lm":
        name = "lm/small" if count < _PAIRS_FOR_BASE else None
    elif count < _PAIRS_FOR_BASE:
        name = "translation/small" if tokenizers.takes_raw_text else "translation/small-quick"
    else:
        name = "translation/base" if count < _PAIRS_FOR_BIG else "translation/big"
    return settings.preset_hint(name, is_for_tuning=bool(tokenizers.signature))


def _describe_vocabularies(tokenizers: Tokenizers, shape: TextShape) -> str:
    source, target = (side.vocabulary for side in tokenizers)
    if not shape.has_source:
        return f"Vocabulary: {len(target):,} target tokens"
    line = f"Vocabulary: {len(source):,} source and {len(target):,} target tokens"
    return f"{line}, shared" if source.tokens == target.tokens else line


def _batch_loader(
    settings: TextSettings, batches: OrderOptions, prepared: PreparedCorpus, collator: Collator, source_pad: int
) -> BlockBatchLoader:
    corpus, tokenizers, counted = prepared.corpus, prepared.tokenizers, prepared.info.statistics
    varied: LayingOut | None = None
    if batches.batch_order == "packed":
        # Each side has one symbol beside its tokens.
        means = [1 + total / counted.kept for total in counted.tokens]
        varied = functools.partial(packed_layout, corpus, cast(NativeCollator, collator), means)
    if corpus.rejected is not None:
        varied = functools.partial(preference_layout, corpus, collator, source_pad)
    if strength := settings.sampling.subword_sampling:
        samplers = []
        for side in tokenizers:
            if not isinstance(side.splitter, Subwords):
                raise UserError("--subword-sampling needs raw text, with --subword or --subword-model.")
            samplers.append(SubwordSampler(side.splitter, side.vocabulary, strength))
        varied = functools.partial(resplit_layout, corpus, collator, samplers)
    lengths, load = functools.partial(collator.lengths, corpus), functools.partial(collator.batch, corpus)
    examples = Examples(prepared.info.corpora, settings.sampling.corpus_weights, lengths, load, varied)
    return BlockBatchLoader(examples, batches, settings.seed)


def _check_tags(rows: list[Row], lines: Sequence[int], text: ParallelText, shape: TextShape) -> None:
    for number, row in zip(lines, rows, strict=True) if shape.tags else ():
        if text.is_whole(row) and (tag := split_tag(row[1])[0]) not in shape.tags:
            path = text.source if text.tag_side == "source" else text.target
            raise UserError(
                f"{path}, line {number}: {tag} is none of the training data's tags, {' '.join(shape.tags)}."
            )


_BATCH_SIZE = 32
#: Early in a run most translations fail a check, and second tries would multiply the time of a checkpoint.
_SEARCH = SearchOptions(batch_size=_BATCH_SIZE, text=TextOptions(retry=False))
#: The longer a sentence, the more shifts TER tries for each word, and a poor output may then cost more than decoding.
_MOST_WORDS_FOR_TER = 20


def validation_sample(rows: Sequence[Row], size: int, splitter: RowSplitter, max_lengths: Sequence[int]) -> list[Row]:
    """Up to `size` rows, or all. Those over the length limit are left out, as they are from the loss."""

    def fits(row: Row) -> bool:
        lengths = len(splitter.split_source(row)), len(splitter.split_target(row[1]))
        return all(0 < length <= most for length, most in zip(lengths, max_lengths, strict=True))

    sample = rows
    if 0 < size < len(rows):
        # Not the run's seed: scores stay comparable between runs.
        sample = [rows[index] for index in sorted(random.Random(0).sample(range(len(rows)), size))]
    return list(filter(fits, sample)) or [next(filter(fits, rows))]


def _as_line(text: str) -> str:
    return " ".join(split_tokens(text.replace(LINE_BREAK, " ")))


class SampleTranslator:
    def __init__(
        self,
        model: TextModel,
        config: TextConfig,
        tokenizers: Tokenizers,
        collator: Collator,
        rows: Sequence[Row],
        settings: TextSettings,
    ) -> None:
        def translator_now() -> Translator:
            with sparing_memory(settings.execution.parallel == "fsdp"):
                return Translator(TorchEngine([model], collator), tokenizers, [config])

        self._translator_now = translator_now
        self._raw_text, self._split_target = tokenizers.takes_raw_text, tokenizers.target.splitter.split
        tags, targets = zip(*(split_tag(row[1]) if config.shape.tags else ("", row[1]) for row in rows), strict=True)
        factors = slice(2, 2 + tokenizers.factor_counts[0])
        self._requests = [
            Request(
                row[0], factors=row[factors], tag=tag, fields=dict(zip(tokenizers.source.fields, row[2:], strict=False))
            )
            for row, tag in zip(rows, tags, strict=True)
        ]
        self.inputs = [_as_line(f"{request.tag} {request.text}") for request in self._requests]
        self.sources = [self.whole_words(_as_line(request.text)) for request in self._requests]
        self.references = list(map(_as_line, targets))
        whole, tokenizer = list(map(self.whole_words, self.references)), settings.checkpoints.metric_tokenizer
        if tokenizer == "auto":
            tokenizer = choose_tokenizer(whole, settings.languages.directions[0][1], self._raw_text)
        metrics, self.shown = checkpoint_metrics(TEXT_METRICS, tokenizer, settings.asked_metrics)
        self._bleu, self.scorers = metrics["bleu"], dict[str, Callable[..., float] | None](metrics)
        if not settings.length.length_task:
            # Sockeye has the mean length ratio under this name.
            self.scorers[LENGTH_METRIC] = functools.partial(length_ratio, tokenize=tokenizer)
        lengths = list(map(word_count(tokenizer), whole))
        is_slow = sum(length**4 for length in lengths) > _MOST_WORDS_FOR_TER**3 * sum(lengths)
        if is_slow and "ter" not in settings.asked_metrics:
            self.scorers["ter"] = None
            self.shown.remove("ter")

    def describe(self) -> str:
        self._bleu(["a"], ["a"])
        signature = self._bleu.signature and self._bleu.signature()
        line = f"Checkpoint decoder: {len(self.inputs):,} sentences, beam {_SEARCH.beam_size}, BLEU {signature}"
        return line if self.scorers["ter"] else f"{line}; no TER, which is slow on sentences this long"

    def decode(self, at_each_step: Callable[[], None]) -> list[str]:
        found = Pipeline(self._translator_now(), _SEARCH, at_each_step=at_each_step).translate(self._requests)
        return [best.text.replace("\n", " ") for best, *_ in found]

    def rehearse(self) -> tuple[dict[int, str], float]:
        """An untrained model's outputs have any length, so it times steps and counts those of the references."""
        lengths, size = [len(self._split_target(line)) + 1 for line in self.references], _BATCH_SIZE
        order, count = sorted(range(len(lengths)), key=lengths.__getitem__), size * min(4, torch.get_num_threads())
        # The longest take the most memory.
        chosen = order[-count:]
        start, translator, steps = time.perf_counter(), self._translator_now(), list[None]()
        # The first step also rearranges the weights.
        Pipeline(translator, dataclasses.replace(_SEARCH, max_output_length=1)).translate(self._requests[:1])
        ready, pipeline = time.perf_counter(), Pipeline(translator, _SEARCH, at_each_step=lambda: steps.append(None))
        found = pipeline.translate([self._requests[index] for index in chosen])
        needed = sum(lengths[index] for index in order[::-size])
        seconds = ready - start + (time.perf_counter() - ready) * needed / max(1, len(steps))
        return {index: best.text for index, (best, *_) in zip(chosen, found, strict=True)}, seconds

    def whole_words(self, line: str) -> str:
        return line if self._raw_text else join_marked_subwords(line)
