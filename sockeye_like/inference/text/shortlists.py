"""Lexicons, in Sockeye's file format: for each source token its likeliest translations, or a list of blocked tokens."""

import collections
import heapq
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sockeye_like.core.errors import UserError
from sockeye_like.data.corpus import Integers, ParallelCorpus
from sockeye_like.data.text.word_alignment import WordAligner
from sockeye_like.storage.files import replacing
from sockeye_like.storage.lines import is_blank, read_entry_lines, split_tokens
from sockeye_like.tokenizers.tokenizer import Tokenizers

logger = logging.getLogger(__name__)

_SHOWN = 5
#: A link joins a source and a target token of one pair. Past so many, a pair is kept only for a rare source token.
_ENOUGH_LINKS, _ENOUGH_EXAMPLES = 30_000_000, 20
_LEAST_PROBABILITY = 1e-4


@dataclass(frozen=True)
class Lexicon:
    #: Target ids. A shortlist is (source tokens, k), likeliest first and padded with 0. A blocklist has one axis.
    table: Integers
    tokenizers: Tokenizers

    @property
    def is_blocklist(self) -> bool:
        return self.table.ndim == 1

    @property
    def blocked(self) -> list[int]:
        special = self.tokenizers.target.special
        return [index for index in self.table.tolist() if index not in special] if self.is_blocklist else []

    def allowed(self, source: Sequence[int]) -> NDArray[np.bool_]:
        """Whether each target token may be used. The row of the source's end symbol counts for every line."""
        allowed = np.full(len(self.tokenizers.target.vocabulary), self.is_blocklist)
        listed = self.table if self.is_blocklist else self.table[[*source, self.tokenizers.source.special.end]]
        allowed[listed] = not self.is_blocklist
        allowed[list(self.tokenizers.target.special)] = True
        return allowed

    def write(self, path: str) -> None:
        try:
            with replacing(Path(path)) as file:
                np.save(file, self.table.astype("<i4"))
        except OSError as error:
            raise UserError(f"--output: cannot write {path}: {error.strerror}.") from error

    def write_vocabulary_map(self, folder: Path) -> None:
        """Write the shortlist as CTranslate2 reads it. The line without a source token is for every input."""
        source, target = (side.vocabulary for side in self.tokenizers)
        with (folder / "vmap.txt").open("w", encoding="utf-8", newline="\n") as file:
            for index, (token, row) in enumerate(zip(source.tokens, self.table.tolist(), strict=True)):
                key, ids = ("", [*row, *target.special]) if index == source.special.end else (token, row)
                if " " not in key and "\t" not in key:
                    file.write(f"{key}\t{' '.join(target.decode(dict.fromkeys(ids)))}\n")

    @classmethod
    def read(cls, path: str, tokenizers: Tokenizers, top_k: int | None = None) -> "Lexicon":
        try:
            table = np.lib.format.open_memmap(path, "r")
        except OSError as error:
            raise UserError(f"Cannot read the lexicon {path}: {error.strerror}.") from error
        except Exception as error:
            # NumPy parses the header as Python, which fails in many ways.
            raise UserError(f"{path} is no lexicon, or is damaged. Make one with lexicon create.") from error
        sources, targets = (len(side.vocabulary) for side in tokenizers)
        if table.dtype.kind not in "iu" or table.ndim not in (1, 2):
            raise UserError(f"{path} is an array, but no lexicon. Make one with lexicon create.")
        if (table.ndim == 2 and len(table) != sources) or (table < 0).any() or (table >= targets).any():
            raise UserError(f"The lexicon {path} was made for other vocabularies. Make one for this model.")
        if table.ndim == 2 and top_k and top_k > table.shape[1]:
            logger.info("%s has only %d translations for each token.", path, table.shape[1])
        return cls(np.array(table[:, :top_k] if table.ndim == 2 else table, np.int32), tokenizers)

    @classmethod
    def of_aligner_table(cls, path: str, encoding: str, tokenizers: Tokenizers, k: int) -> "Lexicon":
        source, target = (side.vocabulary for side in tokenizers)
        best, count, unknown = collections.defaultdict[int, list[tuple[float, int, int]]](list), 0, 0
        for count, (word, translation, score) in enumerate(_aligner_entries(path, encoding), 1):
            (row,), (index,) = source.encode([word]), target.encode([translation])
            if row == source.special.unknown or index == target.special.unknown:
                unknown += 1
            else:
                # Of two that are as likely, the earlier stays.
                (heapq.heappush if len(best[row]) < k else heapq.heappushpop)(best[row], (score, -count, index))
        if not best:
            raise UserError(f"No entry of {path} is in the model's vocabularies. Align text with the model's tokens.")
        logger.info("Read %s entries. %s have a token that the model lacks.", f"{count:,}", f"{unknown:,}")
        table = np.zeros((len(source), k), np.int32)
        for row, entries in best.items():
            table[row, : len(entries)] = [index for *_, index in sorted(entries, reverse=True)]
        return cls(table, tokenizers)

    @classmethod
    def blocking(cls, path: str, encoding: str, tokenizers: Tokenizers) -> "Lexicon":
        target = tokenizers.target.vocabulary
        tokens = dict.fromkeys(token for line in read_entry_lines(path, encoding) for token in split_tokens(line))
        ids = sorted(set(target.encode(tokens)) - set(target.special))
        if not ids:
            raise UserError(f"No token of {path} is in the model's target vocabulary, so nothing would be blocked.")
        if lacking := target.lacking(tokens):
            message = "%d tokens of %s are not in the model's target vocabulary, and are not blocked, such as: %s"
            logger.warning(message, len(lacking), path, " ".join(lacking[:_SHOWN]))
        return cls(np.array(ids, np.int32), tokenizers)


def learn_lexicon(chunks: Iterable[ParallelCorpus], tokenizers: Tokenizers, k: int) -> Lexicon:
    """Each token may also be copied. The commonest target tokens go with the end symbol, and so with every line."""
    source, target = (side.vocabulary for side in tokenizers)
    pairs, frequencies = _sample(chunks, len(source), len(target))
    if not pairs:
        raise UserError("The text has no pair within the model's length limit.")
    words, translations, probabilities = WordAligner.learn(pairs, source.special.end, len(target)).entries()
    is_likely = (probabilities >= _LEAST_PROBABILITY) & (words != source.special.end)
    common = np.flatnonzero(frequencies)
    rows = np.concatenate((np.arange(len(source)), words[is_likely], np.full(len(common), source.special.end)))
    copies = np.array(target.encode(source.tokens))
    is_likely_other = translations[is_likely] != copies[words[is_likely]]
    ids = np.concatenate((copies, translations[is_likely], common))
    ranks = np.concatenate((np.full(len(source), 2.0), probabilities[is_likely] * is_likely_other, frequencies[common]))
    kept = np.flatnonzero((ranks > 0) & (ids != target.special.unknown))
    kept = kept[np.lexsort((-ranks[kept], rows[kept]))]
    rows, ids = rows[kept], ids[kept]
    columns = np.arange(len(rows)) - rows.searchsorted(rows)
    table = np.zeros((len(source), k), np.int32)
    table[rows[columns < k], columns[columns < k]] = ids[columns < k]
    return Lexicon(table, tokenizers)


def _aligner_entries(path: str, encoding: str) -> Iterator[tuple[str, str, float]]:
    for number, line in enumerate(read_entry_lines(path, encoding), 1):
        if is_blank(line):
            continue
        try:
            # fast_align keeps a no-break space within a token.
            word, translation, score = filter(None, line.replace("\t", " ").split(" "))
            if math.isnan(float(score)):
                raise ValueError(score)
        except ValueError:
            raise UserError(
                f"{path}, line {number}: expected a source token, a target token and a log-probability, as fast_align "
                "writes them with -p."
            ) from None
        yield word, translation, float(score)


def _sample(
    chunks: Iterable[ParallelCorpus], source_size: int, target_size: int
) -> tuple[list[tuple[Integers, Integers]], Integers]:
    """The pairs to align, and the counts of the target tokens of all pairs."""
    examples, frequencies = np.zeros(source_size, np.int64), np.zeros(target_size, np.int64)
    pairs, links, total = [], 0, 0
    for chunk in chunks:
        total += len(chunk)
        frequencies += np.bincount(chunk.target.ids[:, 0], minlength=target_size)
        for row in range(len(chunk)):
            source = chunk.source.words(row)
            if links < _ENOUGH_LINKS or examples[source].min() < _ENOUGH_EXAMPLES:
                target = chunk.target.words(row)
                examples[source] += 1
                links += len(source) * len(target)
                # A view would keep its whole chunk in memory.
                pairs.append((source.copy(), target.copy()))
    logger.info("Aligning %s of %s pairs.", f"{len(pairs):,}", f"{total:,}")
    return pairs, frequencies
