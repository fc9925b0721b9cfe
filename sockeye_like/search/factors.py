"""Target factors beside a search. Each hypothesis takes the likeliest ones, which lag its words by a step."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sockeye_like.search.beam import Goal, Search, Stepper


class WithFactors:
    """`stepper` takes (rows, 1 + factors) tokens, and `predicted` then gives each factor's log-probabilities."""

    def __init__(
        self, stepper: Stepper, predicted: Callable[[], list[Tensor]], goals: Sequence[Goal], search: Search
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
