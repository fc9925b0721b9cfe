"""Batched beam search. A beam of one is greedy search, and with sampling each place in the beam is one sample.

A hypothesis that ends keeps its place, so the beam narrows until it is empty. The model computes only the open
hypotheses. Limits, stopping and random numbers are per sentence: what else is in the batch changes nothing.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from sockeye_like.search.choices import Sampling, likeliest
from sockeye_like.search.scoring import Hypothesis, Penalties


class Stepper(Protocol):
    """A model in the middle of decoding a batch. It starts with one row a sentence."""

    def step(self, tokens: Tensor) -> Tensor:
        """From each row's newest token to (rows, vocabulary) log-probabilities, which the search may overwrite."""

    def select(self, rows: Sequence[int], widths: Sequence[int]) -> None:
        """Go on with these rows, of which each sentence in turn has so many. One with none leaves for good."""


@dataclass(frozen=True)
class Goal:
    """What the search knows of one sentence."""

    input_length: int
    #: In tokens, with the end symbol, which is forced there at its true cost
    limit: int
    prefix: Sequence[int] = ()
    seed: str = ""


@dataclass(frozen=True)
class Search:
    start: int
    end: int
    #: Ids never to emit. They are masked after the softmax, so that scores stay the model's own.
    banned: Sequence[int]
    beam_size: int
    nbest: int = 1
    penalties: Penalties = Penalties()
    #: End a sentence as soon as it has `nbest` hypotheses, though a better one might follow.
    stop_at_first: bool = False
    sampling: Sampling | None = None


def beam_search(
    stepper: Stepper,
    goals: Sequence[Goal],
    search: Search,
    device: torch.device,
    at_each_step: Callable[[], None] = lambda: None,
) -> list[list[Hypothesis]]:
    """The best hypotheses of each sentence, best first."""
    banned = torch.tensor(search.banned, dtype=torch.int64, device=device)
    beams = active = [_Beam(goal, search) for goal in goals]
    tokens = [search.start] * len(beams)
    while True:
        at_each_step()
        log_probabilities = stepper.step(torch.tensor(tokens, device=device))
        rows: list[int] = []
        first_row = 0
        for beam, choices in zip(active, _choices(log_probabilities, active, search, banned), strict=True):
            rows += [first_row + parent for parent in beam.advance(choices)]
            first_row += len(choices)
        if not rows:
            return [beam.best() for beam in beams]
        stepper.select(rows, [len(beam.open) for beam in active])
        active = [beam for beam in active if beam.open]
        tokens = [path.tokens[-1] for beam in active for path in beam.open]


#: The (log-probability, token) pairs with which one hypothesis may go on
_Choices = list[tuple[float, int]]


def _choices(log_probabilities: Tensor, beams: list["_Beam"], search: Search, banned: Tensor) -> list[list[_Choices]]:
    """For each beam, for each of its open hypotheses."""
    row_beams = [beam for beam in beams for _ in beam.open]
    forced = {row: token for row, beam in enumerate(row_beams) if (token := beam.forced_token) is not None}
    forced_values = log_probabilities[list(forced), list(forced.values())].tolist() if forced else []
    log_probabilities.index_fill_(1, banned, -torch.inf)
    if search.sampling:
        uniforms = [[beam.random.random() for _ in range(search.beam_size)] for beam in row_beams]
        chances = torch.tensor(uniforms, dtype=torch.float64, device=banned.device)
        values, tokens = search.sampling.draw(log_probabilities, chances)
    else:
        values, tokens = likeliest(log_probabilities, search.beam_size)
    choices = [list(zip(*row, strict=True)) for row in zip(values.tolist(), tokens.tolist(), strict=True)]
    for (row, token), value in zip(forced.items(), forced_values, strict=True):
        choices[row] = [(value, token)] * (search.beam_size if search.sampling else 1)
    rest = iter(choices)
    return [[next(rest) for _ in beam.open] for beam in beams]


class _Beam:
    """One sentence's hypotheses."""

    def __init__(self, goal: Goal, search: Search) -> None:
        self.open = [Hypothesis([], 0.0)]
        self.random = random.Random(goal.seed)
        self._goal = goal
        self._search = search
        self._ended: list[tuple[float, Hypothesis]] = []

    @property
    def forced_token(self) -> int | None:
        position = len(self.open[0].tokens)
        if position < len(self._goal.prefix):
            return self._goal.prefix[position]
        return self._search.end if position + 1 >= self._goal.limit else None

    def advance(self, choices: list[_Choices]) -> list[int]:
        """Returns, for each hypothesis that is open afterwards, its parent's place before."""
        search, parents = self._search, self.open
        room = search.beam_size - len(self._ended)
        # A sample goes on with its own one draw; only at the first step do all of them share a parent.
        each = room // len(parents) if search.sampling else room
        candidates = [
            (path.log_probability + value, parent, token)
            for parent, (path, own) in enumerate(zip(parents, choices, strict=True))
            for value, token in own[:each]
            if value > -torch.inf
        ]
        candidates.sort(key=lambda candidate: candidate[0], reverse=True)
        self.open, places = [], []
        for total, parent, token in candidates[:room]:
            tokens = parents[parent].tokens
            if token == search.end:
                self._ended.append((self._cost(total, len(tokens) + 1), Hypothesis(tokens, total)))
            else:
                self.open.append(Hypothesis([*tokens, token], total))
                places.append(parent)
        if self.open and self._is_settled():
            self.open, places = [], []
        return places

    def best(self) -> list[Hypothesis]:
        ranked = sorted(self._ended, key=lambda ended: ended[0])[: self._search.nbest]
        # Only weights that are not finite leave a search without any.
        return [hypothesis for _, hypothesis in ranked] or [Hypothesis([], -torch.inf)]

    def _is_settled(self) -> bool:
        """The best that an open hypothesis can do is to reach the limit at no further cost."""
        if len(self._ended) < self._search.nbest:
            return False
        to_beat = sorted(cost for cost, _ in self._ended)[self._search.nbest - 1]
        return self._search.stop_at_first or self._cost(self.open[0].log_probability, self._goal.limit) >= to_beat

    def _cost(self, log_probability: float, length: int) -> float:
        return self._search.penalties.cost(log_probability, length, self._goal.input_length)
