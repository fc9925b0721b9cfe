"""Batched beam search. A beam of one is greedy search, and with sampling each place in the beam is one sample.

A hypothesis that ends keeps its place, so the beam narrows until it is empty. The model computes only the open
hypotheses. Limits, stopping and random numbers are per sentence: what else is in the batch changes nothing.
"""

import bisect
import functools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sockeye_like.device import cuda

_LEAST_COLUMNS_TO_FOLD = 1024
_Ids = NDArray[np.integer]
_Numbers = NDArray[np.floating]


@dataclass(frozen=True)
class Penalties:
    """From a hypothesis's log-probability and length to the cost that ranks it. Lengths count the end symbol."""

    alpha: float = 1.0
    beta: float = 0.0
    brevity_weight: float = 0.0
    #: The expected output's length over the input's, for the brevity penalty
    length_ratio: float = 1.0

    def cost(self, log_probability: float, length: int, input_length: float) -> float:
        """The cost never rises with the length, which lets a search tell when no longer hypothesis can win."""
        return -log_probability / self._normalizer(length) + self.brevity(length, input_length)

    def log_probability(self, cost: float, length: int, input_length: float) -> float:
        """The inverse of `cost`."""
        return (self.brevity(length, input_length) - cost) * self._normalizer(length)

    def _normalizer(self, length: int) -> float:
        return math.pow((self.beta + length) / (self.beta + 1), self.alpha)

    def brevity(self, length: int, input_length: float) -> float:
        return self.brevity_weight * max(0.0, self.length_ratio * input_length / length - 1)


class Hypothesis(NamedTuple):
    """Its tokens lack the end symbol, and its log-probability includes it."""

    tokens: list[int]
    log_probability: float


@dataclass(frozen=True)
class Sampling:
    #: Draw among this many of the likeliest tokens; 0 means all
    top_n: int = 0
    temperature: float = 1.0
    #: Of those, among the fewest likeliest that hold this much probability
    top_p: float = 1.0
    #: And only among those that have at least this probability, or else the likeliest (Hewitt et al., 2022)
    epsilon: float = 0.0

    def draw(self, log_probabilities: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """One token for each of the (rows, draws) numbers in [0, 1), with its untempered log-probability."""
        values, tokens = log_probabilities, None
        if self.epsilon:
            values, tokens = likeliest(log_probabilities, int(1 / self.epsilon))
            values = values.masked_fill(values < values[:, :1].clamp(max=math.log(self.epsilon)), -torch.inf)
        elif self.top_n or self.top_p < 1:
            values, tokens = likeliest(log_probabilities, self.top_n or log_probabilities.shape[1])
        weights = (values.double() / self.temperature).softmax(1)
        if self.top_p < 1:
            weights = weights.masked_fill(weights.cumsum(1) - weights >= self.top_p, 0)
        totals = weights.cumsum(1)
        places = torch.searchsorted(totals, uniforms * totals[:, -1:], right=True).clamp(max=totals.shape[1] - 1)
        return values.gather(1, places), places if tokens is None else tokens.gather(1, places)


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
class SearchRequest:
    """What the search knows of one sentence."""

    #: The length that the brevity penalty compares with
    input_length: float
    #: The most tokens, with the end symbol, which is forced there at its true cost
    limit: int
    prefix: Sequence[int] = ()
    seed: str = ""
    #: A token to start from in place of the search's start symbol
    start: int | None = None
    #: For each target factor, what it must begin with
    factor_prefixes: Sequence[Sequence[int]] = ()
    #: Only `constrained_search` reads these.
    constraints: Constraints | None = None
    #: With constraints, tokens beyond so many gain nothing from the length penalty. 0 sets no bound.
    expected_length: int = 0
    #: For an engine that has lexicons: the name of the one to use, if any
    lexicon: str | None = None


@dataclass(frozen=True)
class Search:
    start: int
    end: int
    #: Ids never to emit. They are masked after the softmax, so that scores stay the model's.
    banned: Sequence[int]
    beam_size: int
    nbest: int = 1
    penalties: Penalties = Penalties()
    #: End a sentence as soon as it has `nbest` hypotheses, though a better one might follow.
    stop_at_first: bool = False
    sampling: Sampling | None = None
    #: For a model with vocabulary selection: the probability above which it keeps a token. None keeps all.
    selection_threshold: float | None = None
    #: Further ids with which the model may end
    other_ends: Sequence[int] = ()

    def with_one_end(self, log_probabilities: Tensor) -> Tensor:
        """In place, the end takes the log-probability of the likeliest end, and the others have none."""
        for other in self.other_ends:
            log_probabilities[:, self.end].clamp_(min=log_probabilities[:, other])
            log_probabilities[:, other] = -torch.inf
        return log_probabilities

    def start_of(self, request: SearchRequest) -> int:
        return self.start if request.start is None else request.start


def beam_search(
    stepper: Stepper,
    requests: Sequence[SearchRequest],
    search: Search,
    device: torch.device,
    at_each_step: Callable[[], None] = lambda: None,
) -> list[list[Hypothesis]]:
    """The best hypotheses of each sentence, best first."""
    beams, banned = _Beams(requests, search), cuda.indices(search.banned, device)
    while True:
        at_each_step()
        log_probabilities = search.with_one_end(stepper.step(cuda.indices(beams.newest, device)))
        rows, widths = beams.advance(*_choices(log_probabilities, beams, search, banned))
        if not rows:
            return beams.best()
        stepper.select(rows, widths)


def likeliest(log_probabilities: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """``topk`` of each row. On a CPU that is slow and a maximum fast, so most columns are ruled out by maxima."""
    rows, columns = log_probabilities.shape
    depth, offsets = _folding(columns)
    groups = columns // depth
    if not log_probabilities.is_cpu or columns < _LEAST_COLUMNS_TO_FOLD or depth == 1 or groups <= count:
        return log_probabilities.topk(min(count, columns))
    # The best tokens lie in the groups with the best maxima.
    best_groups = log_probabilities.view(rows, depth, groups).amax(1).topk(count).indices
    members = (best_groups[:, :, None] + offsets).flatten(1)
    values, places = log_probabilities.gather(1, members).topk(count)
    return values, members.gather(1, places)


@functools.lru_cache(maxsize=8)
def _folding(columns: int) -> tuple[int, Tensor]:
    """How many columns make a group, and their distances from its first."""
    depth = next(depth for depth in range(32, 0, -1) if columns % depth == 0)
    return depth, torch.arange(0, columns, columns // depth, device="cpu")


def _choices(log_probabilities: Tensor, beams: "_Beams", search: Search, banned: Tensor) -> tuple[_Numbers, _Ids]:
    """The log-probabilities and the tokens with which each open hypothesis may go on. The step's only wait is here."""
    forced, device = beams.forced(), banned.device
    costs = [] if forced is None else [log_probabilities.gather(1, cuda.indices(forced.clip(0)[:, None], device))]
    log_probabilities.index_fill_(1, banned, -torch.inf)
    if search.sampling:
        chosen = search.sampling.draw(log_probabilities, cuda.send(torch.from_numpy(beams.uniforms()), device))
    else:
        chosen = likeliest(log_probabilities, search.beam_size)
    values, tokens, *forced_values = cuda.fetch(*chosen, *costs)
    if forced is not None:
        rows = forced >= 0
        values[rows], tokens[rows] = forced_values[0][rows], forced[rows, None]
        if not search.sampling:
            values[rows, 1:] = -np.inf
    return values, tokens


class _Beams:
    """The open hypotheses of all sentences, a row each: sentence after sentence, and the likeliest first."""

    def __init__(self, requests: Sequence[SearchRequest], search: Search) -> None:
        self._requests, self._search = requests, search
        self._randoms = [random.Random(request.seed) for request in requests] if search.sampling else []
        self._limits = np.array([request.limit for request in requests])
        self._prefixes = np.full((len(requests), max(len(request.prefix) for request in requests)), -1)
        for row, request in zip(self._prefixes, requests, strict=True):
            row[: len(request.prefix)] = request.prefix
        self._first_forced_end = min(request.limit for request in requests) - 1
        self._ended: list[list[tuple[float, Hypothesis]]] = [[] for _ in requests]
        self._room = np.full(len(requests), search.beam_size)
        #: An open hypothesis with no more than this log-probability cannot win, and is dropped.
        self._least_hopeful = np.full(len(requests), -np.inf)
        #: The sentences that have rows, and the sentence of each row
        self._active = self._sentences = np.arange(len(requests))
        self._totals = np.zeros(len(requests))
        self._tokens = np.zeros((len(requests), 0), np.int64)
        self.newest = np.array([search.start_of(request) for request in requests])

    def forced(self) -> _Ids | None:
        """For each row, the token that it must take, or -1. None if all are free."""
        position = self._tokens.shape[1]
        if self._prefixes.shape[1] <= position < self._first_forced_end:
            return None
        forced = np.where(position + 1 >= self._limits, self._search.end, -1)
        if position < self._prefixes.shape[1]:
            forced = np.where(self._prefixes[:, position] < 0, forced, self._prefixes[:, position])
        return forced[self._sentences]

    def uniforms(self) -> _Numbers:
        """Only at the first step do all samples of a sentence share a row."""
        draws = range(1 if self._tokens.size else self._search.beam_size)
        return np.array([[self._randoms[sentence].random() for _ in draws] for sentence in self._sentences])

    def advance(self, values: _Numbers, tokens: _Ids) -> tuple[list[int], list[int]]:
        """Returns what `Stepper.select` takes."""
        totals, sentences = (self._totals[:, None] + values).ravel(), self._sentences.repeat(values.shape[1])
        ranks = np.arange(len(sentences)) - sentences.searchsorted(sentences)
        kept = np.lexsort((-totals, sentences))[ranks < self._room[sentences]]
        totals, sentences = totals[kept], sentences[kept]
        tokens, parents = tokens.ravel()[kept], kept // values.shape[1]
        is_open = tokens != self._search.end
        for place in (~is_open).nonzero()[0]:
            if totals[place] > -math.inf:
                self._end(sentences[place], Hypothesis(self._tokens[parents[place]].tolist(), float(totals[place])))
        is_open &= totals > self._least_hopeful[sentences]
        self._totals, self._sentences, self.newest = totals[is_open], sentences[is_open], tokens[is_open]
        parents, widths = parents[is_open], np.bincount(self._sentences, minlength=len(self._requests))[self._active]
        self._tokens = np.concatenate((self._tokens[parents], self.newest[:, None]), 1)
        self._active = self._active[widths > 0]
        return parents.tolist(), widths.tolist()

    def best(self) -> list[list[Hypothesis]]:
        # Only weights that are not finite leave a search without any.
        best = ([hypothesis for _, hypothesis in ended[: self._search.nbest]] for ended in self._ended)
        return [hypotheses or [Hypothesis([], -math.inf)] for hypotheses in best]

    def _end(self, sentence: int, hypothesis: Hypothesis) -> None:
        search, request, ended = self._search, self._requests[sentence], self._ended[sentence]
        cost = search.penalties.cost(hypothesis.log_probability, len(hypothesis.tokens) + 1, request.input_length)
        bisect.insort(ended, (cost, hypothesis))
        # Otherwise those that end too soon would use up the beam, and the brevity penalty would have nothing to choose.
        if not search.penalties.brevity(len(hypothesis.tokens) + 1, request.input_length):
            self._room[sentence] -= 1
        if len(ended) >= search.nbest:
            # The best that an open hypothesis can do is to reach the limit at no further cost.
            bound = search.penalties.log_probability(ended[search.nbest - 1][0], request.limit, request.input_length)
            self._least_hopeful[sentence] = math.inf if search.stop_at_first else bound
