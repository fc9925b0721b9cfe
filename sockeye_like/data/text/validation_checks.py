"""Whether the validation text is of the same kind as the training text. If not, every score would mislead."""

import collections
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import regex

from sockeye_like.core.languages import UNSPACED
from sockeye_like.data.alignment import check_alignment
from sockeye_like.data.corpus import Sequences
from sockeye_like.data.text.language_id import can_identify_languages, main_language
from sockeye_like.data.text.parallel_text import ParallelText, Row
from sockeye_like.data.text.prepared import PreparedCorpus
from sockeye_like.data.text.tokenization import Form, form_of
from sockeye_like.tokenizers.options import SIDES
from sockeye_like.tokenizers.prompts import MESSAGES
from sockeye_like.tokenizers.splitters import join_marked_subwords
from sockeye_like.tokenizers.tokenizer import Tokenizer

_ROWS_SAMPLED = 300
#: In a script without spaces, each character counts as a word.
_WORD = regex.compile(rf"(?V1)[{UNSPACED}]|[\w--[{UNSPACED}]]+")
_COMMON_WORDS, _LEAST_COMMON_COUNT = 20, 100
#: A language's commonest words are at least this much as frequent in another text of it, of whatever domain.
_LEAST_OVERLAP = 0.2

Words = list[list[str]]


def validation_warnings(
    text: ParallelText, rows: Sequence[Row], lines: Sequence[int], prepared: PreparedCorpus
) -> Iterator[str]:
    """It goes by the encoded training data, which is all that a prepared corpus has. `lines` number the `rows`."""
    # An answer may have any length.
    if text.source and MESSAGES not in text.fields:
        sources, targets = (np.array([len(row[side]) for row in rows]) for side in (0, 1))
        yield from check_alignment(text.name, sources, targets, lambda row: f"line {lines[row]:,}", SIDES)
    sample = list(filter(text.is_whole, rows[:: len(rows) // _ROWS_SAMPLED + 1]))
    given, sides = [[row[side] for row in sample] for side in (0, 1)], (0, 1) if text.source else (1,)
    ours = [list(map(_words, side)) for side in given]
    # Validation is in the direction of the first corpus.
    chosen = range(0, count := prepared.info.corpora[0], count // _ROWS_SAMPLED + 1)
    encoded = zip((prepared.corpus.source, prepared.corpus.target), prepared.tokenizers, strict=True)
    theirs = [[_words(_decoded(side, row, tokenizer)) for row in chosen] for side, tokenizer in encoded]
    if text.source and _share_of_copies(*ours) > 0.5 > _share_of_copies(*theirs):
        yield f"The validation targets are copies of their sources, unlike those of the training data: {text.name}."
    elif prepared.tokenizers.takes_raw_text and any(form_of(given[side]) is Form.SUBWORDS for side in sides):
        yield f"{text.name} is {Form.SUBWORDS.value}, but the model takes raw text. Join the subwords."
    elif not text.tag_side:
        foreign = [side for side in sides if not _is_same_language(ours[side], theirs[side])]
        if len(foreign) == 2 and all(_is_same_language(ours[side], theirs[1 - side]) for side in sides):
            yield f"The validation source and target seem to be swapped: {text.name}."
            return
        for side in foreign:
            language = can_identify_languages() and main_language(given[side])
            yield (
                f"The validation {SIDES[side]} of {text.name} seems to be in another language than the training data's"
                f"{f' (it looks like {language})' if language else ''}: they share hardly any of their commonest words."
            )


def _decoded(side: Sequences, row: int, tokenizer: Tokenizer) -> str:
    return tokenizer.splitter.join(tokenizer.vocabulary.decode(side.words(row).tolist()))


def _words(line: str) -> list[str]:
    words: list[str] = _WORD.findall(join_marked_subwords(line).casefold())
    return words


def _share_of_copies(sources: Words, targets: Words) -> float:
    return sum(source == target for source, target in zip(sources, targets, strict=True)) / max(1, len(sources))


def _is_same_language(first: Words, second: Words) -> bool:
    """Where a text is too short to have common words, or is a list of terms, the answer is yes."""
    counts = [collections.Counter(itertools.chain.from_iterable(lines)) for lines in (first, second)]
    if min(sum(count for _, count in side.most_common(_COMMON_WORDS)) for side in counts) < _LEAST_COMMON_COUNT:
        return True

    def overlap(here: collections.Counter[str], there: collections.Counter[str]) -> float:
        shares = [
            (count / here.total(), there[word] / there.total()) for word, count in here.most_common(_COMMON_WORDS)
        ]
        return sum(map(min, shares)) / sum(share for share, _ in shares)

    return max(overlap(*counts), overlap(*counts[::-1])) >= _LEAST_OVERLAP
