"""Beam search with phrases that the output must have, and others that it must not.

The beam is shared among hypotheses that have got differently far with the phrases (Post and Vilar, 2018), so that
those that have paid for one are not crowded out by those that have not yet.
"""

import collections
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from sockeye_like.device import cuda
from sockeye_like.search.beam import Constraints, Hypothesis, Search, SearchRequest, Stepper, likeliest

#: A narrower beam has no room for both kinds of hypothesis.
LEAST_BEAM_SIZE = 10


class _Path(NamedTuple):
    tokens: list[int]
    log_probability: float
    #: How many tokens of the phrases it still lacks
    missing: int
    #: How many it would lack after each token that begins or continues a phrase, and after any other
    wanted: dict[int, int]
    missing_otherwise: int


class _Candidate(NamedTuple):
    log_probability: float
    parent: int
    token: int


def constrained_search(
    stepper: Stepper,
    requests: Sequence[SearchRequest],
    search: Search,
    device: torch.device,
    at_each_step: Callable[[], None],
) -> list[list[Hypothesis]]:
    """As `beam_search`, for requests with constraints. A sentence has no hypothesis where they cannot be met."""
    banned = cuda.indices(search.banned, device)
    beams = active = [_Beam(request, search) for request in requests]
    tokens = [search.start_of(request) for request in requests]
    while True:
        at_each_step()
        log_probabilities = search.with_one_end(stepper.step(cuda.indices(tokens, device)))
        # A phrase may need a token that the model would never choose, so these are read before any is banned.
        asked = [beam.tokens_to_try(path) for beam in active for path in beam.open]
        places = [row for row, tried in enumerate(asked) for _ in tried], [token for tried in asked for token in tried]
        tried_values = log_probabilities[cuda.indices(places[0], device), cuda.indices(places[1], device)]
        log_probabilities.index_fill_(1, banned, -torch.inf)
        fetched = cuda.fetch(tried_values, *likeliest(log_probabilities, search.beam_size))
        asked_values, best_values, best_tokens = (array.tolist() for array in fetched)
        values, choices = iter(asked_values), iter(zip(asked, best_tokens, best_values, strict=True))
        rows, first_row = list[int](), 0
        for beam in active:
            beam_choices = [
                {
                    **(dict(zip(best, likely, strict=True)) if beam.is_free else {}),
                    **{token: next(values) for token in tried},
                }
                for _, (tried, best, likely) in zip(beam.open, choices, strict=False)
            ]
            rows += [first_row + parent for parent in beam.advance(beam_choices)]
            first_row += len(beam_choices)
        if not rows:
            return [beam.best() for beam in beams]
        stepper.select(rows, [len(beam.open) for beam in active])
        active = [beam for beam in active if beam.open]
        tokens = [path.tokens[-1] for beam in active for path in beam.open]


class _Beam:
    def __init__(self, request: SearchRequest, search: Search) -> None:
        assert request.constraints
        self._request, self._search, self._constraints = request, search, request.constraints
        self.open = list(filter(None, [_path(self._constraints, [], 0.0)]))
        self._ended: list[tuple[float, Hypothesis]] = []

    @property
    def is_free(self) -> bool:
        return len(self.open[0].tokens) >= len(self._request.prefix)

    def tokens_to_try(self, path: _Path) -> list[int]:
        return [*path.wanted, self._search.end] if self.is_free else [self._request.prefix[len(path.tokens)]]

    def advance(self, choices: Sequence[dict[int, float]]) -> list[int]:
        """Returns, for each hypothesis that is open afterwards, its parent's place before."""
        search, request = self._search, self._request
        missing: dict[_Candidate, int] = {}
        for parent, (path, values) in enumerate(zip(self.open, choices, strict=True)):
            for token, value in values.items():
                if token != search.end:
                    candidate = _Candidate(path.log_probability + value, parent, token)
                    missing[candidate] = path.wanted.get(token, path.missing_otherwise)
                elif not path.missing and value > -math.inf:
                    self._end(Hypothesis(path.tokens, path.log_probability + value))
        least, room = -math.inf, request.limit - len(self.open[0].tokens) - 2
        if len(self._ended) >= search.nbest:
            cost = self._ended[search.nbest - 1][0]
            bound = search.penalties.log_probability(cost, self._counted(request.limit), request.input_length)
            least = math.inf if search.stop_at_first else bound
        candidates = sorted((candidate for candidate in missing if candidate.log_probability > least), reverse=True)
        # The tokens predict what a candidate lacks, but its text decides. That is slow, so only the chosen are checked.
        paths: dict[_Candidate, _Path] = {}
        while True:
            fitting = [candidate for candidate in candidates if missing[candidate] <= room]
            chosen = _share_beam(fitting, missing, search.beam_size)
            if not (unchecked := [candidate for candidate in chosen if candidate not in paths]):
                self.open = [paths[candidate] for candidate in chosen]
                return [candidate.parent for candidate in chosen]
            for candidate in unchecked:
                tokens = [*self.open[candidate.parent].tokens, candidate.token]
                if new := _path(self._constraints, tokens, candidate.log_probability):
                    paths[candidate] = new
                missing[candidate] = new.missing if new else room + 1

    def _counted(self, length: int) -> int:
        """The length is capped, or idle words would pay by spreading the phrases' cost over more tokens."""
        return min(length, self._request.expected_length or length)

    def best(self) -> list[Hypothesis]:
        return [hypothesis for _, hypothesis in self._ended[: self._search.nbest]]

    def _end(self, hypothesis: Hypothesis) -> None:
        cost = self._search.penalties.cost(
            hypothesis.log_probability, self._counted(len(hypothesis.tokens) + 1), self._request.input_length
        )
        self._ended = sorted([*self._ended, (cost, hypothesis)])[: self._search.nbest]


def _share_beam(candidates: Sequence[_Candidate], missing: Mapping[_Candidate, int], size: int) -> list[_Candidate]:
    """`candidates` come likeliest first. Every group that is equally advanced gets a place before any gets a second."""
    groups = collections.defaultdict[int, list[_Candidate]](list)
    for candidate in candidates:
        groups[missing[candidate]].append(candidate)
    in_order = [groups[count] for count in sorted(groups)]
    if len(groups) <= size:
        return [candidate for rank in itertools.zip_longest(*in_order) for candidate in rank if candidate][:size]
    # With too many groups, those stay that paid least for their progress, measured against the most advanced.
    leader, likeliest = in_order[0][0], candidates[0]
    price = (likeliest.log_probability - leader.log_probability) / max(1, missing[likeliest] - missing[leader])
    others = sorted((group[0] for group in in_order[1:]), key=lambda top: price * missing[top] - top.log_probability)
    return [leader, *others[: size - 1]]


def _path(constraints: Constraints, tokens: list[int], log_probability: float) -> _Path | None:
    """The path of these tokens, or None if they have a phrase to avoid."""
    lacking = constraints.lacking(tokens)
    if lacking is None:
        return None
    total, wanted, longest_begun = sum(map(len, lacking)), dict[int, int](), 0
    for phrase in lacking:
        # Each beginning of the phrase that the hypothesis ends with, the empty one included
        for size in (size for size in range(len(phrase)) if not size or tokens[-size:] == phrase[:size]):
            wanted[phrase[size]] = min(total - size - 1, wanted.get(phrase[size], total))
            longest_begun = max(longest_begun, size)
    return _Path(tokens, log_probability, total - longest_begun, wanted, total)
