"""Searching and scoring with our own model, or with an ensemble of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sockeye_like.data.vocabulary import BOS, EOS, PAD
from sockeye_like.models.encoder_decoder import EncoderDecoder
from sockeye_like.search.beam import Goal, Search, beam_search
from sockeye_like.search.ensemble import Ensemble, combine
from sockeye_like.search.scoring import Hypothesis
from sockeye_like.tasks.translation.engine import Ids

_ROWS_SCORED_AT_ONCE = 512


@dataclass(frozen=True)
class TorchEngine:
    models: Sequence[EncoderDecoder]
    ensemble_mode: str = "linear"

    @torch.inference_mode()
    def search(
        self, sources: Sequence[Ids], goals: Sequence[Goal], search: Search, at_each_step: Callable[[], None]
    ) -> list[list[Hypothesis]]:
        source = self._padded([[*ids, EOS] for ids in sources])
        members = [_Stepper(model, source) for model in self.models]
        return beam_search(Ensemble(members, self.ensemble_mode), goals, search, source.device, at_each_step)

    @torch.inference_mode()
    def log_probabilities(self, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[float]:
        source, target = self._padded([[*ids, EOS] for ids in sources]), self._padded([[BOS, *ids] for ids in targets])
        labels = self._padded([[*ids, EOS] for ids in targets])
        real = labels[:, :, 0] != PAD
        slices = [model(source, target)[0][real].split(_ROWS_SCORED_AT_ONCE) for model in self.models]
        picked = []
        for rows, *hidden in zip(labels[real].split(_ROWS_SCORED_AT_ONCE), *slices, strict=True):
            each = [model.log_probabilities(states) for model, states in zip(self.models, hidden, strict=True)]
            picked.append(combine(each, self.ensemble_mode).gather(1, rows))
        sentences = torch.cat(picked).cpu().double().split([len(ids) + 1 for ids in targets])
        return [float(sentence.sum()) for sentence in sentences]

    def _padded(self, rows: Sequence[list[int]]) -> Tensor:
        width, device = max(map(len, rows)), self.models[0].source_embedding.weight.device
        return torch.tensor([row + [PAD] * (width - len(row)) for row in rows], device=device)[:, :, None]


class _Stepper:
    def __init__(self, model: EncoderDecoder, source: Tensor) -> None:
        self._model = model
        self._cache = model.start(source)

    def step(self, tokens: Tensor) -> Tensor:
        return self._model.step(tokens, self._cache)

    def select(self, rows: Sequence[int], widths: Sequence[int]) -> None:
        self._cache.select(rows, widths)
