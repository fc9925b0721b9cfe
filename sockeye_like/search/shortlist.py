"""Searching among a few of the vocabulary's tokens, which spares most of the output layer."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sockeye_like.device import cuda
from sockeye_like.nn.products import DecodingLinear
from sockeye_like.search.beam import Search, SearchRequest, Stepper, beam_search
from sockeye_like.search.scoring import Hypothesis
from sockeye_like.search.steppers import OutputLayer

#: Products and the search for the likeliest tokens are fastest on such widths.
_MULTIPLE = 32


class Shortlist:
    """One batch's. Logits are computed for the tokens of all its sentences, and each sentence then sees only its own.

    The search knows a token by its place among those.
    """

    def __init__(
        self, allowed: NDArray[np.bool_], goals: Sequence[SearchRequest], search: Search, device: torch.device
    ) -> None:
        """`allowed` is (sentences, vocabulary). It gains what the search is given or forced to take."""
        for own, goal in zip(allowed, goals, strict=True):
            own[[search.start_of(goal), search.end, *goal.prefix]] = True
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
        self, stepper: Stepper, goals: Sequence[SearchRequest], search: Search, at_each_step: Callable[[], None]
    ) -> list[list[Hypothesis]]:
        """`stepper` takes the vocabulary's ids, and its output layers come from `output`."""
        self._stepper = stepper
        starts = self._places([search.start_of(goal) for goal in goals])
        goals = [
            dataclasses.replace(goal, start=start, prefix=self._places(goal.prefix))
            for goal, start in zip(goals, starts, strict=True)
        ]
        (end,), banned = self._places([search.end]), np.flatnonzero(np.isin(self._ids, search.banned)).tolist()
        found = beam_search(
            self, goals, dataclasses.replace(search, end=end, banned=banned), self._device, at_each_step
        )
        return [[one._replace(tokens=self._ids[one.tokens].tolist()) for one in own] for own in found]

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
