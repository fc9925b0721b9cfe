"""Batched beam search. A beam of one is greedy search, and with sampling each place in the beam is one sample.

A hypothesis that ends keeps its place, so the beam narrows until it is empty. The model computes only the open
hypotheses. Limits, stopping and random numbers are per sentence: what else is in the batch changes nothing.
"""

import bisect
import itertools
import math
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
        """Go on with these rows. `widths` counts them for each sentence; one with 0 has ended, and leaves the batch."""


class Constraints(Protocol):
    def lacking(self, ids: Sequence[int]) -> list[list[int]] | None:
        """The ids of each phrase that an output must have and these do not, or None if they have one to avoid."""


@dataclass(frozen=True)
class Goal:
    """What the search knows of one sentence."""

    input_length: int
    #: In tokens, with the end symbol, which is forced there at its true cost
    limit: int
    prefix: Sequence[int] = ()
    seed: str = ""
    #: In place of the search's start symbol
    start: int | None = None
    #: For each target factor, what it must begin with
    factor_prefixes: Sequence[Sequence[int]] = ()
    #: For `constrained_search`
    constraints: Constraints | None = None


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
    tokens = [search.start if goal.start is None else goal.start for goal in goals]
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


#: The log-probabilities and the tokens with which one hypothesis may go on
_Choices = tuple[list[float], list[int]]


def _choices(log_probabilities: Tensor, beams: list["_Beam"], search: Search, banned: Tensor) -> list[list[_Choices]]:
    """For each beam, for each of its open hypotheses."""
    starts = list(itertools.accumulate((len(beam.open) for beam in beams), initial=0))
    forced = {
        start + place: token
        for start, beam in zip(starts, beams, strict=False)
        if (token := beam.forced_token) is not None
        for place in range(len(beam.open))
    }
    forced_values = log_probabilities[list(forced), list(forced.values())].tolist() if forced else []
    log_probabilities.index_fill_(1, banned, -torch.inf)
    if search.sampling:
        uniforms = [[beam.random.random() for _ in range(search.beam_size)] for beam in beams for _ in beam.open]
        chances = torch.tensor(uniforms, dtype=torch.float64, device=banned.device)
        values, tokens = search.sampling.draw(log_probabilities, chances)
    else:
        values, tokens = likeliest(log_probabilities, search.beam_size)
    choices = list(zip(values.tolist(), tokens.tolist(), strict=True))
    copies = search.beam_size if search.sampling else 1
    for (row, token), value in zip(forced.items(), forced_values, strict=True):
        choices[row] = [value] * copies, [token] * copies
    return [choices[start:end] for start, end in itertools.pairwise(starts)]


class _Beam:
    """One sentence's hypotheses."""

    def __init__(self, goal: Goal, search: Search) -> None:
        self.open = [Hypothesis([], 0.0)]
        self.random = random.Random(goal.seed)
        self._goal = goal
        self._search = search
        self._ended: list[tuple[float, Hypothesis]] = []
        self._room = search.beam_size
        #: An open hypothesis with no more than this log-probability cannot win, and is dropped.
        self._least_hopeful = -math.inf

    @property
    def forced_token(self) -> int | None:
        position = len(self.open[0].tokens)
        if position < len(self._goal.prefix):
            return self._goal.prefix[position]
        return self._search.end if position + 1 >= self._goal.limit else None

    def advance(self, choices: list[_Choices]) -> list[int]:
        """Returns, for each hypothesis that is open afterwards, its parent's place before."""
        search, parents = self._search, self.open
        # A sample goes on with its own one draw; only at the first step do all of them share a parent.
        each = 1 if search.sampling and parents[0].tokens else self._room
        candidates = [
            (so_far + value, parent, token)
            for parent, ((_, so_far), (values, tokens)) in enumerate(zip(parents, choices, strict=True))
            for value, token in zip(values[:each], tokens, strict=False)
        ]
        candidates.sort(reverse=True)
        going_on = []
        for total, parent, token in candidates[: self._room]:
            if token != search.end:
                going_on.append((total, parent, token))
            elif total > -math.inf:
                self._end(Hypothesis(parents[parent].tokens, total))
        going_on = [candidate for candidate in going_on if candidate[0] > self._least_hopeful]
        self.open = [Hypothesis([*parents[parent].tokens, token], total) for total, parent, token in going_on]
        return [parent for _, parent, _ in going_on]

    def best(self) -> list[Hypothesis]:
        # Only weights that are not finite leave a search without any.
        return [hypothesis for _, hypothesis in self._ended[: self._search.nbest]] or [Hypothesis([], -math.inf)]

    def _end(self, hypothesis: Hypothesis) -> None:
        search, goal = self._search, self._goal
        cost = search.penalties.cost(hypothesis.log_probability, len(hypothesis.tokens) + 1, goal.input_length)
        bisect.insort(self._ended, (cost, hypothesis))
        self._room -= 1
        if len(self._ended) >= search.nbest:
            # The best that an open hypothesis can do is to reach the limit at no further cost.
            bound = search.penalties.log_probability(self._ended[search.nbest - 1][0], goal.limit, goal.input_length)
            self._least_hopeful = math.inf if search.stop_at_first else bound
