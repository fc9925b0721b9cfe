"""Counting and reporting the tokens that a vocabulary lacks."""

import collections
import itertools
import logging
from collections.abc import Iterable, Sequence

from sockeye_like.core.errors import UserError
from sockeye_like.storage.lines import LineCount
from sockeye_like.tokenizers.splitters import Splitter
from sockeye_like.tokenizers.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

#: A vocabulary of whole words normally lacks a few percent of new text.
WARNING_SHARE = 0.05
#: Above this, fine-tuning would mostly teach the model the unknown symbol. A word that subwords cannot form at all is
#: often only two pieces, of which the space is known, so the limit must lie below a half.
REFUSAL_SHARE = 0.4

_TOKENS_NAMED, _TOKENS_KEPT, _LINES_SAMPLED = 8, 10_000, 2000


class UnknownTokens:
    """Counts the unknown tokens in the lines that a model is asked to translate or score."""

    def __init__(self) -> None:
        self._total = self._unknown = 0
        self._lines = LineCount()
        self._last_line: int | None = None
        self._counts = collections.Counter[str]()

    def add(self, line: int, tokens: Sequence[str], vocabulary: Vocabulary) -> None:
        self._total += len(tokens)
        if unknown := vocabulary.lacking(tokens):
            self._unknown += len(unknown)
            # A line's sentences come one after the other.
            if line != self._last_line:
                self._last_line = line
                self._lines.add(line)
            self._counts.update(token for token in unknown if token in self._counts or len(self._counts) < _TOKENS_KEPT)

    def report(self, title: str) -> None:
        if self._unknown:
            logger.warning(
                "%s: %s. The model's vocabulary lacks %d of its %d tokens, such as %s. "
                "Fine-tuning on such text can add them.",
                *(title, self._lines.describe("with unknown tokens")),
                *(self._unknown, self._total, _commonest(self._counts)),
            )


def unknown_warnings(
    title: str,
    unknown: int,
    total: int,
    lines: Iterable[str],
    splitter: Splitter,
    vocabulary: Vocabulary,
    is_fine_tuning: bool = False,
) -> list[str]:
    """The warning, if any, for data that has been counted. Its first `lines`, where they are at hand, give examples."""
    if unknown <= WARNING_SHARE * total:
        return []
    sample = map(splitter.split, itertools.islice(lines, _LINES_SAMPLED))
    counts = collections.Counter(token for tokens in sample for token in vocabulary.lacking(tokens))
    finding = f"{title}: the vocabulary lacks {unknown:,} of {total:,} tokens ({unknown / total:.0%})"
    finding += f", such as {_commonest(counts)}" if counts else ""
    if not is_fine_tuning:
        return [f"{finding}. Check that it is cased and tokenized like the text that the vocabulary was made from."]
    remedy = "Match the case and tokenization of the --finetune model's data, or add them with --extend-vocab."
    if unknown > REFUSAL_SHARE * total:
        raise UserError(f"{finding}. {remedy}")
    return [f"{finding}. {remedy}"]


def _commonest(counts: collections.Counter[str]) -> str:
    return ", ".join(repr(token[:30]) for token, _ in counts.most_common(_TOKENS_NAMED))
