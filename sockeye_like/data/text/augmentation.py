"""Further training pairs that teach a model to bear other case and typos, and to copy what it cannot translate."""

import collections
import itertools
import random
import string
from collections.abc import Iterable, Iterator

import regex

from sockeye_like.core.languages import IN_WORD
from sockeye_like.data.text.parallel_text import Row
from sockeye_like.tokenizers.spans import placeholder
from sockeye_like.tokenizers.tokenizer import split_tag

_WORD = regex.compile(f"{IN_WORD}+")
_PAIRS_FOR_LEXICON, _MOST_WORDS = 20_000, 30
#: Two words translate each other where they occur together this often, and in this share of their lines.
_LEAST_COUNT, _LEAST_DICE = 3, 0.5
#: Nobody replaces an article or a preposition with a placeholder.
_FUNCTION_WORDS = 12
_FOREIGN = "абвгдежзαβγδéøçłșğ東京大阪"


class Augmenter:
    def __init__(self, rows: Iterable[Row], is_tagged: bool, seed: int) -> None:
        """It learns from the `rows` which words translate each other."""
        self._is_tagged, self._rng = is_tagged, random.Random(seed)
        self._lexicon = word_pairs(itertools.islice(rows, _PAIRS_FOR_LEXICON))

    def variants(self, rows: Iterable[Row], share: float) -> Iterator[Row]:
        """Yields a variant for about that `share` of the rows."""
        ways = {self._upper: 1, self._title: 2, self._lower: 4, self._typos: 3, self._copying: 10}
        for source, target, *fields in rows:
            if self._rng.random() < share:
                tag, target = split_tag(target) if self._is_tagged else ("", target)
                (way,) = self._rng.choices(list(ways), list(ways.values()))
                source, target = way(*(" ".join(line.split()) for line in (source, target)))
                yield source, f"{tag} {target}".strip(), *fields

    def _upper(self, source: str, target: str) -> tuple[str, str]:
        return source.upper(), target.upper()

    def _title(self, source: str, target: str) -> tuple[str, str]:
        """The target stays as it is, since most languages have no title case."""
        return string.capwords(source), target

    def _lower(self, source: str, target: str) -> tuple[str, str]:
        if self._rng.random() < 0.5:
            source, target = (line.rstrip(".。") or line for line in (source, target))
        return source.capitalize() if self._rng.random() < 0.5 else source.lower(), target

    def _typos(self, source: str, target: str) -> tuple[str, str]:
        for _ in range(1 + len(source) // 80):
            place = self._rng.randrange(len(source))
            if (two := source[place : place + 2]).isalpha() and len(two) == 2:
                typo = self._rng.choice([two[::-1], two[0], two[0] + two])
                source = source[:place] + typo + source[place + 2 :]
        return source, target

    def _copying(self, source: str, target: str) -> tuple[str, str]:
        """A word and its translation give way to one span. Where none is known, the span goes before or after both."""
        sources, targets = (collections.Counter(_WORD.findall(line)) for line in (source, target))
        words = [word for word, count in sources.items() if count == targets[self._lexicon.get(word, "")] == 1]
        chosen = self._rng.sample(words, min(len(words), self._rng.choice([1, 1, 2, 3])))
        if not chosen or self._rng.random() < 0.1:
            form = self._rng.choice(["{1} {0}", "{0} {1}", "{1}: {0}"])
            span = self._span(0)
            return form.format(source, span), form.format(target, span)
        spans = {word: self._span(number) for number, word in enumerate(sorted(chosen, key=words.index))}
        translated = {self._lexicon[word]: span for word, span in spans.items()}
        return _replaced(source, spans), _replaced(target, translated)

    def _span(self, number: int) -> str:
        """A span to copy. Most are the placeholders that decoding puts in place of protected spans."""
        rng, draw = self._rng, self._rng.random()
        if draw < 0.75:
            return placeholder(number)
        if draw < 0.9:
            return str(rng.randrange(10 ** rng.randint(2, 5)))
        letters = string.ascii_lowercase if draw < 0.98 else _FOREIGN
        return "".join(rng.choices(letters, k=rng.randint(2, 5))).capitalize()


def _replaced(line: str, spans: dict[str, str]) -> str:
    return _WORD.sub(lambda word: spans.get(word[0], word[0]), line)


def word_pairs(rows: Iterable[Row]) -> dict[str, str]:
    """Pairs of words of which each is the other's likeliest partner, by the Dice coefficient."""
    pairs = [[list(dict.fromkeys(_WORD.findall(line))) for line in row[:2]] for row in rows]
    pairs = [pair for pair in pairs if max(map(len, pair)) <= _MOST_WORDS]
    sides = [collections.Counter(word for pair in pairs for word in pair[side]) for side in (0, 1)]
    # Words whose counts are further apart could not reach the coefficient, and would only fill the memory.
    joint = collections.Counter(
        (source, target)
        for sources, targets in pairs
        for source in sources
        if (count := sides[0][source]) >= _LEAST_COUNT
        for target in targets
        if count <= 3 * sides[1][target] <= 9 * count
    )
    frequent = (pair for pair, count in joint.items() if count >= _LEAST_COUNT)
    scored = [(2 * joint[pair] / (sides[0][pair[0]] + sides[1][pair[1]]), pair) for pair in frequent]
    lexicon: dict[str, str] = {}
    taken = set()
    for dice, (source, target) in sorted(scored, reverse=True):
        if dice >= _LEAST_DICE and source not in lexicon and target not in taken:
            lexicon[source] = target
            taken.add(target)
    common = {word for word, _ in sides[0].most_common(_FUNCTION_WORDS)}
    return {source: target for source, target in lexicon.items() if source not in common}
