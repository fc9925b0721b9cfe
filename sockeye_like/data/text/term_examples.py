"""Further training pairs that teach a model to use a term which is given beside its source word.

A term is given in any of its forms, so that the model learns to inflect it (Bergmanis and Pinnis, 2021).
"""

import collections
import random
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import regex

from sockeye_like.core.languages import IN_WORD
from sockeye_like.data.corpus import Integers
from sockeye_like.data.text.parallel_text import Row
from sockeye_like.data.text.word_alignment import WordAligner
from sockeye_like.tokenizers.prompts import TERMS, listed_terms
from sockeye_like.tokenizers.spans import blanked, find_spans
from sockeye_like.tokenizers.terms import Term, annotated, folded, is_form_of
from sockeye_like.tokenizers.tokenizer import split_tag

_WORD = regex.compile(f"{IN_WORD}+")
#: A link joins a source and a target word of one pair. The aligner learns from so many.
_LINKS, _MOST_WORDS = 6_000_000, 100
#: Words are aligned by their first letters, which most of their forms share.
_STEM = 5
_LEAST_CHANCE = 0.7
#: Nobody lists these in a glossary: the commonest words of a side, and very short ones.
_FUNCTION_WORDS, _LEAST_LETTERS = 25, 3
_Words = Sequence["regex.Match[str]"]


class TermAnnotator:
    def __init__(self, rows: Iterable[Row], is_tagged: bool, seed: int) -> None:
        """It learns from the first of the `rows` which words translate each other, and which forms they have."""
        self._is_tagged, self._rng = is_tagged, random.Random(seed)
        self._ids, self._counts = [dict[str, int]() for _ in range(2)], [collections.Counter[str]() for _ in range(2)]
        sample, links = list[tuple[list[str], list[str]]](), 0
        for sides in filter(None, map(self._words, rows)):
            sample.append((_texts(sides[0]), _texts(sides[1])))
            for words, counts, ids in zip(sample[-1], self._counts, self._ids, strict=True):
                counts.update(words)
                for word in words:
                    ids.setdefault(_stem(word), len(ids))
            if (links := links + len(sides[0]) * len(sides[1])) > _LINKS:
                break
        # One more id on each side stands for all other words.
        self._aligner = WordAligner.learn(map(self._encoded, sample), len(self._ids[0]) + 1, len(self._ids[1]) + 1)
        self._common = [{word.lower() for word, _ in counts.most_common(_FUNCTION_WORDS)} for counts in self._counts]
        self._forms = collections.defaultdict[tuple[str, str], dict[str, None]](dict)
        for sources, targets in sample:
            for source, target in self._links(sources, targets).items():
                self._forms[_family(sources[source], targets[target])][targets[target]] = None

    def variants(self, rows: Iterable[Row], share: float, fields: Sequence[str] = ()) -> Iterator[Row]:
        """Yields a variant for about that `share` of the rows, as far as they have a word that is safely aligned.

        The terms go into the source, unless the prompt has a field for them.
        """
        place = 2 + list(fields).index(TERMS) if TERMS in fields else 0
        for row in rows:
            if self._rng.random() < share and (terms := self._chosen(row)):
                listed = listed_terms((row[0][start:end], translation) for start, end, translation in sorted(terms))
                yield *row[:place], listed if place else annotated(row[0], terms), *row[place + 1 :]

    def _words(self, row: Row) -> tuple[_Words, _Words] | None:
        """Those outside of spans. A pair that is too long has none, and neither has a summary."""
        sides = []
        for line in (row[0], split_tag(row[1])[1] if self._is_tagged else row[1]):
            sides.append(list(_WORD.finditer(blanked(line, find_spans(line)))))
        shorter, longer = sorted(map(len, sides))
        return (sides[0], sides[1]) if shorter and longer <= min(_MOST_WORDS, 2 * shorter + 2) else None

    def _chosen(self, row: Row) -> list[Term]:
        if not (self._forms and (sides := self._words(row))):
            return []
        sources, targets = sides
        links, terms = self._links(_texts(sources), _texts(targets)), list[Term]()
        # Beside a common word's usual translation, a model would learn to ignore the term.
        weights = {source: (1 + self._counts[1][targets[target][0]]) ** -0.5 for source, target in links.items()}
        for _ in range(self._rng.choice([1, 1, 2, 2, 3])):
            if not weights:
                break
            (first,) = self._rng.choices(list(weights), list(weights.values()))
            chosen = [first]
            if first + 1 in weights and self._rng.random() < 0.3:
                start, end = sorted((links[first], links[first + 1]))
                between = _texts(targets[start + 1 : end])
                is_tight = len(between) < 3 and not any(self._is_content(word, 1) for word in between)
                if is_tight and _is_run(sources[first : first + 2]) and _is_run(targets[start : end + 1]):
                    chosen.append(first + 1)
            head, *rest = sorted(chosen, key=links.__getitem__)
            translation, word = self._any_form(sources[head][0], targets[links[head]]), targets[links[head]]
            for source in rest:
                translation += word.string[word.end() : targets[links[source]].start()]
                translation += self._any_form(sources[source][0], targets[links[source]])
            terms.append(Term(sources[first].start(), sources[chosen[-1]].end(), translation))
            weights = {source: weight for source, weight in weights.items() if source not in chosen}
        return terms

    def _links(self, sources: Sequence[str], targets: Sequence[str]) -> dict[int, int]:
        """From a source word to the target word that most surely comes from it. Function words have none."""
        chances = self._aligner.align(*self._encoded((sources, targets)))[:, :-1]
        return {
            source: target
            for source, target in enumerate(chances.argmax(0).tolist())
            if chances[target, source] > _LEAST_CHANCE
            and self._is_content(sources[source], 0)
            and self._is_content(targets[target], 1)
        }

    def _encoded(self, pair: Sequence[Sequence[str]]) -> tuple[Integers, Integers]:
        sides = zip(pair, self._ids, strict=True)
        source, target = (np.array([ids.get(_stem(word), len(ids)) for word in words]) for words, ids in sides)
        return source, target

    def _is_content(self, word: str, side: int) -> bool:
        return len(word) >= _LEAST_LETTERS and word.lower() not in self._common[side] and not word[0].isdigit()

    def _any_form(self, source: str, target: "regex.Match[str]") -> str:
        """A glossary mostly has the shortest."""
        # A capital that only begins the sentence is not the word's own.
        word = target[0].lower() if not target.start() and self._counts[1][target[0].lower()] else target[0]
        seen = (form for form in self._forms.get(_family(source, word), ()) if form[0].isupper() == word[0].isupper())
        forms = [word, *(form for form in seen if is_form_of(folded(form), folded(word)))]
        return self._rng.choice(forms) if self._rng.random() < 0.4 else min(forms, key=len)


def _texts(words: _Words) -> list[str]:
    return [word[0] for word in words]


def _stem(word: str) -> str:
    return word[:_STEM].lower()


def _family(source: str, target: str) -> tuple[str, str]:
    """Similar words count as forms of each other only if they translate similar words."""
    return source[:_LEAST_LETTERS].lower(), folded(target[:_LEAST_LETTERS])


def _is_run(words: _Words) -> bool:
    """Whether no punctuation and no span lies between them."""
    return not _WORD.sub("", words[0].string[words[0].start() : words[-1].end()]).strip(" -'’")
