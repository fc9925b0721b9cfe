"""What beam search steps through: one model, an ensemble, a fused language model, target factors or a shortlist."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sockeye_like.device import cuda
from sockeye_like.nn.fast_paths import DecodingLinear
from sockeye_like.search.beam import Hypothesis, Search, SearchRequest, Stepper, beam_search

OutputLayer = Callable[[Tensor], Tensor]
#: A shortlist is padded to a multiple of this, on which products and `likeliest` are fastest.
_MULTIPLE = 32


def log_softmax_of(output: OutputLayer, hidden: Tensor) -> Tensor:
    return output(hidden).log_softmax(-1, dtype=torch.float32)


def combine(log_probabilities: Sequence[Tensor], mode: str) -> Tensor:
    """linear averages probabilities; log_linear averages their logarithms and normalizes again."""
    if len(log_probabilities) == 1:
        return log_probabilities[0]
    stacked = torch.stack(list(log_probabilities))
    return stacked.logsumexp(0) - math.log(len(stacked)) if mode == "linear" else stacked.mean(0).log_softmax(-1)


class OneModel:
    """`decoding` steps to hidden states, and `output` makes logits of them."""

    def __init__(self, decoding: Stepper, output: OutputLayer) -> None:
        self._decoding, self._output = decoding, output

    def step(self, tokens: Tensor) -> Tensor:
        #: The hidden states of the latest step
        self.hidden = self._decoding.step(tokens)
        return log_softmax_of(self._output, self.hidden)

    def select(self, rows: Sequence[int], widths: Sequence[int]) -> None:
        self._decoding.select(rows, widths)


class Ensemble:
    def __init__(self, members: Sequence[Stepper], mode: str) -> None:
        self._members, self._mode = members, mode

    def step(self, tokens: Tensor) -> Tensor:
        return combine([member.step(tokens) for member in self._members], self._mode)

    def select(self, rows: Sequence[int], widths: Sequence[int]) -> None:
        for member in self._members:
            member.select(rows, widths)


class Fusion:
    """Shallow fusion: a language model's weighted log-probabilities are added at each step."""

    def __init__(self, main: Stepper, language_model: Stepper, weight: float) -> None:
        self._main, self._language_model, self._weight = main, language_model, weight

    def step(self, tokens: Tensor) -> Tensor:
        return self._main.step(tokens).add(self._language_model.step(tokens), alpha=self._weight)

    def select(self, rows: Sequence[int], widths: Sequence[int]) -> None:
        self._main.select(rows, widths)
        self._language_model.select(rows, widths)


class WithFactors:
    """Each hypothesis takes the likeliest target factors, which lag its words by a step.

    `stepper` takes (rows, 1 + factors) tokens, and `predicted` then gives each factor's log-probabilities.
    """

    def __init__(
        self, stepper: Stepper, predicted: Callable[[], list[Tensor]], requests: Sequence[SearchRequest], search: Search
    ) -> None:
        self._stepper, self._predicted, self._requests, self._search = stepper, predicted, requests, search
        #: Each row's sentence, followed by its tokens
        self._paths: list[tuple[int, ...]] = [(sentence,) for sentence in range(len(requests))]
        self._chosen: dict[tuple[int, ...], tuple[list[int], list[float]]] = {}

    def step(self, tokens: Tensor) -> Tensor:
        start, count = self._search.start, len(self._requests[0].factor_prefixes)
        before = [self._chosen[path][0] if len(path) > 1 else [start] * count for path in self._paths]
        self._paths = [(*path, token) for path, token in zip(self._paths, tokens.tolist(), strict=True)]
        log_probabilities = self._stepper.step(torch.cat((tokens[:, None], tokens.new_tensor(before)), 1))
        ids, values = [], []
        for number, choices in enumerate(self._predicted()):
            forced = tokens.new_tensor([self._forced(path, number) for path in self._paths])
            ids.append(choices.argmax(1).where(forced < 0, forced))
            values.append(choices.gather(1, ids[-1][:, None])[:, 0])
        rows = zip(torch.stack(ids, 1).tolist(), torch.stack(values, 1).tolist(), strict=True)
        self._chosen.update(zip(self._paths, rows, strict=True))
        return log_probabilities

    def select(self, rows: Sequence[int], widths: Sequence[int]) -> None:
        self._paths = [self._paths[row] for row in rows]
        self._stepper.select(rows, widths)

    def factors_of(self, sentence: int, tokens: Sequence[int]) -> tuple[list[list[int]], list[float]]:
        """For each factor of a hypothesis that has ended: its ids, and its log-probability."""
        steps = [self._chosen[(sentence, self._search.start, *tokens[:end])] for end in range(len(tokens) + 1)]
        ids, values = (zip(*column, strict=True) for column in zip(*steps, strict=True))
        return [list(factor[1:]) for factor in ids], list(map(sum, values))

    def _forced(self, path: tuple[int, ...], number: int) -> int:
        prefix, words = self._requests[path[0]].factor_prefixes[number], len(path) - 2
        return prefix[words - 1] if 0 < words <= len(prefix) else -1


class Shortlist:
    """Searches one batch among a few of the vocabulary's tokens, which spares most of the output layer.

    Logits are computed for the tokens of all its sentences, and each sentence then sees only those that it is allowed.
    The search knows a token by its place among the batch's.
    """

    def __init__(
        self, allowed: NDArray[np.bool_], requests: Sequence[SearchRequest], search: Search, device: torch.device
    ) -> None:
        """`allowed` is (sentences, vocabulary). It gains what the search is given or forced to take."""
        for row, request in zip(allowed, requests, strict=True):
            row[[search.start_of(request), search.end, *search.other_ends, *request.prefix]] = True
        ids = np.flatnonzero(allowed.any(0))
        spare = -len(ids) % _MULTIPLE
        self._ids, self._device = ids, device
        self._columns = cuda.indices(np.pad(ids, (0, spare)), device)
        mask = np.where(np.pad(allowed[:, ids], ((0, 0), (0, spare))), np.float32(0), np.float32(-np.inf))
        #: A row for each hypothesis
        self._mask = cuda.send(torch.from_numpy(mask), device)
        self._widths: Sequence[int] = [1] * len(allowed)

    def output(self, layer: OutputLayer) -> OutputLayer:
        if not isinstance(layer, DecodingLinear):
            # An adapter or int8 weights cannot be sliced.
            return lambda hidden: layer(hidden).index_select(1, self._columns).float().add_(self._mask)
        weight = layer.weight.index_select(0, self._columns)
        bias = None if layer.bias is None else layer.bias.index_select(0, self._columns)
        # Not through oneDNN, which would compile a kernel for nearly every step, as no two shortlists are as wide.
        return lambda hidden: nn.functional.linear(hidden, weight, bias).float().add_(self._mask)

    def search(
        self, stepper: Stepper, requests: Sequence[SearchRequest], search: Search, at_each_step: Callable[[], None]
    ) -> list[list[Hypothesis]]:
        """`stepper` takes the vocabulary's ids, and its output layers come from `output`."""
        self._stepper = stepper
        starts = self._places([search.start_of(request) for request in requests])
        requests = [
            dataclasses.replace(request, start=start, prefix=self._places(request.prefix))
            for request, start in zip(requests, starts, strict=True)
        ]
        (end,), banned = self._places([search.end]), np.flatnonzero(np.isin(self._ids, search.banned)).tolist()
        search = dataclasses.replace(search, end=end, banned=banned, other_ends=self._places(search.other_ends))
        return [
            [hypothesis._replace(tokens=self._ids[hypothesis.tokens].tolist()) for hypothesis in hypotheses]
            for hypotheses in beam_search(self, requests, search, self._device, at_each_step)
        ]

    def step(self, tokens: Tensor) -> Tensor:
        return self._stepper.step(self._columns.index_select(0, tokens))

    def select(self, rows: Sequence[int], widths: Sequence[int]) -> None:
        self._stepper.select(rows, widths)
        # The hypotheses of a sentence have the same mask, so it moves only when their numbers change.
        if widths != self._widths:
            self._mask = self._mask.index_select(0, cuda.indices(rows, self._device))
            self._widths = [width for width in widths if width]

    def _places(self, ids: Sequence[int]) -> list[int]:
        places: list[int] = self._ids.searchsorted(ids).tolist()
        return places
