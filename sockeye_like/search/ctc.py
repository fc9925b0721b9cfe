"""CTC's prefix beam search over one recording, a few frames at a time. Class 0 is the blank."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

#: A label with a lower log-probability starts on no frame.
_HOPELESS = -20.0


class Step(NamedTuple):
    state: Any
    score: float
    #: The word of a lexicon that has ended before this step's label
    word: str | None = None


class LabelModel(Protocol):
    @property
    def start(self) -> Any: ...

    def after(self, state: Any, label: int) -> Sequence[Step]:
        """Each way to go on with `label`, where 0 is the end. Several ways differ in their `word`."""


class NgramOfLabels:
    """The n-gram model of labels that a CTC-CRF model was trained with."""

    start = 0

    def __init__(self, following: NDArray[Any], probabilities: NDArray[Any], weight: float) -> None:
        self._following, self._probabilities, self._weight = following, probabilities, weight

    def after(self, state: int, label: int) -> Sequence[Step]:
        probability = self._probabilities[state, label]
        return [Step(self._following[state, label], self._weight * math.log(probability))] if probability else []


class Product:
    """Adds the scores of its models. With no model, it allows everything at no cost."""

    def __init__(self, *models: LabelModel) -> None:
        self._models, self.start = models, tuple(model.start for model in models)

    def after(self, state: tuple[Any, ...], label: int) -> Sequence[Step]:
        steps = [Step((), 0.0)]
        for model, model_state in zip(self._models, state, strict=True):
            steps = [
                Step((*earlier.state, step.state), earlier.score + step.score, earlier.word or step.word)
                for step in model.after(model_state, label)
                for earlier in steps
            ]
        return steps


class Emission(NamedTuple):
    #: It is 0 in an emission that only carries the last word.
    label: int
    frame: int
    #: The word of a lexicon that has ended before it
    word: str | None = None
    log_probability: float = 0.0


@dataclass(slots=True)
class _Prefix:
    """A chain, so that a step costs the same however long the text is. Its root stands for what is settled."""

    parent: "_Prefix | None"
    emission: Emission
    #: A hash of the whole text
    key: int
    state: Any
    #: The score that the label model gives the text
    score: float

    def chain(self) -> list["_Prefix"]:
        chain = [self]
        while chain[-1].parent:
            chain.append(chain[-1].parent)
        return chain[::-1]


@dataclass(slots=True)
class _Entry:
    """The mass of a prefix's paths that end in a blank, and of those that end in its last label."""

    prefix: _Prefix
    in_blank: float
    in_label: float

    def score(self) -> float:
        return _log_add(self.in_blank, self.in_label) + self.prefix.score


def only_the_best_path(log_probabilities: Tensor) -> Tensor:
    """Rule out all but each frame's likeliest class, which makes any search greedy."""
    best, path = log_probabilities.max(1, keepdim=True)
    return torch.full_like(log_probabilities, -math.inf).scatter(1, path, best)


class PrefixSearch:
    """With a `horizon`, what the best hypothesis says of frames that old is settled, and its rivals are dropped."""

    def __init__(self, beam_size: int, model: LabelModel | None = None, horizon: int | None = None) -> None:
        self._beam_size, self._model, self._horizon = beam_size, model or Product(), horizon
        self._beam = [_Entry(_Prefix(None, Emission(0, 0), 0, self._model.start, 0.0), 0.0, -math.inf)]
        self._time = 0
        #: What comes before `best`. The caller may take from it.
        self.settled: list[Emission] = []

    def advance(self, log_probabilities: Tensor) -> None:
        """Take in further (frames, classes) log-probabilities."""
        likeliest = log_probabilities[:, 1:].topk(min(self._beam_size, log_probabilities.size(1) - 1)).indices + 1
        for frame, labels in zip(log_probabilities.double().numpy(force=True), likeliest.tolist(), strict=True):
            self._step(frame, [(label, float(frame[label])) for label in labels if frame[label] > _HOPELESS])
            self._time += 1
            if self._horizon and self._time % self._horizon == 0:
                self._settle(self._time - self._horizon)

    def best(self, has_ended: bool) -> tuple[list[Emission], float]:
        """The best hypothesis and its score. Where none may end, as within a lexicon's word, it is cut short."""
        ends = [(entry, step) for entry in self._beam for step in self._model.after(entry.prefix.state, 0) if has_ended]
        entry, step = max(ends, key=lambda end: end[0].score() + end[1].score) if ends else (self._beam[0], None)
        last = [Emission(0, self._time, step.word)] if step and step.word else []
        return [link.emission for link in entry.prefix.chain()[1:]] + last, entry.score() + (step.score if step else 0)

    def hypotheses(self) -> list[list[int]]:
        """The labels of each hypothesis in the beam, the best first."""
        return [[link.emission.label for link in entry.prefix.chain()[1:]] for entry in self._beam]

    def _step(self, frame: Any, labels: list[tuple[int, float]]) -> None:
        grown, blank = dict[int, _Entry](), float(frame[0])
        totals = [_log_add(entry.in_blank, entry.in_label) for entry in self._beam]
        for entry, total in zip(self._beam, totals, strict=True):
            repeated = entry.in_label + float(frame[entry.prefix.emission.label])
            grown[entry.prefix.key] = _Entry(entry.prefix, total + blank, repeated)
        for entry, total in zip(self._beam, totals, strict=True):
            prefix = entry.prefix
            for label, score in labels:
                mass = (entry.in_blank if label == prefix.emission.label else total) + score
                for state, cost, word in self._model.after(prefix.state, label):
                    key = hash((prefix.key, label, word))
                    longer = _Prefix(prefix, Emission(label, self._time, word, score), key, state, prefix.score + cost)
                    same = grown.setdefault(key, _Entry(longer, -math.inf, -math.inf))
                    # A label's time is that of its likeliest start.
                    if mass > _log_add(same.in_blank, same.in_label):
                        same.prefix = longer
                    same.in_label = _log_add(same.in_label, mass)
        first, *others = heapq.nlargest(self._beam_size, grown.values(), key=_Entry.score)
        self._beam = [first, *(entry for entry in others if entry.score() > -math.inf)]

    def _settle(self, time: int) -> None:
        old = [link for link in self._beam[0].prefix.chain()[1:] if link.emission.frame < time]
        if not old:
            return
        self.settled += [link.emission for link in old]
        agreeing = [(entry, link) for entry in self._beam for link in entry.prefix.chain() if link.key == old[-1].key]
        for _, root in agreeing:
            root.parent = None
        self._beam = [entry for entry, _ in agreeing]


def _log_add(first: float, second: float) -> float:
    """The logarithm of the sum of two probabilities, from their logarithms."""
    high, low = (first, second) if first > second else (second, first)
    return high if low == -math.inf else high + math.log1p(math.exp(low - high))
