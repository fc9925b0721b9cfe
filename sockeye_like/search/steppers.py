"""What beam search steps through: one model, an ensemble, a fused language model, or a model with target factors."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sockeye_like.search.beam import Search, SearchRequest, Stepper

OutputLayer = Callable[[Tensor], Tensor]


def log_softmax_of(output: OutputLayer, hidden: Tensor) -> Tensor:
    return output(hidden).log_softmax(-1, dtype=torch.float32)


class OneModel:
    """`decoding` steps to hidden states, and `output` makes logits of them."""

    def __init__(self, decoding: Stepper, output: OutputLayer) -> None:
        self._decoding, self._output = decoding, output

    def step(self, tokens: Tensor) -> Tensor:
        #: Of the latest step
        self.hidden = self._decoding.step(tokens)
        return log_softmax_of(self._output, self.hidden)

    def select(self, rows: Sequence[int], widths: Sequence[int]) -> None:
        self._decoding.select(rows, widths)


def combine(log_probabilities: Sequence[Tensor], mode: str) -> Tensor:
    """linear averages probabilities; log_linear averages their logarithms and normalizes again."""
    if len(log_probabilities) == 1:
        return log_probabilities[0]
    stacked = torch.stack(list(log_probabilities))
    return stacked.logsumexp(0) - math.log(len(stacked)) if mode == "linear" else stacked.mean(0).log_softmax(-1)


class Ensemble:
    def __init__(self, members: Sequence[Stepper], mode: str) -> None:
        self._members = members
        self._mode = mode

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
        self, stepper: Stepper, predicted: Callable[[], list[Tensor]], goals: Sequence[SearchRequest], search: Search
    ) -> None:
        self._stepper, self._predicted, self._goals, self._search = stepper, predicted, goals, search
        #: Of each row: its sentence, then its tokens
        self._paths: list[tuple[int, ...]] = [(sentence,) for sentence in range(len(goals))]
        self._chosen: dict[tuple[int, ...], tuple[list[int], list[float]]] = {}

    def step(self, tokens: Tensor) -> Tensor:
        start, count = self._search.start, len(self._goals[0].factor_prefixes)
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

    def of(self, sentence: int, tokens: Sequence[int]) -> tuple[list[list[int]], list[float]]:
        """For each factor of a hypothesis that has ended: its ids, and its log-probability."""
        steps = [self._chosen[(sentence, self._search.start, *tokens[:end])] for end in range(len(tokens) + 1)]
        ids, values = (zip(*column, strict=True) for column in zip(*steps, strict=True))
        return [list(own[1:]) for own in ids], list(map(sum, values))

    def _forced(self, path: tuple[int, ...], number: int) -> int:
        prefix, words = self._goals[path[0]].factor_prefixes[number], len(path) - 2
        return prefix[words - 1] if 0 < words <= len(prefix) else -1
