"""Scoring CTC's hypotheses with an n-gram language model of words, with or without a lexicon.

An unfinished word is scored by look-ahead: as the likeliest word that it could become, and corrected when it ends. So
hypotheses at different places in their words can be compared.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from sockeye_like.search.label_models import Step

_END = "</s>"
_REMEMBERED = 2**14


class NgramLanguageModel(Protocol):
    @property
    def start(self) -> Any: ...

    def __contains__(self, word: str) -> bool: ...

    def after(self, history: Any, word: str) -> tuple[Any, float]: ...

    def likeliest(self, beginning: str) -> float | None: ...


class WordScores:
    """Without a model, a word scores only the bonus."""

    def __init__(self, model: NgramLanguageModel | None, weight: float, bonus: float, unknown_penalty: float) -> None:
        self._model, self._weight, self._bonus, self._penalty = model, weight, bonus, unknown_penalty
        self.start = model.start if model else ()
        self.after = functools.lru_cache(_REMEMBERED)(self._after)
        self.look_ahead = functools.lru_cache(_REMEMBERED)(self._look_ahead)

    def _after(self, history: Any, word: str) -> tuple[Any, float]:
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

    def end(self, history: Any) -> float:
        return self._weight * self._model.after(history, _END)[1] if self._model else 0.0


class LexiconFreeScorer:
    """`pieces` give each label's text, and whether it begins a word."""

    def __init__(self, scores: WordScores, pieces: Sequence[tuple[str, bool]]) -> None:
        self._scores, self._pieces, self.start = scores, pieces, (scores.start, "")

    def after(self, state: tuple[Any, str], label: int) -> Sequence[Step]:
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

    def after(self, state: tuple[Any, _Node], label: int) -> Sequence[Step]:
        (history, node), scores = state, self._scores
        steps = (
            [Step((history, child), child.look_ahead - node.look_ahead)] if (child := node.children.get(label)) else []
        )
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
