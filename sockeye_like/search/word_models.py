"""Scoring words while they are spelt, freely or from a lexicon.

An unfinished word is charged the best that it may come to, and the rest when it ends. So hypotheses at different places
in their words can be compared.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from sockeye_like.search.label_models import Step

_END = "</s>"
_REMEMBERED = 2**14


class WordModel(Protocol):
    @property
    def start(self) -> Any: ...

    def __contains__(self, word: str) -> bool: ...

    def after(self, history: Any, word: str) -> tuple[Any, float]: ...

    def likeliest(self, beginning: str) -> float | None: ...


class WordScores:
    """Without a model, a word scores only the bonus."""

    def __init__(self, model: WordModel | None, weight: float, bonus: float, unknown_penalty: float) -> None:
        self._model, self._weight, self._bonus, self._penalty = model, weight, bonus, unknown_penalty
        self.start = model.start if model else ()
        self.after = functools.lru_cache(_REMEMBERED)(self._after)
        self.hope = functools.lru_cache(_REMEMBERED)(self._hope)

    def _after(self, history: Any, word: str) -> tuple[Any, float]:
        if self._model is None:
            return history, self._bonus
        history, score = self._model.after(history, word)
        return history, self._weight * score + self._bonus - self._penalty * (word not in self._model)

    def _hope(self, beginning: str) -> float:
        if not (beginning and self._model):
            return self._bonus * bool(beginning)
        score = self._model.likeliest(beginning)
        return self.after((), beginning)[1] if score is None else self._weight * score + self._bonus

    def end(self, history: Any) -> float:
        return self._weight * self._model.after(history, _END)[1] if self._model else 0.0


class FreeSpelling:
    """`pieces` give each label's text, and whether it begins a word."""

    def __init__(self, scores: WordScores, pieces: Sequence[tuple[str, bool]]) -> None:
        self._scores, self._pieces, self.start = scores, pieces, (scores.start, "")

    def after(self, state: tuple[Any, str], label: int) -> Sequence[Step]:
        (history, spelt), (text, begins) = state, self._pieces[label] if label else ("", True)
        score = -self._scores.hope(spelt)
        if begins and spelt:
            history, whole = self._scores.after(history, spelt)
            score, spelt = score + whole, ""
        score += self._scores.hope(spelt + text) if label else self._scores.end(history)
        return [Step((history, spelt + text), score)]


@dataclass(slots=True)
class _Node:
    hope: float = -math.inf
    children: dict[int, "_Node"] = field(default_factory=dict)
    words: tuple[str, ...] = ()


class LexiconSpelling:
    """`separator` is the label that must stand between words, if the model has one."""

    def __init__(self, scores: WordScores, entries: Iterable[tuple[str, Sequence[int]]], separator: int | None) -> None:
        self._scores, self._separator, self._root = scores, separator, _Node(0.0)
        self.start = scores.start, self._root
        for word, labels in entries:
            node, hope = self._root, scores.after((), word)[1]
            for label in labels:
                node = node.children.setdefault(label, _Node())
                node.hope = max(node.hope, hope)
            node.words += (word,) * (word not in node.words)

    def after(self, state: tuple[Any, _Node], label: int) -> Sequence[Step]:
        (history, node), scores = state, self._scores
        steps = [Step((history, child), child.hope - node.hope)] if (child := node.children.get(label)) else []
        if label in (0, self._separator):
            onward: _Node | None = self._root
        else:
            onward = self._root.children.get(label) if self._separator is None else None
        if onward is self._root and node is self._root:
            steps.append(Step(state, 0.0 if label else scores.end(history)))
        for word in node.words if onward else ():
            later, score = scores.after(history, word)
            ahead = onward.hope if onward and label else scores.end(later)
            steps.append(Step((later, onward), score - node.hope + ahead, word))
        return steps
