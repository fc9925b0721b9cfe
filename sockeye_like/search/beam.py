"""Batched beam search. A beam of one is greedy search.

A hypothesis that ends keeps its place in the beam, so the beam narrows until it is empty. Limits and stopping are
per sentence: what else is in the batch changes nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Stepper(Protocol):
    """A model in the middle of decoding a batch."""

    def step(self, tokens: Tensor) -> Tensor:
        """From the newest tokens, (sentences, hypotheses), to log-probabilities that the search may overwrite."""

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Go on with these rows of the flattened hypotheses, and with these sentences if any have left."""


@dataclass(frozen=True)
class Symbols:
    start: int
    end: int
    #: Ids never to emit. They are masked after the softmax, so that scores stay the model's own.
    banned: Tensor


@dataclass(frozen=True)
class LengthPenalty:
    alpha: float = 1.0
    beta: float = 0.0

    def __call__(self, length: int) -> float:
        return float(((self.beta + length) / (self.beta + 1)) ** self.alpha)


@dataclass(frozen=True)
class Hypothesis:
    #: Without the end symbol
    tokens: list[int]
    #: The negative log-probability, end symbol included, over the length penalty
    cost: float


def beam_search(
    stepper: Stepper,
    limits: Sequence[int],
    symbols: Symbols,
    beam_size: int,
    penalty: LengthPenalty,
    at_each_step: Callable[[], None] = lambda: None,
) -> list[Hypothesis]:
    """The best hypothesis of each sentence. `limits` count the end symbol, which is forced there at its true cost."""
    device = symbols.banned.device
    beams = active = [_Beam(limit, beam_size, penalty) for limit in limits]
    tokens = torch.full((len(beams), 1), symbols.start, device=device)
    scores = torch.zeros((len(beams), 1), device=device)
    for length in range(1, max(limits) + 1):
        at_each_step()
        log_probabilities = stepper.step(tokens).index_fill_(2, symbols.banned, -torch.inf)
        for row, beam in enumerate(active):
            if beam.limit == length:
                log_probabilities[row, :, : symbols.end] = log_probabilities[row, :, symbols.end + 1 :] = -torch.inf
        _, width, classes = log_probabilities.shape
        candidates = log_probabilities.add_(scores[:, :, None]).flatten(1)
        best_scores, places = candidates.topk(min(beam_size, width * classes))
        for beam, beam_scores, beam_places in zip(active, best_scores.tolist(), places.tolist(), strict=True):
            beam.advance(beam_scores, [divmod(place, classes) for place in beam_places], symbols.end)
        rows = [row for row, beam in enumerate(active) if beam.can_improve]
        if not rows:
            break
        sentences = torch.tensor(rows, device=device) if len(rows) < len(active) else None
        active = [active[row] for row in rows]
        filled = _side_by_side([beam.open for beam in active])
        if sentences is not None or beam_size > 1:
            parents = [row * width + path.parent for row, paths in zip(rows, filled, strict=True) for path in paths]
            stepper.select(torch.tensor(parents, device=device), sentences)
        tokens = torch.tensor([[path.tokens[-1] for path in paths] for paths in filled], device=device)
        scores = torch.tensor([[path.score for path in paths] for paths in filled], device=device)
    return [beam.best for beam in beams]


@dataclass(slots=True)
class _Path:
    tokens: list[int]
    score: float
    #: Its place in the beam one step ago
    parent: int


def _side_by_side(beams: list[list[_Path]]) -> list[list[_Path]]:
    """Fill narrow beams up with paths that cannot win."""
    width = max(map(len, beams))
    return [paths + [_Path(paths[0].tokens, -torch.inf, 0)] * (width - len(paths)) for paths in beams]


class _Beam:
    """One sentence's hypotheses."""

    def __init__(self, limit: int, size: int, penalty: LengthPenalty) -> None:
        self.limit = limit
        self.open = [_Path([], 0.0, 0)]
        self.best = Hypothesis([], torch.inf)
        self._room = size
        self._penalty = penalty

    def advance(self, scores: list[float], choices: list[tuple[int, int]], end: int) -> None:
        """Take the best continuations, given best first as (parent, token)."""
        parents, self.open = self.open, []
        for score, (parent, token) in zip(scores[: self._room], choices, strict=False):
            if not score > -torch.inf:
                break
            prefix = parents[parent].tokens
            if token != end:
                self.open.append(_Path([*prefix, token], score, parent))
                continue
            self._room -= 1
            cost = -score / self._penalty(len(prefix) + 1)
            if cost < self.best.cost:
                self.best = Hypothesis(prefix, cost)

    @property
    def can_improve(self) -> bool:
        """A path does best by reaching the limit at no further cost."""
        return bool(self.open) and -self.open[0].score / self._penalty(self.limit) < self.best.cost
