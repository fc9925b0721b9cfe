"""Writing a prepared corpus. The text is streamed: memory grows with its distinct tokens, not with its length."""

import collections
import logging
import random
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from sockeye_like.config.data import CorpusOptions
from sockeye_like.config.options import plain_values
from sockeye_like.data.codec import Codec
from sockeye_like.data.prepared import SIDES, Manifest
from sockeye_like.data.prepared_folder import LENGTH_TYPE, START_TYPE, clear, digest_of
from sockeye_like.data.splitting import SplitLines, numbering, split_pairs
from sockeye_like.data.statistics import Statistics
from sockeye_like.data.text import ParallelText
from sockeye_like.data.tokenizers import Pretokenized, Subwords, Tokenizer
from sockeye_like.data.vocabulary import UNK, Vocabulary
from sockeye_like.errors import UserError
from sockeye_like.files import sync, write_file

logger = logging.getLogger(__name__)

SUBWORD_SAMPLE_PAIRS = 250_000
_BLOCK_TOKENS = 4_000_000


def recipe_of(options: CorpusOptions) -> dict[str, Any]:
    """The settings that shape a prepared corpus, with given files by content. Reading them checks them."""
    recipe = plain_values(options, CorpusOptions) | {"shared_vocab": options.shares_vocabulary()}
    del recipe["source"], recipe["target"]
    for name in ("source_vocab", "target_vocab"):
        if path := getattr(options, name):
            recipe[name] = digest_of(Vocabulary.read(path).to_json())
    if options.subword_model:
        recipe["subword_model"] = digest_of(Subwords.read(options.subword_model).model)
    if recipe["shared_vocab"] and len({recipe["source_vocab"], recipe["target_vocab"]} - {None}) > 1:
        raise UserError(
            f"{options.source_vocab} and {options.target_vocab} differ, but the vocabulary is shared. Give one file, "
            "or leave out --shared-vocab and train with --weight-tying-type trg_softmax."
        )
    return recipe


def prepare_corpus(
    text: ParallelText,
    options: CorpusOptions,
    folder: Path,
    *,
    seed: int = 13,
    processes: int = 1,
    show_progress: bool = False,
) -> Manifest:
    # Whatever can be refused is read before an earlier corpus in the folder goes.
    recipe, fingerprint = recipe_of(options), text.fingerprint
    given = [Vocabulary.read(path) if path else None for path in (options.source_vocab, options.target_vocab)]
    tokenizer = _tokenizer(text, options, seed)
    clear(folder)
    statistics = Statistics(list(options.max_seq_len))
    with ExitStack() as files:
        sides = [_SideWriter(folder, name, files) for name in SIDES]
        hidden = None if show_progress else True
        bar = files.enter_context(tqdm(desc="Encoding", total=fingerprint.lines, unit=" lines", disable=hidden))
        for chunk in split_pairs(text.pairs(), tokenizer, processes):
            keep = statistics.admit(chunk[0].lengths, chunk[1].lengths)
            for side, lines in zip(sides, chunk, strict=True):
                side.add(lines, keep)
            bar.update(len(keep))
        statistics.require_pairs(f"{text.source} and {text.target}")
        vocabularies = _vocabularies(options, given, sides)
        statistics.unknown = [side.finish(vocabulary) for side, vocabulary in zip(sides, vocabularies, strict=True)]
    codec_files = Codec(tokenizer, *vocabularies).files()
    for name, content in codec_files.items():
        write_file(folder / name, content)
    digests = {name: digest_of(content) for name, content in codec_files.items()}
    manifest = Manifest(str(fingerprint), recipe, digests, list(map(_id_type, vocabularies)), [1, 1], statistics)
    manifest.write(folder)
    return manifest


def _tokenizer(text: ParallelText, options: CorpusOptions, seed: int) -> Tokenizer:
    if options.subword_model:
        return Subwords.read(options.subword_model)
    if not options.subword:
        return Pretokenized()
    logger.info("Learning up to %d %s subwords.", options.subword_vocab_size, options.subword)
    return Subwords.learn(_sample(text, seed), options.subword, options.subword_vocab_size)


def _sample(text: ParallelText, seed: int) -> Iterator[str]:
    lines = text.fingerprint.lines
    chosen = set(random.Random(seed).sample(range(lines), min(lines, SUBWORD_SAMPLE_PAIRS)))
    for index, pair in enumerate(text.pairs()):
        if index in chosen:
            yield from pair


def _vocabularies(
    options: CorpusOptions, given: list[Vocabulary | None], sides: list["_SideWriter"]
) -> tuple[Vocabulary, Vocabulary]:
    def built(counts: collections.Counter[str], side: int) -> Vocabulary:
        limits = options.num_words[side], options.word_min_count[side], options.pad_vocab_to_multiple_of
        return Vocabulary.from_counts(counts, *limits)

    if options.shares_vocabulary():
        shared = given[0] or given[1] or built(sides[0].counts() + sides[1].counts(), 0)
        return shared, shared
    return given[0] or built(sides[0].counts(), 0), given[1] or built(sides[1].counts(), 1)


def _id_type(vocabulary: Vocabulary) -> str:
    return "<u2" if len(vocabulary) <= 2**16 else "<i4"


class _SideWriter:
    """Writes tokens under numbers of first appearance, and swaps those for ids once the vocabulary is known."""

    def __init__(self, folder: Path, name: str, files: ExitStack) -> None:
        self._numbers_path = folder / f"{name}.numbers"
        files.callback(self._numbers_path.unlink, missing_ok=True)
        self._starts, self._lengths, self._ids, self._numbers = (
            files.enter_context((folder / f"{name}.{array}").open("w+b"))
            for array in ("starts", "lengths", "ids", "numbers")
        )
        self._number_of = numbering()
        self._counts = np.zeros(0, np.int64)
        self._written = 0

    def add(self, lines: SplitLines, keep: np.ndarray) -> None:
        number_of_type = np.fromiter(map(self._number_of.__getitem__, lines.types), np.int32, len(lines.types))
        if len(self._counts) < len(self._number_of):
            self._counts = np.pad(self._counts, (0, len(self._number_of)))
        # Dropped pairs count towards the vocabulary, as they do in Sockeye.
        self._counts[number_of_type] += np.bincount(lines.numbers, minlength=len(lines.types))
        lengths = lines.lengths[keep]
        self._numbers.write(number_of_type[lines.numbers[np.repeat(keep, lines.lengths)]].tobytes())
        self._starts.write((self._written + np.cumsum(lengths) - lengths).astype(START_TYPE).tobytes())
        self._lengths.write(lengths.astype(LENGTH_TYPE).tobytes())
        self._written += int(lengths.sum())

    def counts(self) -> collections.Counter[str]:
        return collections.Counter(dict(zip(self._number_of, self._counts.tolist(), strict=False)))

    def finish(self, vocabulary: Vocabulary) -> int:
        """Returns how many tokens are unknown."""
        id_of = np.array(vocabulary.encode(self._number_of), _id_type(vocabulary))
        unknown = 0
        self._numbers.seek(0)
        while block := self._numbers.read(4 * _BLOCK_TOKENS):
            ids = id_of[np.frombuffer(block, np.int32)]
            unknown += int((ids == UNK).sum())
            self._ids.write(ids.tobytes())
        for file in (self._ids, self._starts, self._lengths):
            sync(file)
        return unknown
