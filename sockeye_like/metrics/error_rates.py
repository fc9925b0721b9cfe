"""Word and character error rates, the errors that they are made of, and the text that they are counted on."""

import collections
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import regex

from sockeye_like.core.languages import UNSPACED
from sockeye_like.metrics.scores import CorpusMetric, Lines, composed, percentage, word_splitter

#: Brackets, dashes and quotes part words. Within a word an apostrophe stays, and within a number its separators.
_PUNCTUATION = regex.compile(r"(?!(?<=\p{L})'\p{L}|(?<=\d)[.,:]\d|[%&#@])\p{P}")
#: In a script without spaces, a space in place of the punctuation would count as a character.
_IN_UNSPACED_TEXT = regex.compile(rf"(?<=[{UNSPACED}])(?:(?![%&#@])\p{{P}})++(?=[{UNSPACED}])")
_KINDS = ("substitutions", "deletions", "insertions")


def wer(tokenize: str) -> CorpusMetric:
    return CorpusMetric(partial(_fewest_edits, "words"), percentage, split=word_splitter(tokenize))


def cer(tokenize: str) -> CorpusMetric:
    return CorpusMetric(partial(_fewest_edits, "characters"), percentage)


def normalized(line: str) -> str:
    """The line without case and punctuation. Marks stay, since in many scripts they are the vowels."""
    text = unicodedata.normalize("NFKC", line).casefold().replace("’", "'")
    return " ".join(_PUNCTUATION.sub(" ", _IN_UNSPACED_TEXT.sub("", text)).split())


@dataclass
class WordErrors:
    words: int = 0
    #: Each error as the reference's word and the output's. A deletion or an insertion has an empty one.
    pairs: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)

    @classmethod
    def of(cls, outputs: Lines, references: Sequence[Lines], split: Callable[[str], str]) -> "WordErrors":
        """Each line is compared with its nearest reference, as it is for the rate."""
        errors = cls()
        for lines in zip(outputs, *references, strict=True):
            output, *others = (split(composed(line)).split() for line in lines)
            counted = [(_errors(reference, output), len(reference)) for reference in others]
            pairs, words = min(counted, key=lambda entry: (len(entry[0]), -entry[1]))
            errors.pairs.update(pairs)
            errors.words += words
        return errors

    def kinds(self) -> dict[str, collections.Counter[tuple[str, str]]]:
        by_kind = {name: collections.Counter[tuple[str, str]]() for name in _KINDS}
        for (wanted, given), count in self.pairs.items():
            kind = "substitutions" if wanted and given else "deletions" if wanted else "insertions"
            by_kind[kind][wanted, given] = count
        return by_kind

    def __str__(self) -> str:
        counts = ", ".join(f"{pairs.total():,} {name}" for name, pairs in self.kinds().items())
        return f"{counts} in {self.words:,} words"


def _errors(reference: list[str], output: list[str]) -> list[tuple[str, str]]:
    pairs = list[tuple[str, str]]()
    for chunk in _align("words", reference, output).alignments[0]:
        wanted = reference[chunk.ref_start_idx : chunk.ref_end_idx]
        given = output[chunk.hyp_start_idx : chunk.hyp_end_idx]
        if chunk.type != "equal":
            pairs += zip(wanted or [""] * len(given), given or [""] * len(wanted), strict=True)
    return pairs


def _fewest_edits(unit: str, hypothesis: str, references: Lines) -> tuple[int, int]:
    """The edits to the nearest reference, and that one's length."""
    results = [_align(unit, reference.split(), hypothesis.split()) for reference in references]
    counts = [(edits.substitutions + edits.deletions + edits.insertions, len(edits.references[0])) for edits in results]
    return min(counts, key=lambda pair: (pair[0], -pair[1]))


def _align(unit: str, reference: list[str], output: list[str]) -> Any:
    # Training on text makes these metrics too, and must run without jiwer.
    import jiwer

    return (jiwer.process_words if unit == "words" else jiwer.process_characters)(" ".join(reference), " ".join(output))
