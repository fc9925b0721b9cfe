"""Searching and scoring with our own model, or with an ensemble of them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from sockeye_like.data.corpus import ParallelCorpus, Sequences
from sockeye_like.models.encoder_decoder import EncoderDecoder
from sockeye_like.models.incremental import Decoding, IncrementalDecoder
from sockeye_like.search.beam import Goal, Search, Stepper, beam_search
from sockeye_like.search.ensemble import Ensemble, combine
from sockeye_like.search.factors import WithFactors
from sockeye_like.search.fusion import Fusion
from sockeye_like.search.scoring import Hypothesis
from sockeye_like.tasks.translation.batches import Framing, load_batch
from sockeye_like.tasks.translation.engine import Found, Line

_ROWS_SCORED_AT_ONCE = 512


class TorchEngine:
    """It holds the weights as they are now, so make a new one after they change."""

    def __init__(
        self,
        models: Sequence[EncoderDecoder],
        framing: Framing,
        ensemble_mode: str = "linear",
        fused: tuple[EncoderDecoder, float] | None = None,
    ) -> None:
        """`fused` is a language model and its weight, for searching."""
        self.models, self.ensemble_mode = models, ensemble_mode
        self._framing = framing
        self._device = models[0].target_embedding.weight.device
        self._decoders = list(map(_incremental, models))
        self._fused = fused and (_incremental(fused[0]), fused[1])

    @torch.inference_mode()
    def search(
        self, sources: Sequence[Line], goals: Sequence[Goal], search: Search, at_each_step: Callable[[], None]
    ) -> list[list[Found]]:
        source = self._framing.padded_source(Sequences.of(sources), np.arange(len(sources))).to(self._device)
        members = [Decoding(one, *model.encode(source)) for model, one in zip(self.models, self._decoders, strict=True)]
        stepper: Stepper = Ensemble(members, self.ensemble_mode)
        factors = None
        if self.models[0].factor_outputs:
            stepper = factors = WithFactors(
                stepper, lambda: self._of_factors([one.hidden for one in members]), goals, search
            )
        if self._fused:
            stepper = Fusion(stepper, Decoding(self._fused[0], source, source), self._fused[1])

        def found(sentence: int, best: Hypothesis) -> Found:
            ids, values = factors.of(sentence, best.tokens) if factors else ([], [])
            return Found([best.tokens, *ids], [best.log_probability, *values])

        results = beam_search(stepper, goals, search, self._device, at_each_step)
        return [[found(sentence, one) for one in own] for sentence, own in enumerate(results)]

    @torch.inference_mode()
    def log_probabilities(self, sources: Sequence[Line], targets: Sequence[Line]) -> list[list[float]]:
        corpus, is_tagged = (
            ParallelCorpus(Sequences.of(sources), Sequences.of(targets)),
            self._framing.is_tagged,
        )
        batch, picked = load_batch(corpus, self._framing, np.arange(len(sources))).to(self._device), []
        states = [model(batch.source, batch.target)[0].flatten(0, 1)[batch.places] for model in self.models]
        for labels, *hidden in zip(
            *(one.split(_ROWS_SCORED_AT_ONCE) for one in (batch.labels.T, *states)), strict=True
        ):
            words = [decoder.log_probabilities(own) for decoder, own in zip(self._decoders, hidden, strict=True)]
            columns = zip([combine(words, self.ensemble_mode), *self._of_factors(hidden)], labels.T, strict=True)
            picked.append(torch.cat([choices.gather(1, own[:, None]) for choices, own in columns], 1))
        sentences = torch.cat(picked).cpu().double().split([len(line[0]) + 1 - is_tagged for line in targets])
        return [sentence.sum(0).tolist() for sentence in sentences]

    def _of_factors(self, hidden: Sequence[Tensor]) -> list[Tensor]:
        each = [
            [layer(own).log_softmax(-1, dtype=torch.float32) for layer in model.factor_outputs]
            for model, own in zip(self.models, hidden, strict=True)
        ]
        return [combine(members, self.ensemble_mode) for members in zip(*each, strict=True)]


def _incremental(model: EncoderDecoder) -> IncrementalDecoder:
    return IncrementalDecoder(model.target_embedding, model.decoder, model.output)
