"""Searching and scoring with a torch model, or with an ensemble of them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sockeye_like.core.errors import UserError
from sockeye_like.data.corpus import ParallelCorpus, Sequences
from sockeye_like.device import cuda
from sockeye_like.device.torch_compat import bytes_of, int8_weight_count
from sockeye_like.families.text.collators import Collator, NativeCollator
from sockeye_like.families.text.model import Decoding, TextModel
from sockeye_like.families.transformer.model import EncoderDecoder, SelectingDecoding
from sockeye_like.inference.text.engine import EngineHypothesis, Line
from sockeye_like.inference.text.shortlists import Lexicon
from sockeye_like.nn.fast_paths import copy_for_decoding
from sockeye_like.search.beam import Hypothesis, Search, SearchRequest, Stepper, beam_search
from sockeye_like.search.constrained import constrained_search
from sockeye_like.search.steppers import Ensemble, Fusion, OneModel, Shortlist, WithFactors, combine, log_softmax_of

_ROWS_SCORED_AT_ONCE = 512
#: Smaller searches in parallel, or more of them, would mostly wait for Python's lock.
_LEAST_HYPOTHESES_IN_PARALLEL, _MOST_SEARCHES = 32, 4


class _SearchableModel:
    """A model's cached step and output layer, with the fast paths and the weights as they are now."""

    def __init__(self, model: TextModel) -> None:
        self.start, self.output = model.cached_decoder(), copy_for_decoding(model.output)

    def stepper(self, decoding: Decoding, shortlist: Shortlist | None) -> OneModel:
        return OneModel(decoding, shortlist.output(self.output) if shortlist else self.output)


class TorchEngine:
    """It holds the weights as they are now, so make a new one after they change."""

    can_constrain = True
    #: Set it instead, and each batch prepares the models anew.
    models_may_change = False

    def __init__(
        self,
        models: Sequence[TextModel],
        collator: Collator,
        ensemble_mode: str = "linear",
        fused: tuple[TextModel, float] | None = None,
        lexicons: Mapping[str, Lexicon] | None = None,
    ) -> None:
        """`fused` is a language model and its weight, for searching."""
        self.models, self.ensemble_mode = models, ensemble_mode
        self._collator = collator
        self.device = next(models[0].parameters()).device
        everything = [*models, *(fused[:1] if fused else ())]
        self.weight_bytes = bytes_of([list(model.parameters()) for model in everything])
        self.weight_bytes += 4 * sum(map(int8_weight_count, everything))
        self._prepared = list(map(_SearchableModel, models))
        self._fused = (_SearchableModel(fused[0]), fused[1]) if fused and fused[1] else None
        self.lexicons = lexicons or {}
        self.can_select = any(isinstance(model, EncoderDecoder) and model.selection for model in models)

    def _decoders(self) -> list[_SearchableModel]:
        return list(map(_SearchableModel, self.models)) if self.models_may_change else self._prepared

    def searches_at_once(self, batches: int, hypotheses: int) -> int:
        if cuda.is_gpu(self.device) or hypotheses < _LEAST_HYPOTHESES_IN_PARALLEL:
            return 1
        threads = torch.get_num_threads()
        return max(
            count for count in range(1, _MOST_SEARCHES + 1) if count == 1 or (count <= batches and not threads % count)
        )

    @torch.inference_mode()
    def search(
        self,
        sources: Sequence[Line],
        requests: Sequence[SearchRequest],
        search: Search,
        at_each_step: Callable[[], None],
    ) -> list[list[EngineHypothesis]]:
        source, decoders = self._padded(sources), self._decoders()
        with cuda.without_cudnn_attention(self.device):
            decodings = [decoder.start(source) for decoder in decoders]
        *given, start = self._collator.start
        started, lexicon = dataclasses.replace(search, start=start), self.lexicons.get(requests[0].lexicon or "")
        # A phrase may need any token.
        is_free = requests[0].constraints is None
        allowed = self._allowed(sources, lexicon, decodings, search.selection_threshold) if is_free else None
        shortlist = None if allowed is None else Shortlist(allowed, requests, started, self.device)
        members = [model.stepper(state, shortlist) for model, state in zip(decoders, decodings, strict=True)]
        stepper: Stepper = Ensemble(members, self.ensemble_mode)
        factors = None
        if self.models[0].factor_outputs:
            stepper = factors = WithFactors(
                stepper, lambda: self._of_factors([member.hidden for member in members]), requests, search
            )
        if self._fused:
            language_model, weight = self._fused
            stepper = Fusion(stepper, language_model.stepper(language_model.start(source), shortlist), weight)

        def with_factors(sentence: int, best: Hypothesis) -> EngineHypothesis:
            ids, values = factors.factors_of(sentence, best.tokens) if factors else ([], [])
            return EngineHypothesis([best.tokens, *ids], [best.log_probability, *values])

        with cuda.without_cudnn_attention(self.device):
            for token in given:
                stepper.step(torch.full((len(sources),), token, device=self.device))
                stepper.select(range(len(sources)), [1] * len(sources))
            if shortlist:
                results = shortlist.search(stepper, requests, started, at_each_step)
            elif requests[0].constraints:
                started = dataclasses.replace(started, banned=[*search.banned, *(lexicon.blocked if lexicon else ())])
                results = constrained_search(stepper, requests, started, self.device, at_each_step)
            else:
                results = beam_search(stepper, requests, started, self.device, at_each_step)
        return [[with_factors(sentence, hypothesis) for hypothesis in nbest] for sentence, nbest in enumerate(results)]

    @torch.inference_mode()
    def length_ratios(self, sources: Sequence[Line]) -> list[float]:
        source, ratios = self._padded(sources), []
        for model in self.models:
            if not (isinstance(model, EncoderDecoder) and model.length_predictor):
                raise UserError("--brevity-penalty-type learned needs a model of train --length-task. Use constant.")
            with cuda.without_cudnn_attention(self.device):
                ratios.append(model.length_predictor(*model.encode(source)).float())
        return torch.stack(ratios).mean(0).tolist()

    def _padded(self, sources: Sequence[Line]) -> Tensor:
        return self._collator.padded_source(Sequences.of(sources), np.arange(len(sources))).to(self.device)

    def _allowed(
        self, sources: Sequence[Line], lexicon: Lexicon | None, decodings: Sequence[Decoding], threshold: float | None
    ) -> NDArray[np.bool_] | None:
        """Which tokens each sentence may use, or None for all. A shortlist takes the place of vocabulary selection."""
        selecting = [decoding for decoding in decodings if isinstance(decoding, SelectingDecoding)]
        listed = np.stack([lexicon.allowed(line[0]) for line in sources]) if lexicon else None
        if not selecting or threshold is None or (lexicon and not lexicon.is_blocklist):
            return listed
        mean = torch.stack([decoding.selection_logits().float().sigmoid() for decoding in selecting]).mean(0)
        selected: NDArray[np.bool_] = (mean > threshold).cpu().numpy()
        assert isinstance(self._collator, NativeCollator)
        selected[:, list(self._collator.target)] = True
        return selected if listed is None else selected & listed

    def log_probabilities(self, sources: Sequence[Line], targets: Sequence[Line]) -> list[list[float]]:
        return [sentence.sum(0).tolist() for sentence in self._of_each_token(sources, targets)]

    def token_log_probabilities(self, sources: Sequence[Line], targets: Sequence[Line]) -> list[list[float]]:
        return [sentence[:, 0].tolist() for sentence in self._of_each_token(sources, targets)]

    def peak_log_probabilities(
        self, sources: Sequence[Line], targets: Sequence[Line], tokens: Sequence[int]
    ) -> list[list[float]]:
        return [sentence.amax(0).tolist() for sentence in self._of_each_token(sources, targets, tokens)]

    @torch.inference_mode()
    def _of_each_token(
        self, sources: Sequence[Line], targets: Sequence[Line], others: Sequence[int] = ()
    ) -> Sequence[Tensor]:
        """Each target's (tokens, 1 + factors) log-probabilities, or those of the `others` in each token's place."""
        corpus = ParallelCorpus(Sequences.of(sources), Sequences.of(targets))
        batch, picked = self._collator.batch(corpus, np.arange(len(sources)), text_only=True).to(self.device), []
        with cuda.without_cudnn_attention(self.device):
            states = [model(batch.source, batch.target)[0].flatten(0, 1)[batch.places] for model in self.models]
        decoders = self._decoders()
        for labels, *hidden in zip(
            *(tensor.split(_ROWS_SCORED_AT_ONCE) for tensor in (batch.labels.T, *states)), strict=True
        ):
            words = [log_softmax_of(decoder.output, rows) for decoder, rows in zip(decoders, hidden, strict=True)]
            combined = combine(words, self.ensemble_mode)
            if others:
                picked.append(combined[:, cuda.indices(others, self.device)])
            else:
                columns = zip([combined, *self._of_factors(hidden)], labels.T, strict=True)
                picked.append(torch.cat([choices.gather(1, ids[:, None]) for choices, ids in columns], 1))
        # The end symbol is scored, and a tag is not.
        counts = [len(line[0]) if self._collator.is_tagged else len(line[0]) + 1 for line in targets]
        return list(torch.cat(picked).cpu().double().split(counts))

    def _of_factors(self, hidden: Sequence[Tensor]) -> list[Tensor]:
        each = [
            [log_softmax_of(layer, states) for layer in model.factor_outputs]
            for model, states in zip(self.models, hidden, strict=True)
        ]
        return [combine(members, self.ensemble_mode) for members in zip(*each, strict=True)]
