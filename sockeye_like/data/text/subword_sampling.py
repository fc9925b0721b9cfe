"""Splitting words anew at random. SentencePiece's own sampling cannot be seeded call by call, as a resume needs."""

import functools
import itertools
import math
import random
from collections.abc import Iterator, Sequence

from sockeye_like.data.text.splitters import Subwords
from sockeye_like.data.text.vocabulary import Vocabulary

_WORD_START = "▁"
_LONGEST_PIECE = 32


class SubwordSampler:
    """`strength` is a unigram model's smoothing exponent, or the chance that BPE skips a merge.

    Only pieces of the vocabulary come out; a word that cannot be split into those stays as it was.
    """

    def __init__(self, subwords: Subwords, vocabulary: Vocabulary, strength: float) -> None:
        self._scores, self._strength, self._tokens = subwords.scores(), strength, vocabulary.tokens
        self._ids = {token: index for index, token in enumerate(vocabulary.tokens) if token in self._scores}
        self._special = vocabulary.special
        self._split = self._by_dropping_merges if subwords.is_bpe() else self._by_weight
        self._lattice = functools.lru_cache(2**16)(self._lattice_of)

    def resplit(self, ids: Sequence[int], chance: random.Random) -> list[int]:
        result: list[int] = []
        for word in self._words(ids):
            is_plain = all(index not in self._special and self._tokens[index] in self._scores for index in word)
            pieces = self._split("".join(self._tokens[index] for index in word), chance) if is_plain else []
            result += [self._ids[piece] for piece in pieces] if pieces and self._ids.keys() >= set(pieces) else word
        return result

    def _words(self, ids: Sequence[int]) -> Iterator[Sequence[int]]:
        starts = [place for place, index in enumerate(ids) if not place or self._tokens[index].startswith(_WORD_START)]
        return (ids[start:end] for start, end in itertools.pairwise([*starts, len(ids)]))

    def _by_weight(self, word: str, chance: random.Random) -> list[str]:
        """Each split is as likely as the product of its pieces' probabilities, to the power of the strength."""
        lattice, pieces, end = self._lattice(word), list[str](), len(word)
        while end and lattice[end][0]:
            (start,) = chance.choices(*lattice[end])
            pieces.append(word[start:end])
            end = start
        return pieces[::-1]

    def _lattice_of(self, word: str) -> list[tuple[list[int], list[float]]]:
        """For each place: where a piece that ends there may start, and the weight of all splits that go that way."""
        totals, lattice = [0.0], [(list[int](), list[float]())]
        for end in range(1, len(word) + 1):
            reached = (start for start in range(max(0, end - _LONGEST_PIECE), end) if totals[start] > -math.inf)
            starts = [start for start in reached if word[start:end] in self._ids]
            ways = [totals[start] + self._strength * self._scores[word[start:end]] for start in starts]
            best = max(ways, default=-math.inf)
            weights = [math.exp(way - best) for way in ways]
            totals.append(best + math.log(sum(weights) or 1))
            lattice.append((starts, weights))
        return lattice

    def _by_dropping_merges(self, word: str, chance: random.Random) -> list[str]:
        """BPE dropout (Provilkov et al., 2020)."""
        pieces = list(word)
        while merges := [
            (score, -place)
            for place, pair in enumerate(itertools.pairwise(pieces))
            if (score := self._scores.get(pair[0] + pair[1])) is not None and chance.random() >= self._strength
        ]:
            place = -max(merges)[1]
            pieces[place : place + 2] = [pieces[place] + pieces[place + 1]]
        return pieces
