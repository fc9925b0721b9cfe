"""What a word error rate is made of, and the text that it is counted on."""

import collections
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jiwer
import regex

from sockeye_like.core.languages import UNSPACED
from sockeye_like.metrics.scores import composed

#: Brackets, dashes and quotes part words. Within a word an apostrophe stays, and within a number its separators.
_PUNCTUATION = regex.compile(r"(?!(?<=\p{L})'\p{L}|(?<=\d)[.,:]\d|[%&#@])\p{P}")
#: There a space in its place would count as a character.
_IN_UNSPACED_TEXT = regex.compile(rf"(?<=[{UNSPACED}])(?:(?![%&#@])\p{{P}})++(?=[{UNSPACED}])")


def normalized(line: str) -> str:
    """Without case and punctuation. Marks stay, since in many scripts they are the vowels."""
    text = unicodedata.normalize("NFKC", line).casefold().replace("’", "'")
    return " ".join(_PUNCTUATION.sub(" ", _IN_UNSPACED_TEXT.sub("", text)).split())


@dataclass
class WordErrors:
    words: int = 0
    #: Each error as the reference's word and the output's. A deletion or an insertion has an empty one.
    pairs: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)

    @classmethod
    def of(
        cls, outputs: Sequence[str], references: Sequence[Sequence[str]], split: Callable[[str], str]
    ) -> "WordErrors":
        """Against the nearest reference of each line, as the rate is."""
        errors = cls()
        for lines in zip(outputs, *references, strict=True):
            output, *others = (split(composed(line)).split() for line in lines)
            pairs, words = min(((_errors(one, output), len(one)) for one in others), key=lambda e: (len(e[0]), -e[1]))
            errors.pairs.update(pairs)
            errors.words += words
        return errors

    def kinds(self) -> dict[str, collections.Counter[tuple[str, str]]]:
        found = {name: collections.Counter[tuple[str, str]]() for name in ("substitutions", "deletions", "insertions")}
        for (wanted, given), count in self.pairs.items():
            kind = "substitutions" if wanted and given else "deletions" if wanted else "insertions"
            found[kind][wanted, given] = count
        return found

    def __str__(self) -> str:
        counts = ", ".join(f"{own.total():,} {name}" for name, own in self.kinds().items())
        return f"{counts} in {self.words:,} words"


def _errors(reference: list[str], output: list[str]) -> list[tuple[str, str]]:
    pairs = list[tuple[str, str]]()
    for chunk in jiwer.process_words(" ".join(reference), " ".join(output)).alignments[0]:
        wanted = reference[chunk.ref_start_idx : chunk.ref_end_idx]
        given = output[chunk.hyp_start_idx : chunk.hyp_end_idx]
        if chunk.type != "equal":
            pairs += zip(wanted or [""] * len(given), given or [""] * len(wanted), strict=True)
    return pairs
