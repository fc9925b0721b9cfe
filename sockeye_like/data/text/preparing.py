"""Writing a prepared corpus. The text is streamed: memory grows with its distinct tokens, not with its length."""

import collections
import itertools
import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tqdm import tqdm

from sockeye_like.config.data import SubwordOptions
from sockeye_like.config.options import plain_values
from sockeye_like.config.text import SIDES, CorpusOptions
from sockeye_like.core.errors import UserError
from sockeye_like.data.prepared_folder import clear, digest_of
from sockeye_like.data.text.encoding import split_rows
from sockeye_like.data.text.parallel_text import ParallelText, fingerprint_of, training_texts
from sockeye_like.data.text.prepared import Manifest
from sockeye_like.data.text.side_writer import SideWriter, id_type
from sockeye_like.data.text.splitters import Pretokenized, Splitter, Subwords
from sockeye_like.data.text.statistics import Statistics
from sockeye_like.data.text.tokenizers import RowSplitter, Tokenizers
from sockeye_like.data.text.vocabulary import Vocabulary
from sockeye_like.runtime.files import write_file

logger = logging.getLogger(__name__)

SUBWORD_SAMPLE_PAIRS = 250_000

#: For each side: of the words, then of each factor
_Given = Sequence[Sequence[Vocabulary | None]]
_Counts = Sequence[Sequence[collections.Counter[str]]]


def recipe_of(options: CorpusOptions, inherited: Tokenizers | None = None, extend: bool = False) -> dict[str, Any]:
    """The settings that shape a prepared corpus, with given files by content. Reading them checks them."""
    recipe = plain_values(options)
    for name in ("source", "target", "source_factors", "target_factors", "encoding"):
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


def prepare_corpus(
    texts: Sequence[ParallelText],
    options: CorpusOptions,
    folder: Path,
    *,
    inherited: Tokenizers | None = None,
    extend: bool = False,
    every_piece: bool = False,
    factors_share_embedding: Sequence[Sequence[bool]] | None = None,
    seed: int = 13,
    processes: int = 1,
    show_progress: bool = False,
) -> Manifest:
    """`inherited` tokenizers take the place of the options' own. With `extend`, their vocabularies gain unseen tokens.

    With `every_piece`, they also hold the subwords that only sampling gives. A factor that shares the words'
    embeddings gets the words' vocabulary.
    """
    # Whatever can be refused is read before an earlier corpus in the folder goes.
    recipe, fingerprint = recipe_of(options, inherited, extend), fingerprint_of(texts)
    given = _given(options)
    as_words = [options.factors.use_word_vocabulary(side) for side in (0, 1)]
    for own, shared in zip(as_words, factors_share_embedding or (), strict=False):
        own[:] = map(any, zip(own, shared, strict=True))
    splitter = inherited.target.splitter if inherited else _splitter(texts, options.subwords, seed)
    splitters = [inherited.source.splitter if inherited else splitter, splitter]
    rows = RowSplitter(splitters, list(map(len, as_words)), bool(options.language_tag))
    clear(folder)
    statistics, kept = (
        Statistics([options.max_seq_len[0] if texts[0].source else 0, options.max_seq_len[1]]),
        list[int](),
    )
    with ExitStack() as files:
        sides = [SideWriter(folder, name, len(own), files) for name, own in zip(SIDES, rows.columns, strict=True)]
        hidden, lines = None if show_progress else True, sum(text.fingerprint.lines for text in texts)
        bar = files.enter_context(tqdm(desc="Encoding", total=lines, unit=" lines", disable=hidden))
        for text in texts:
            for chunk in split_rows(text.rows(), rows, processes):
                keep = statistics.admit(chunk[0][0].lengths, chunk[1][0].lengths)
                for side, columns in zip(sides, chunk, strict=True):
                    side.add(columns, keep)
                bar.update(len(keep))
            statistics.require_pairs(text.name, more_than=sum(kept))
            kept.append(statistics.kept - sum(kept))
        counts = [side.counts() for side in sides]
        if every_piece and isinstance(splitter, Subwords):
            for words, *_ in counts:
                words.update(splitter.scores().keys() - words.keys())
        if inherited:
            vocabularies = _extended(options, inherited, counts) if extend else inherited.vocabularies
        else:
            vocabularies = _built(options, given, as_words, counts)
        statistics.unknown = [side.finish(own) for side, own in zip(sides, vocabularies, strict=True)]
    tokenizer_files = Tokenizers.of(splitter, vocabularies).files()
    for name, content in tokenizer_files.items():
        write_file(folder / name, content)
    digests = {name: digest_of(content) for name, content in tokenizer_files.items()}
    types, widths = list(map(id_type, vocabularies)), list(map(len, vocabularies))
    manifest = Manifest(fingerprint, recipe, digests, types, widths, kept, statistics)
    manifest.write(folder)
    return manifest


def prepare_and_report(
    options: CorpusOptions,
    folder: Path,
    inherited: Tokenizers | None,
    extend: bool,
    seed: int,
    processes: int,
    quiet: bool,
) -> tuple[list[str], list[str]]:
    """For the prepare_data command. Returns a summary and warnings."""
    texts = training_texts(options)
    logger.info("Reading %s.", ", ".join(text.name for text in texts))
    manifest = prepare_corpus(
        texts, options, folder, inherited=inherited, extend=extend, seed=seed, processes=processes,
        show_progress=not quiet,
    )  # fmt: skip
    warnings = manifest.statistics.warnings("Training data") + manifest.read_tokenizers(folder, inherited).warnings()
    return manifest.statistics.summary("Training data"), warnings


def _given(options: CorpusOptions) -> _Given:
    sides = (options.source_vocab, options.target_vocab), options.factors.vocabulary_files, options.factors.files
    paths = [[words, *(factors or [None] * len(files))] for words, factors, files in zip(*sides, strict=True)]
    return [[Vocabulary.read(path) if path else None for path in side] for side in paths]


def _splitter(texts: Sequence[ParallelText], options: SubwordOptions, seed: int) -> Splitter:
    if options.subword_model:
        return Subwords.read(options.subword_model)
    if not options.subword:
        return Pretokenized()
    logger.info("Learning up to %d %s subwords.", options.subword_vocab_size, options.subword)
    return Subwords.learn(_sample(texts, seed), options.subword, options.subword_vocab_size)


def _sample(texts: Sequence[ParallelText], seed: int) -> Iterator[str]:
    lines = sum(text.fingerprint.lines for text in texts)
    chosen = set(random.Random(seed).sample(range(lines), min(lines, SUBWORD_SAMPLE_PAIRS)))
    for index, row in enumerate(itertools.chain.from_iterable(text.rows() for text in texts)):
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
