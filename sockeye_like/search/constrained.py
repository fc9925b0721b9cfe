"""Beam search with phrases that the output must have, and others that it must not.

The beam is shared among hypotheses that have got differently far with the phrases (Post and Vilar, 2018), so that
those that have paid for one are not crowded out by those that have not yet.
"""

import collections
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from sockeye_like.runtime import cuda
from sockeye_like.search.beam import Constraints, Goal, Search, Stepper
from sockeye_like.search.choices import likeliest
from sockeye_like.search.scoring import Hypothesis

#: A narrower beam has no room for both kinds of hypothesis.
LEAST_BEAM_SIZE = 10


class _Path(NamedTuple):
    tokens: list[int]
    log_probability: float
    #: How many tokens of the phrases it still lacks, and those that would make it fewer
    missing: int
    wanted: list[int]


def constrained_search(
    stepper: Stepper, goals: Sequence[Goal], search: Search, device: torch.device, at_each_step: Callable[[], None]
) -> list[list[Hypothesis]]:
    """As `beam_search`, for goals with constraints. A sentence has no hypothesis where they cannot be met."""
    banned = cuda.indices(search.banned, device)
    beams = active = [_Beam(goal, search) for goal in goals]
    tokens = [search.start_of(goal) for goal in goals]
    while True:
        at_each_step()
        log_probabilities = stepper.step(cuda.indices(tokens, device))
        # A phrase may need a token that the model would never choose, so these are read before any is banned.
        asked = [beam.tokens_to_try(path) for beam in active for path in beam.open]
        places = [row for row, own in enumerate(asked) for _ in own], [token for own in asked for token in own]
        tried_values = log_probabilities[cuda.indices(places[0], device), cuda.indices(places[1], device)]
        log_probabilities.index_fill_(1, banned, -torch.inf)
        fetched = cuda.fetch(tried_values, *likeliest(log_probabilities, search.beam_size))
        asked_values, best_values, best_tokens = (one.tolist() for one in fetched)
        values, choices = iter(asked_values), iter(zip(asked, best_tokens, best_values, strict=True))
        rows, first_row = list[int](), 0
        for beam in active:
            own = [
                {
                    **(dict(zip(best, likely, strict=True)) if beam.is_free else {}),
                    **{one: next(values) for one in tried},
                }
                for _, (tried, best, likely) in zip(beam.open, choices, strict=False)
            ]
            rows += [first_row + parent for parent in beam.advance(own)]
            first_row += len(own)
        if not rows:
            return [beam.best() for beam in beams]
        stepper.select(rows, [len(beam.open) for beam in active])
        active = [beam for beam in active if beam.open]
        tokens = [path.tokens[-1] for beam in active for path in beam.open]


class _Beam:
    def __init__(self, goal: Goal, search: Search) -> None:
        assert goal.constraints
        self._goal, self._search, self._constraints = goal, search, goal.constraints
        self.open = list(filter(None, [_path(self._constraints, [], 0.0)]))
        self._ended: list[tuple[float, Hypothesis]] = []

    @property
    def is_free(self) -> bool:
        return len(self.open[0].tokens) >= len(self._goal.prefix)

    def tokens_to_try(self, path: _Path) -> list[int]:
        return [*path.wanted, self._search.end] if self.is_free else [self._goal.prefix[len(path.tokens)]]

    def advance(self, choices: Sequence[dict[int, float]]) -> list[int]:
        """Returns, for each hypothesis that is open afterwards, its parent's place before."""
        search, goal = self._search, self._goal
        candidates = []
        for parent, (path, own) in enumerate(zip(self.open, choices, strict=True)):
            for token, value in own.items():
                if token != search.end:
                    candidates.append((path.log_probability + value, parent, token))
                elif not path.missing and value > -math.inf:
                    self._end(Hypothesis(path.tokens, path.log_probability + value))
        least, room = -math.inf, goal.limit - len(self.open[0].tokens) - 2
        if len(self._ended) >= search.nbest:
            bound = search.penalties.log_probability(self._ended[search.nbest - 1][0], goal.limit, goal.input_length)
            least = math.inf if search.stop_at_first else bound
        # Every group of equally advanced hypotheses gets a place before any gets a second.
        ranked, sizes = [], collections.Counter[int]()
        for total, parent, token in sorted(candidates, reverse=True):
            new = _path(self._constraints, [*self.open[parent].tokens, token], total) if total > least else None
            if new and new.missing <= room:
                ranked.append((sizes[new.missing], new.missing, parent, new))
                sizes[new.missing] += 1
        ranked.sort(key=lambda one: one[:2])
        if len(sizes) > search.beam_size:
            # With more groups than places, both ends must stay: the one that has most, and the likeliest.
            firsts = ranked[: len(sizes)]
            ranked = firsts[:1] + sorted(firsts[1:], key=lambda one: -one[3].log_probability)
        self.open = [path for *_, path in ranked[: search.beam_size]]
        return [parent for _, _, parent, _ in ranked[: search.beam_size]]

    def best(self) -> list[Hypothesis]:
        return [hypothesis for _, hypothesis in self._ended[: self._search.nbest]]

    def _end(self, hypothesis: Hypothesis) -> None:
        cost = self._search.penalties.cost(
            hypothesis.log_probability, len(hypothesis.tokens) + 1, self._goal.input_length
        )
        self._ended = sorted([*self._ended, (cost, hypothesis)])[: self._search.nbest]


def _path(constraints: Constraints, tokens: list[int], log_probability: float) -> _Path | None:
    """None if it has a phrase to avoid."""
    lacking = constraints.lacking(tokens)
    if lacking is None:
        return None
    # For each phrase, how much of its beginning the hypothesis ends with
    begun = [max(size for size in range(len(one)) if not size or tokens[-size:] == one[:size]) for one in lacking]
    wanted = [one[size] for one, own in zip(lacking, begun, strict=True) for size in {0, own}]
    return _Path(tokens, log_probability, sum(map(len, lacking)) - max(begun, default=0), list(dict.fromkeys(wanted)))
