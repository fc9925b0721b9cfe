"""Writing a prepared corpus. The text is streamed: memory grows only with its distinct tokens."""

import collections
import itertools
import logging
import random
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from sockeye_like.config.options import plain_values
from sockeye_like.core.errors import UserError
from sockeye_like.data.prepared_folder import clear
from sockeye_like.data.text.augmentation import Augmenter
from sockeye_like.data.text.encoding import SideWriter, SplitChunk, id_type, split_rows
from sockeye_like.data.text.inspection import CLEANING_RULES, Lacks, inspect
from sockeye_like.data.text.language_id import can_identify_languages
from sockeye_like.data.text.options import CorpusOptions
from sockeye_like.data.text.parallel_text import ParallelText, Row, fingerprint_of
from sockeye_like.data.text.prepared import Statistics, TextInfo
from sockeye_like.data.text.selection import Selection
from sockeye_like.data.text.term_examples import TermAnnotator
from sockeye_like.data.text.tokenization import Form, forms_of
from sockeye_like.storage.checksums import digest_of, digests_of
from sockeye_like.storage.files import nearest_existing, write_file
from sockeye_like.tokenizers.options import SIDES
from sockeye_like.tokenizers.prompts import MESSAGES
from sockeye_like.tokenizers.splitters import Pretokenized, Splitter, Subwords
from sockeye_like.tokenizers.tokenizer import REJECTED, RowSplitter, Tokenizers
from sockeye_like.tokenizers.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

SUBWORD_SAMPLE_PAIRS = 250_000
_SPLIT_ONCE = "Give the raw text or, for a new model, --subword none."
#: These say where the text is, and its fingerprint stands for them.
_INPUT_SETTINGS = ("source", "target", "corpus", "columns", "source_factors", "target_factors", "encoding")

#: For each side: of the words, then of each factor
_Given = Sequence[Sequence[Vocabulary | None]]
_Counts = Sequence[Sequence[collections.Counter[str]]]


def settings_of(options: CorpusOptions) -> dict[str, Any]:
    """The settings that shape a prepared corpus, with a digest in place of each given file. Reading one checks it."""
    values = {name: value for name, value in plain_values(options).items() if name not in _INPUT_SETTINGS}
    values["subword"] = options.subwords.learned
    for side, vocabularies in zip(SIDES, _given(options), strict=True):
        words, *factors = (vocabulary and digest_of(vocabulary.to_json()) for vocabulary in vocabularies)
        values |= {f"{side}_vocab": words, f"{side}_factor_vocabs": list(filter(None, factors))}
    if options.subwords.subword_model:
        values["subword_model"] = digest_of(Subwords.read(options.subwords.subword_model).model)
    if values["shared_vocab"] and len({values["source_vocab"], values["target_vocab"]} - {None}) > 1:
        raise UserError(
            f"{options.source_vocab} and {options.target_vocab} differ, but the vocabulary is shared. Give one file, "
            "or leave out --shared-vocab and train with --weight-tying-type trg_softmax."
        )
    return values


def recipe_of(
    texts: Sequence[ParallelText],
    options: CorpusOptions,
    validation: ParallelText | None,
    inherited: Tokenizers | None,
    extend: bool | None,
    rules: int = CLEANING_RULES,
) -> dict[str, Any]:
    """All that a prepared corpus depends on, beside its text."""
    return settings_of(options) | {
        "cleaning": _cleaning(texts, validation) if options.clean else None,
        "cleaning_rules": rules,
        "inherited": digest_of(inherited.files().values()) if inherited else None,
        "extended": bool(inherited and inherited.may_lack_characters) if extend is None else extend,
        "pretrained": inherited.signature if inherited else None,
        "fields": list(texts[0].fields),
    }


def prepare_corpus(
    texts: Sequence[ParallelText],
    options: CorpusOptions,
    folder: Path,
    *,
    validation: ParallelText | None = None,
    inherited: Tokenizers | None = None,
    extend: bool | None = False,
    kept_characters: Container[str] | None = None,
    subwords: Subwords | None = None,
    cleaning_rules: int = CLEANING_RULES,
    every_piece: bool = False,
    factors_share_embedding: Sequence[Sequence[bool]] | None = None,
    seed: int = 13,
    processes: int = 1,
    show_progress: bool = False,
) -> TextInfo:
    """`inherited` tokenizers take the place of the options' own. With `extend`, their vocabularies gain unseen tokens.

    With `every_piece`, they also hold the subwords that only sampling gives. A factor that shares the words'
    embeddings gets the words' vocabulary. `subwords` were learned or extended before, and are taken as they are, as
    are the `kept_characters` of a pretrained tokenizer. An `extend` of None is the default: only what is lacking.
    """
    # Whatever can be refused is read before an earlier corpus in the folder goes.
    recipe = recipe_of(texts, options, validation, inherited, extend, cleaning_rules)
    fingerprint = fingerprint_of(texts)
    given, is_asked, extend = _given(options), bool(extend), bool(recipe["extended"])
    if inherited and extend:
        inherited = inherited.keeping(kept_characters)
    as_words = [options.factors.use_word_vocabulary(side) for side in (0, 1)]
    for flags, shared in zip(as_words, factors_share_embedding or (), strict=False):
        flags[:] = map(any, zip(flags, shared, strict=True))
    lacks = _lacks(None if extend else inherited, options)
    findings = inspect(texts, validation, lacks, options.clean, nearest_existing(folder), processes, cleaning_rules)
    selection = Selection(findings, options.clean, options.validation_size)
    splitter = subwords or _splitter(options, inherited, extend, _sample(texts, selection, seed))
    has_no_terms = isinstance(splitter, Pretokenized) or MESSAGES in texts[0].fields
    if has_no_terms and options.term_augmentation and options.given("term_augmentation"):
        # It is not refused, since the args.yaml of a preset's run on such text has it too.
        logger.warning(
            "--term-augmentation: no effect, since it is for raw text, and not for tokenized text or conversations."
        )
    splitters = [inherited.source.splitter if inherited and inherited.signature else splitter, splitter]
    rows = RowSplitter(splitters, list(map(len, as_words)), bool(options.language_tag), bool(options.preference_loss))
    clear(folder)
    with ExitStack() as files:
        writers = [SideWriter(folder, name, len(side), files) for name, side in zip(SIDES, rows.columns, strict=True)]
        writers += [SideWriter(folder, REJECTED, 1, files)] if rows.has_rejected else []
        statistics, kept = _encode(texts, selection, options, rows, writers, seed, processes, show_progress)
        if rows.has_rejected and not statistics.rejected_tokens:
            raise UserError(f"--preference-loss: no row has a {REJECTED} translation that differs from its target.")
        counts = [writer.counts() for writer in writers[:2]]
        for writer in writers[2:]:
            counts[1][0].update(writer.counts()[0])
        has_bytes = options.byte_fallback and not inherited
        if (every_piece or has_bytes) and isinstance(splitter, Subwords):
            pieces = {*splitter.scores(), *(splitter.byte_pieces() if has_bytes else ())}
            for words, *_ in counts:
                words.update(pieces - words.keys())
        if inherited:
            vocabularies = _extended(options, inherited, counts, is_asked) if extend else inherited.vocabularies
        else:
            vocabularies = _built(options, given, as_words, counts)
        statistics.unknown = list(map(SideWriter.finish, writers, [*vocabularies, vocabularies[1]]))[:2]
    described = [found.describe(options.clean) for found in findings]
    warnings = [line for _, lines in described for line in lines]
    for text in texts:
        if not isinstance(splitter, Pretokenized) and Form.SUBWORDS in forms_of([text]):
            warnings.append(f"{text.name} is already {Form.SUBWORDS.value}, and is split again. {_SPLIT_ONCE}")
    info = TextInfo(
        text=fingerprint,
        recipe=recipe,
        codec_files=_write_all(folder, Tokenizers.of(splitter, vocabularies).files()),
        id_types=list(map(id_type, vocabularies)),
        factors=list(map(len, vocabularies)),
        corpora=kept,
        statistics=statistics,
        report=[line for report, _ in described for line in report],
        warnings=warnings,
        held_out_files=_write_all(folder, selection.held_out_files()),
        dropped=selection.write_dropped(folder),
        has_paragraphs=any(found.has_paragraphs for found in findings),
        languages=[list(text.languages) for text in texts],
    )
    info.write(folder)
    return info


def _encode(
    texts: Sequence[ParallelText],
    selection: Selection,
    options: CorpusOptions,
    splitter: RowSplitter,
    writers: Sequence[SideWriter],
    seed: int,
    processes: int,
    show_progress: bool,
) -> tuple[Statistics, list[int]]:
    """Writes the selected rows and their variants. Returns their statistics, and how many each text has given."""

    def add(chunk: SplitChunk, keep: NDArray[np.bool_]) -> None:
        for writer, columns in zip(writers, chunk, strict=True):
            writer.add(columns, keep)

    def add_variants(rows: Iterator[Row]) -> int:
        before = statistics.variants
        # A rejected translation may not be one for the variant.
        rows = ((*row[:-1], "") for row in rows) if splitter.has_rejected else rows
        for chunk in split_rows(rows, splitter, processes):
            add(chunk, statistics.admit_variants(chunk[0][0].lengths, chunk[1][0].lengths))
        return statistics.variants - before

    def whole_rows(number: int) -> Iterator[Row]:
        return filter(texts[number].is_whole, selection.rows(number))

    is_raw = not isinstance(splitter.splitters[0], Pretokenized)
    statistics = Statistics([options.max_seq_len[0] if texts[0].source else 0, options.max_seq_len[1]])
    kept: list[int] = []
    with tqdm(desc="Encoding", total=selection.size, unit=" lines", disable=not show_progress or None) as bar:
        for number, text in enumerate(texts):
            lines = selection.lines(number)
            for chunk in split_rows(selection.rows(number), splitter, processes):
                chunk_lines = np.fromiter(lines, np.int64, len(chunk[1][0].lengths))
                add(chunk, statistics.admit([side[0].lengths for side in chunk], chunk_lines))
                bar.update(len(chunk_lines))
            statistics.require_pairs(text.name, more_than=sum(kept))
            if options.text_augmentation:
                augmenter = Augmenter(whole_rows(number), splitter.is_tagged, seed + number)
                add_variants(augmenter.variants(whole_rows(number), options.text_augmentation))
            if options.term_augmentation and is_raw and MESSAGES not in text.fields:
                annotator = TermAnnotator(whole_rows(number), splitter.is_tagged, seed + number)
                variants = annotator.variants(whole_rows(number), options.term_augmentation, text.fields)
                statistics.with_terms += add_variants(variants)
            kept.append(statistics.kept - sum(kept))
    return statistics, kept


def _cleaning(texts: Sequence[ParallelText], validation: ParallelText | None) -> str:
    """What the result of --clean depends on, beside the training text."""
    languages = ", ".join(" to ".join(code or "any" for code in text.languages) for text in texts)
    check = f"languages {languages}" if can_identify_languages() else "no language check, for lack of the extra data"
    return f"{check}; validation text {validation.fingerprint}" if validation else check


def _write_all(folder: Path, files: Mapping[str, bytes]) -> dict[str, str]:
    """Returns the digest of each file."""
    for name, content in files.items():
        write_file(folder / name, content)
    return digests_of(files)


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
    """The target's splitter, which is also the source's unless the model is pretrained."""
    if inherited:
        old = inherited.target.splitter
        return old.extended(lines, options.num_words[1]) if extend and isinstance(old, Subwords) else old
    subwords = options.subwords
    if subwords.subword_model:
        return Subwords.read(subwords.subword_model)
    if not subwords.learned:
        return Pretokenized()
    logger.info("Learning up to %d %s subwords.", subwords.subword_vocab_size, subwords.learned)
    return Subwords.learn(lines, subwords.learned, subwords.subword_vocab_size, options.byte_fallback)


def _sample(texts: Sequence[ParallelText], selection: Selection, seed: int) -> Iterator[str]:
    chosen = set(random.Random(seed).sample(range(selection.size), min(selection.size, SUBWORD_SAMPLE_PAIRS)))
    for index, row in enumerate(itertools.chain.from_iterable(map(selection.rows, range(len(texts))))):
        if index in chosen:
            yield from filter(None, row[:2])


def _built(
    options: CorpusOptions, given: _Given, as_words: list[list[bool]], counts: _Counts
) -> list[list[Vocabulary]]:
    def built(counter: collections.Counter[str], side: int) -> Vocabulary:
        return Vocabulary.from_counts(counter, *_limits(options, side))

    if options.shared_vocab:
        words = [given[0][0] or given[1][0] or built(counts[0][0] + counts[1][0], 0)] * 2
    else:
        words = [given[side][0] or built(counts[side][0], side) for side in (0, 1)]
    return [
        [words[side]]
        + [
            vocabulary or (words[side] if is_as_words else built(counter, side))
            for vocabulary, is_as_words, counter in zip(given[side][1:], as_words[side], counts[side][1:], strict=False)
        ]
        for side in (0, 1)
    ]


def _extended(options: CorpusOptions, inherited: Tokenizers, counts: _Counts, is_asked: bool) -> list[list[Vocabulary]]:
    """Equal vocabularies are extended alike, by their joint counts. Unless it `is_asked`, none is only padded."""
    joint = collections.defaultdict[tuple[str, ...], collections.Counter[str]](collections.Counter)
    for vocabularies, side_counts in zip(inherited.vocabularies, counts, strict=True):
        for vocabulary, counter in zip(vocabularies, side_counts, strict=True):
            joint[vocabulary.tokens].update(counter)
    grown: dict[tuple[str, ...], Vocabulary] = {}
    for side, vocabularies in enumerate(inherited.vocabularies):
        for old in vocabularies:
            if old.tokens not in grown:
                is_needed = is_asked or old.lacking(joint[old.tokens])
                grown[old.tokens] = old.extended(joint[old.tokens], *_limits(options, side)) if is_needed else old
    return [[grown[old.tokens] for old in side] for side in inherited.vocabularies]


def _limits(options: CorpusOptions, side: int) -> tuple[int, int, int]:
    return options.num_words[side], options.word_min_count[side], options.pad_vocab_to_multiple_of
