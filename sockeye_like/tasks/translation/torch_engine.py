"""Searching and scoring with our own model, or with an ensemble of them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sockeye_like.data.vocabulary import BOS, EOS, PAD
from sockeye_like.models.encoder_decoder import EncoderDecoder
from sockeye_like.models.incremental import Decoding, IncrementalDecoder
from sockeye_like.search.beam import Goal, Search, beam_search
from sockeye_like.search.ensemble import Ensemble, combine
from sockeye_like.search.scoring import Hypothesis
from sockeye_like.tasks.translation.engine import Ids

_ROWS_SCORED_AT_ONCE = 512


class TorchEngine:
    """It holds the weights as they are now, so make a new one after they change."""

    def __init__(self, models: Sequence[EncoderDecoder], ensemble_mode: str = "linear") -> None:
        self.models = models
        self.ensemble_mode = ensemble_mode
        self._decoders = [IncrementalDecoder(model.target_embedding, model.decoder, model.output) for model in models]

    @torch.inference_mode()
    def search(
        self, sources: Sequence[Ids], goals: Sequence[Goal], search: Search, at_each_step: Callable[[], None]
    ) -> list[list[Hypothesis]]:
        source = self._padded([[*ids, EOS] for ids in sources])
        members = [
            Decoding(decoder, *model.encode(source)) for model, decoder in zip(self.models, self._decoders, strict=True)
        ]
        return beam_search(Ensemble(members, self.ensemble_mode), goals, search, source.device, at_each_step)

    @torch.inference_mode()
    def log_probabilities(self, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[float]:
        source, target = self._padded([[*ids, EOS] for ids in sources]), self._padded([[BOS, *ids] for ids in targets])
        labels = self._padded([[*ids, EOS] for ids in targets])
        real = labels[:, :, 0] != PAD
        slices = [model(source, target)[0][real].split(_ROWS_SCORED_AT_ONCE) for model in self.models]
        picked = []
        for rows, *hidden in zip(labels[real].split(_ROWS_SCORED_AT_ONCE), *slices, strict=True):
            each = [one.log_probabilities(states) for one, states in zip(self._decoders, hidden, strict=True)]
            picked.append(combine(each, self.ensemble_mode).gather(1, rows))
        sentences = torch.cat(picked).cpu().double().split([len(ids) + 1 for ids in targets])
        return [float(sentence.sum()) for sentence in sentences]

    def _padded(self, rows: Sequence[list[int]]) -> Tensor:
        width, device = max(map(len, rows)), self.models[0].source_embedding.weight.device
        return torch.tensor([row + [PAD] * (width - len(row)) for row in rows], device=device)[:, :, None]
