"""Writing a prepared corpus. The text is streamed: memory grows with its distinct tokens, and by some bytes a row."""

import collections
import itertools
import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from sockeye_like.config.options import plain_values
from sockeye_like.core.errors import UserError
from sockeye_like.data.prepared_folder import clear, digest_of
from sockeye_like.data.text.augmentation import Augmenter
from sockeye_like.data.text.encoding import SideWriter, SplitChunk, id_type, split_rows
from sockeye_like.data.text.inspection import Lacks, can_identify_languages, inspect
from sockeye_like.data.text.options import CorpusOptions
from sockeye_like.data.text.parallel_text import ParallelText, fingerprint_of
from sockeye_like.data.text.prepared import Statistics, TextInfo
from sockeye_like.data.text.selection import Selection
from sockeye_like.storage.files import write_file
from sockeye_like.tokenizers.options import SIDES
from sockeye_like.tokenizers.splitters import Pretokenized, Splitter, Subwords
from sockeye_like.tokenizers.tokenizer import RowSplitter, Tokenizers
from sockeye_like.tokenizers.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

SUBWORD_SAMPLE_PAIRS = 250_000
#: Settings that release 0.1 lacks, with their defaults. A recipe has them only where they differ.
NEWER_SETTINGS = {
    "clean": False,
    "validation_size": 0,
    "byte_fallback": False,
    "text_augmentation": 0.0,
    "end_of_prepending_tag": None,
}

#: For each side: of the words, then of each factor
_Given = Sequence[Sequence[Vocabulary | None]]
_Counts = Sequence[Sequence[collections.Counter[str]]]


def recipe_of(options: CorpusOptions, inherited: Tokenizers | None = None, extend: bool = False) -> dict[str, Any]:
    """The settings that shape a prepared corpus, with given files by content. Reading them checks them."""
    recipe = plain_values(options)
    unset = [name for name, default in NEWER_SETTINGS.items() if recipe[name] == default]
    for name in ("source", "target", "corpus", "columns", "source_factors", "target_factors", "encoding", *unset):
        del recipe[name]
    for side, vocabularies in zip(SIDES, _given(options), strict=True):
        words, *factors = (one and digest_of(one.to_json()) for one in vocabularies)
        recipe |= {f"{side}_vocab": words, f"{side}_factor_vocabs": list(filter(None, factors))}
    if options.subwords.subword_model:
        recipe["subword_model"] = digest_of(Subwords.read(options.subwords.subword_model).model)
    if recipe["shared_vocab"] and len({recipe["source_vocab"], recipe["target_vocab"]} - {None}) > 1:
        raise UserError(
            f"{options.source_vocab} and {options.target_vocab} differ, but the vocabulary is shared. Give one file, "
            "or leave out --shared-vocab and train with --weight-tying-type trg_softmax."
        )
    if inherited:
        recipe |= {"inherited": digest_of(b"".join(inherited.files().values())), "extended": extend}
    return recipe | ({"pretrained": inherited.signature} if inherited and inherited.signature else {})


def cleaning_of(texts: Sequence[ParallelText], validation: ParallelText | None) -> str:
    """What the result of --clean depends on, beside the training text."""
    languages = ", ".join(" to ".join(one or "any" for one in text.languages) for text in texts)
    check = f"languages {languages}" if can_identify_languages() else "no language check, for lack of the extra data"
    return f"{check}; validation text {validation.fingerprint}" if validation else check


def prepare_corpus(
    texts: Sequence[ParallelText],
    options: CorpusOptions,
    folder: Path,
    *,
    validation: ParallelText | None = None,
    inherited: Tokenizers | None = None,
    extend: bool = False,
    subwords: Subwords | None = None,
    every_piece: bool = False,
    factors_share_embedding: Sequence[Sequence[bool]] | None = None,
    seed: int = 13,
    processes: int = 1,
    show_progress: bool = False,
) -> TextInfo:
    """`inherited` tokenizers take the place of the options' own. With `extend`, their vocabularies gain unseen tokens.

    With `every_piece`, they also hold the subwords that only sampling gives. A factor that shares the words'
    embeddings gets the words' vocabulary. `subwords` were learned or extended before, and are taken as they are.
    """
    # Whatever can be refused is read before an earlier corpus in the folder goes.
    recipe, fingerprint = recipe_of(options, inherited, extend), fingerprint_of(texts)
    given = _given(options)
    as_words = [options.factors.use_word_vocabulary(side) for side in (0, 1)]
    for own, shared in zip(as_words, factors_share_embedding or (), strict=False):
        own[:] = map(any, zip(own, shared, strict=True))
    recipe |= {"cleaning": cleaning_of(texts, validation)} if options.clean else {}
    findings = inspect(texts, validation, _lacks(None if extend else inherited, options), options.clean, processes)
    selection = Selection(findings, options.clean, options.validation_size)
    splitter = subwords or _splitter(options, inherited, extend, _sample(texts, selection, seed))
    splitters = [inherited.source.splitter if inherited and inherited.signature else splitter, splitter]
    rows = RowSplitter(splitters, list(map(len, as_words)), bool(options.language_tag))
    clear(folder)
    statistics, kept = (
        Statistics([options.max_seq_len[0] if texts[0].source else 0, options.max_seq_len[1]]),
        list[int](),
    )
    with ExitStack() as files:
        sides = [SideWriter(folder, name, len(own), files) for name, own in zip(SIDES, rows.columns, strict=True)]
        lines = sum(text.fingerprint.lines for text in texts) - selection.left_out
        bar = files.enter_context(tqdm(desc="Encoding", total=lines, unit=" lines", disable=not show_progress or None))

        def add(chunk: SplitChunk, keep: NDArray[np.bool_]) -> None:
            for side, columns in zip(sides, chunk, strict=True):
                side.add(columns, keep)

        for number, text in enumerate(texts):
            numbers = selection.lines(number)
            for chunk in split_rows(selection.rows(number), rows, processes):
                places, numbers = np.split(numbers, [len(chunk[1][0].lengths)])
                add(chunk, statistics.admit(chunk[0][0].lengths, chunk[1][0].lengths, places))
                bar.update(len(places))
            statistics.require_pairs(text.name, more_than=sum(kept))
            if options.text_augmentation:
                augmenter = Augmenter(filter(text.is_whole, selection.rows(number)), rows.is_tagged, seed + number)
                variants = augmenter.variants(filter(text.is_whole, selection.rows(number)), options.text_augmentation)
                for chunk in split_rows(variants, rows, processes):
                    add(chunk, statistics.admit_variants(chunk[0][0].lengths, chunk[1][0].lengths))
            kept.append(statistics.kept - sum(kept))
        counts = [side.counts() for side in sides]
        has_bytes = options.byte_fallback and not inherited
        if (every_piece or has_bytes) and isinstance(splitter, Subwords):
            pieces = {*splitter.scores(), *(splitter.byte_pieces() if has_bytes else ())}
            for words, *_ in counts:
                words.update(pieces - words.keys())
        if inherited:
            vocabularies = _extended(options, inherited, counts) if extend else inherited.vocabularies
        else:
            vocabularies = _built(options, given, as_words, counts)
        statistics.unknown = [side.finish(own) for side, own in zip(sides, vocabularies, strict=True)]
    tokenizer_files = Tokenizers.of(splitter, vocabularies).files()
    digests, held_out = (_write_all(folder, own) for own in (tokenizer_files, selection.held_out_files()))
    types, widths = list(map(id_type, vocabularies)), list(map(len, vocabularies))
    described = [found.describe(options.clean) for found in findings]
    manifest = TextInfo(
        fingerprint,
        recipe,
        digests,
        types,
        widths,
        kept,
        statistics,
        report=[line for report, _ in described for line in report],
        warnings=[line for _, warnings in described for line in warnings],
        dropped=selection.write_dropped(folder),
        held_out_files=held_out,
        has_paragraphs=any(found.has_paragraphs for found in findings),
        languages=[list(text.languages) for text in texts],
    )
    manifest.write(folder)
    return manifest


def _write_all(folder: Path, files: Mapping[str, bytes]) -> dict[str, str]:
    """Returns their digests."""
    for name, content in files.items():
        write_file(folder / name, content)
    return {name: digest_of(content) for name, content in files.items()}


def _lacks(inherited: Tokenizers | None, options: CorpusOptions) -> Lacks:
    """A vocabulary that is built from the text has all of its characters, and one of whole words cannot be asked."""
    if inherited and inherited.takes_raw_text:
        # Our vocabularies lack a character that has only come within longer subwords.
        return [side.splitter.lacks if isinstance(side.splitter, Subwords) else side.lacks for side in inherited]
    if options.subwords.subword_model and not inherited:
        return [Subwords.read(options.subwords.subword_model).lacks] * 2
    return [lambda _: False] * 2


def _given(options: CorpusOptions) -> _Given:
    sides = (options.source_vocab, options.target_vocab), options.factors.vocabulary_files, options.factors.files
    paths = [[words, *(factors or [None] * len(files))] for words, factors, files in zip(*sides, strict=True)]
    return [[Vocabulary.read(path) if path else None for path in side] for side in paths]


def _splitter(options: CorpusOptions, inherited: Tokenizers | None, extend: bool, lines: Iterator[str]) -> Splitter:
    """Of the target, and of the source too unless the model is pretrained."""
    if inherited:
        own = inherited.target.splitter
        return own.extended(lines, options.num_words[1]) if extend and isinstance(own, Subwords) else own
    subwords = options.subwords
    if subwords.subword_model:
        return Subwords.read(subwords.subword_model)
    if not subwords.subword:
        return Pretokenized()
    logger.info("Learning up to %d %s subwords.", subwords.subword_vocab_size, subwords.subword)
    return Subwords.learn(lines, subwords.subword, subwords.subword_vocab_size, options.byte_fallback)


def _sample(texts: Sequence[ParallelText], selection: Selection, seed: int) -> Iterator[str]:
    lines = sum(text.fingerprint.lines for text in texts) - selection.left_out
    chosen = set(random.Random(seed).sample(range(lines), min(lines, SUBWORD_SAMPLE_PAIRS)))
    for index, row in enumerate(itertools.chain.from_iterable(map(selection.rows, range(len(texts))))):
        if index in chosen:
            yield from filter(None, row[:2])


def _built(
    options: CorpusOptions, given: _Given, as_words: list[list[bool]], counts: _Counts
) -> list[list[Vocabulary]]:
    def built(own: collections.Counter[str], side: int) -> Vocabulary:
        limits = options.num_words[side], options.word_min_count[side], options.pad_vocab_to_multiple_of
        return Vocabulary.from_counts(own, *limits)

    if options.shared_vocab:
        words = [given[0][0] or given[1][0] or built(counts[0][0] + counts[1][0], 0)] * 2
    else:
        words = [given[side][0] or built(counts[side][0], side) for side in (0, 1)]
    return [
        [words[side]]
        + [
            own or (words[side] if is_as_words else built(own_counts, side))
            for own, is_as_words, own_counts in zip(given[side][1:], as_words[side], counts[side][1:], strict=False)
        ]
        for side in (0, 1)
    ]


def _extended(options: CorpusOptions, inherited: Tokenizers, counts: _Counts) -> list[list[Vocabulary]]:
    """Vocabularies that were the same stay the same."""
    together = collections.defaultdict[tuple[str, ...], collections.Counter[str]](collections.Counter)
    for vocabularies, side_counts in zip(inherited.vocabularies, counts, strict=True):
        for vocabulary, own in zip(vocabularies, side_counts, strict=True):
            together[vocabulary.tokens].update(own)
    grown: dict[tuple[str, ...], Vocabulary] = {}
    for side, vocabularies in enumerate(inherited.vocabularies):
        limits = options.num_words[side], options.word_min_count[side], options.pad_vocab_to_multiple_of
        for old in (one for one in vocabularies if one.tokens not in grown):
            grown[old.tokens] = old.extended(together[old.tokens], *limits)
    return [[grown[one.tokens] for one in side] for side in inherited.vocabularies]
