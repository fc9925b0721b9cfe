"""Word n-gram models in ARPA format, and scoring CTC's hypotheses with them. Scores are natural logarithms.

An unfinished word is scored by look-ahead: as the likeliest word that it could become, and corrected when it ends. So
hypotheses at different places in their words can be compared.
"""

import array
import bisect
import functools
import math
import re
import struct
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from sockeye_like.core.errors import UserError
from sockeye_like.search.ctc import Step
from sockeye_like.storage.lines import read_entry_lines

MOST_NGRAMS = 100_000_000
MOST_ORDER = 20
START, END, UNKNOWN = "<s>", "</s>", "<unk>"

#: Sums of larger scores would overflow float32.
_MOST_SCORE = 1e30
_FIELD = re.compile(r"[^ \t]+")
#: How KenLM's binary files and IRSTLM's own formats begin. iARPA looks like ARPA, but its numbers mean something else.
_OTHER_FORMATS = ("mmap lm ", "iARPA", "qARPA", "blmt ")

#: Word ids, the latest last
History = tuple[int, ...]
_REMEMBERED = 2**14


class _Order:
    """The n-grams of one length, in sorted arrays: a dictionary would take ten times the memory."""

    def __init__(self, length: int, ids: "array.array[int]", scores: "array.array[float]") -> None:
        keys = np.asarray(ids).astype(">u4").view(f"S{4 * length}")
        order = keys.argsort()
        keys, pairs = keys[order], np.asarray(scores).reshape(-1, 2)[order] * np.float32(math.log(10))
        # Words that differ only in how an accent is encoded, or by a byte order mark, are one. The likelier counts.
        repeats = np.flatnonzero(keys[1:] == keys[:-1]) + 1
        for place in repeats[::-1]:
            pairs[place - 1] = max(pairs[place - 1 : place + 1].tolist())
        self._keys, self._key = np.delete(keys, repeats), struct.Struct(f">{length}I")
        #: Each n-gram's score and its weight for backing off
        self.scores = np.delete(pairs, repeats, 0)

    def find(self, ngram: History) -> list[float] | None:
        key = self._key.pack(*ngram)
        place = int(self._keys.searchsorted(key))
        is_there = place < len(self._keys) and self._keys[place] == key.rstrip(b"\0")
        return self.scores[place].tolist() if is_there else None


class WordNgram:
    def __init__(self, ids: dict[str, int], orders: list[_Order]) -> None:
        self._ids, self._orders = ids, orders
        self.words = sorted(ids.keys() - {START, END, UNKNOWN})
        self._unigrams = orders[0].scores[[ids[word] for word in self.words], 0]
        self.start = self._kept((ids[START],) if START in ids else ())

    def __contains__(self, word: str) -> bool:
        return word in self._ids

    def after(self, history: History, word: str) -> tuple[History, float]:
        """An unknown word is ``<unk>`` where the model has that, and otherwise as likely as its rarest word."""
        index = self._ids.get(word, self._ids.get(UNKNOWN))
        if index is None:
            return (), 0.0 if word == END else float(self._unigrams.min())
        ngram, score = (*history, index), 0.0
        while (entry := self._orders[len(ngram) - 1].find(ngram)) is None:
            score += (self._orders[len(ngram) - 2].find(ngram[:-1]) or (0.0, 0.0))[1]
            ngram = ngram[1:]
        return self._kept((*history, index)), score + entry[0]

    def likeliest(self, beginning: str) -> float | None:
        """The best unigram score among the words that begin so, if there is one."""
        first, end = (bisect.bisect_left(self.words, bound) for bound in (beginning, beginning + "\U0010ffff"))
        return float(self._unigrams[first:end].max()) if first < end else None

    def _kept(self, history: History) -> History:
        return history[max(0, len(history) + 1 - len(self._orders)) :]


def read_arpa(path: str, encoding: str) -> WordNgram:
    """Free text may come before the line ``\\data\\``."""
    numbered = enumerate(read_entry_lines(path, encoding), 1)
    lines = ((number, line.strip(" \t")) for number, line in numbered if line.strip())
    if next((line for _, line in lines if line == "\\data\\" or line.startswith(_OTHER_FORMATS)), "") != "\\data\\":
        raise UserError(
            f"{path} is not in ARPA format, which begins at a line \\data\\. Binary models, such as KenLM's, and "
            "IRSTLM's iARPA cannot be read."
        )
    counts, (number, line) = list[int](), next(lines, (0, ""))
    while match := re.fullmatch(rf"ngram\s+{len(counts) + 1}\s*=\s*(\d{{1,18}})", line):
        counts.append(int(match[1]))
        number, line = next(lines, (number, ""))
    if sum(counts) > MOST_NGRAMS or len(counts) > MOST_ORDER:
        raise UserError(f"{path} is past the limit of {MOST_NGRAMS:,} n-grams and order {MOST_ORDER}. Prune it.")
    ids, orders = dict[str, int](), list[_Order]()
    for length in range(1, len(counts) + 2):
        if line != (heading := "\\end\\" if length > len(counts) > 0 else f"\\{length}-grams:") or not counts:
            raise UserError(f"{path}, line {number}: by the header's counts, {heading} must come here or next.")
        if length <= len(counts):
            orders.append(_read_order(lines, length, counts[length - 1], ids, path))
            number, line = next(lines, (number, ""))
    # Where both spellings are there, the other is a word of the corpus, as in Kaldi's recipes.
    if UNKNOWN not in ids and "<UNK>" in ids:
        ids[UNKNOWN] = ids.pop("<UNK>")
    if not ids.keys() - {START, END, UNKNOWN}:
        raise UserError(f"{path} holds no word.")
    return WordNgram(ids, orders)


def _read_order(lines: Iterator[tuple[int, str]], length: int, count: int, ids: dict[str, int], path: str) -> _Order:
    ngrams, scores = array.array("I"), array.array("f")
    for _, (number, line) in zip(range(count), lines, strict=False):
        # Only a space or a tab ends a word. A no-break space may be part of one.
        fields = _FIELD.findall(unicodedata.normalize("NFC", line))
        try:
            score, back_off = float(fields[0]), float(fields[length + 1]) if len(fields) == length + 2 else 0.0
            if len(fields) - length not in (1, 2) or not (score < _MOST_SCORE and back_off < _MOST_SCORE):
                raise ValueError
            if length == 1:
                ids.setdefault(fields[1], len(ids))
            ngrams.extend(ids[word] for word in fields[1 : length + 1])
        except (ValueError, KeyError) as error:
            raise UserError(
                f"{path}, line {number}: this is not a score, a {length}-gram of listed words and perhaps a back-off "
                f"weight. The header promises {count:,} such lines."
            ) from error
        # Some tools write minus infinity where others write -99.
        scores.extend((max(score, -99), max(back_off, -99)))
    if len(ngrams) < length * count:
        raise UserError(f"{path} ends before its {count:,} {length}-grams do. Copy it again.")
    return _Order(length, ngrams, scores)


class WordScores:
    """Without a model, a word scores only the bonus."""

    def __init__(self, model: WordNgram | None, weight: float, bonus: float, unknown_penalty: float) -> None:
        self._model, self._weight, self._bonus, self._penalty = model, weight, bonus, unknown_penalty
        self.start = model.start if model else ()
        self.after = functools.lru_cache(_REMEMBERED)(self._after)
        self.look_ahead = functools.lru_cache(_REMEMBERED)(self._look_ahead)

    def _after(self, history: History, word: str) -> tuple[History, float]:
        if self._model is None:
            return history, self._bonus
        history, score = self._model.after(history, word)
        penalty = 0.0 if word in self._model else self._penalty
        return history, self._weight * score + self._bonus - penalty

    def _look_ahead(self, beginning: str) -> float:
        if not (beginning and self._model):
            return self._bonus if beginning else 0.0
        score = self._model.likeliest(beginning)
        return self.after((), beginning)[1] if score is None else self._weight * score + self._bonus

    def end(self, history: History) -> float:
        return self._weight * self._model.after(history, END)[1] if self._model else 0.0


class LexiconFreeScorer:
    """`pieces` give each label's text, and whether it begins a word."""

    def __init__(self, scores: WordScores, pieces: Sequence[tuple[str, bool]]) -> None:
        self._scores, self._pieces, self.start = scores, pieces, (scores.start, "")

    def after(self, state: tuple[History, str], label: int) -> Sequence[Step]:
        (history, partial), (text, begins) = state, self._pieces[label] if label else ("", True)
        score = -self._scores.look_ahead(partial)
        if begins and partial:
            history, whole = self._scores.after(history, partial)
            score, partial = score + whole, ""
        score += self._scores.look_ahead(partial + text) if label else self._scores.end(history)
        return [Step((history, partial + text), score)]


@dataclass(slots=True)
class _Node:
    look_ahead: float = -math.inf
    children: dict[int, "_Node"] = field(default_factory=dict)
    words: tuple[str, ...] = ()


class LexiconScorer:
    """`separator` is the label that must stand between words, if the model has one."""

    def __init__(self, scores: WordScores, entries: Iterable[tuple[str, Sequence[int]]], separator: int | None) -> None:
        self._scores, self._separator, self._root = scores, separator, _Node(0.0)
        self.start = scores.start, self._root
        for word, labels in entries:
            node, look_ahead = self._root, scores.after((), word)[1]
            for label in labels:
                node = node.children.setdefault(label, _Node())
                node.look_ahead = max(node.look_ahead, look_ahead)
            if word not in node.words:
                node.words += (word,)

    def after(self, state: tuple[History, _Node], label: int) -> Sequence[Step]:
        (history, node), scores = state, self._scores
        child = node.children.get(label)
        steps = [Step((history, child), child.look_ahead - node.look_ahead)] if child else []
        if label in (0, self._separator):
            onward: _Node | None = self._root
        else:
            onward = self._root.children.get(label) if self._separator is None else None
        if onward is self._root and node is self._root:
            steps.append(Step(state, 0.0 if label else scores.end(history)))
        for word in node.words if onward else ():
            later, score = scores.after(history, word)
            ahead = onward.look_ahead if onward and label else scores.end(later)
            steps.append(Step((later, onward), score - node.look_ahead + ahead, word))
        return steps
