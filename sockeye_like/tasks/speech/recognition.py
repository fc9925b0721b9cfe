"""From features to words, by the search that suits the model."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.filterbank import Features
from sockeye_like.models.predictor import Labels, Predictions
from sockeye_like.models.protocol import TextModel
from sockeye_like.models.recognizers import AttentionRecognizer, Recognizer, Transducer
from sockeye_like.nn.fast_paths import copy_for_decoding
from sockeye_like.nn.front_end import is_real
from sockeye_like.search.beam import Goal, Search, Stepper, beam_search
from sockeye_like.search.ctc import ctc_spans
from sockeye_like.search.joint_ctc import JointCtc
from sockeye_like.search.steppers import Fusion, OneModel
from sockeye_like.search.transducer import transducer_beam, transducer_greedy
from sockeye_like.tasks.lm.fusion import read_language_model
from sockeye_like.tasks.speech.batches import padded_features
from sockeye_like.tasks.speech.ctc_decoder import CtcDecoder
from sockeye_like.tasks.speech.inference_options import RecognitionOptions
from sockeye_like.tasks.speech.model_folder import SpeechModel

_JOINT_CTC_WEIGHT = 0.5

#: Each word, with the places of its first and its last label
_Words = Sequence[tuple[str, int, int]]
_Spans = Sequence[tuple[int, int]]
_StartSearch = Callable[..., Stepper]


@dataclass(frozen=True)
class Recognized:
    words: list[str]
    #: The first and the last encoder frame of each word, where the model can tell
    spans: _Spans | None
    score: float
    #: CTC's (frames, classes) log-probabilities
    posteriors: Tensor | None


class Recognition:
    def __init__(self, model: SpeechModel, options: RecognitionOptions) -> None:
        self._network, self._units, self.options = model.network, model.units, options
        self._ctc_weight = _ctc_weight(model.network, options)
        self.ctc_decoder = CtcDecoder(model, options)
        self._language_model = None
        if options.lm and not options.arpa:
            if not isinstance(model.network, AttentionRecognizer) or self._ctc_weight == 1:
                raise UserError("The folder of a language model joins an attention decoder. CTC takes an ARPA file.")
            fused = read_language_model(options.lm, model.units.vocabulary).to(model.network.front_end.mean.device)
            self._language_model = _stepper_of(fused)

    @torch.inference_mode()
    def of(self, recordings: Sequence[Features], at_each_step: Callable[[], None] = lambda: None) -> list[Recognized]:
        """Each recording must have a frame. They are batched by length, and come back in order."""
        network, size, found = self._network, self.options.batch_size, dict[int, Recognized]()
        order = sorted(range(len(recordings)), key=lambda index: len(recordings[index]))
        # Made anew for each call, since in training the weights change between them.
        decoder = _stepper_of(network) if isinstance(network, AttentionRecognizer) else None
        for rows in (order[start : start + size] for start in range(0, len(order), size)):
            at_each_step()
            batch = padded_features([recordings[row] for row in rows])
            features, lengths = (part.to(network.front_end.mean.device) for part in batch)
            states, lengths = network.encode(
                *network.arranged(network.front_end.normalized(features, lengths), lengths)
            )
            found.update(zip(rows, self._search(states, lengths, decoder, at_each_step), strict=True))
        return [found[index] for index in range(len(recordings))]

    def _search(
        self, states: Tensor, lengths: Tensor, decoder: _StartSearch | None, at_each_step: Callable[[], None]
    ) -> list[Recognized]:
        network, weight, counts = self._network, self._ctc_weight, lengths.tolist()
        ctc = None if network.ctc is None else network.ctc(states).log_softmax(2)
        posteriors = [None if ctc is None else ctc[row, :count] for row, count in enumerate(counts)]
        if weight == 1:
            return [self._by_ctc(own) for own in posteriors if own is not None]
        if isinstance(network, Transducer):
            rows = zip(states, counts, posteriors, strict=True)
            return [self._transduce(network, own[:count], of_ctc) for own, count, of_ctc in rows]
        special = self._units.special
        assert decoder is not None
        stepper = decoder(states, lengths)
        if ctc is not None and weight:
            stepper = JointCtc(stepper, ctc, is_real(lengths, states.size(1)), weight, special.end)
        if self._language_model:
            stepper = Fusion(stepper, self._language_model(states), self.options.lm_weight)
        goals = [Goal(count, 2 * count + 1) for count in counts]
        search = Search(special.start, special.end, (special.pad, special.unknown, special.start), self.options.beam)
        best = [first for first, *_ in beam_search(stepper, goals, search, states.device, at_each_step)]
        return [
            _recognized(self._units.words(labels), None if own is None else ctc_spans(own, labels), score, own)
            for (labels, score), own in zip(best, posteriors, strict=True)
        ]

    def _by_ctc(self, posteriors: Tensor) -> Recognized:
        search = self.ctc_decoder.search()
        search.advance(self.ctc_decoder.searchable(posteriors))
        emissions, score = search.best(has_ended=True)
        spans = ctc_spans(posteriors, [one.label for one in emissions if one.label])
        return _recognized(self.ctc_decoder.words(emissions), spans, score, posteriors)

    def _transduce(self, network: Transducer, states: Tensor, posteriors: Tensor | None) -> Recognized:
        predictions = Predictions(network.predictor, self._units.special.start)
        joint = functools.partial(_joint, network, self._units.silent, network.projection(states), predictions)
        beam = self.options.beam
        path = transducer_greedy(joint, len(states)) if beam == 1 else transducer_beam(joint, len(states), beam)[0]
        spans = [(frame, frame) for frame in path.frames]
        return _recognized(self._units.words(path.labels), spans, path.log_probability, posteriors)


def _stepper_of(model: AttentionRecognizer | TextModel) -> _StartSearch:
    start, output = model.cached_decoder(), copy_for_decoding(model.output)
    return lambda *inputs: OneModel(start(*inputs), output)


def _recognized(words: _Words, label_spans: _Spans | None, score: float, posteriors: Tensor | None) -> Recognized:
    spans = None if label_spans is None else [(label_spans[first][0], label_spans[last][1]) for _, first, last in words]
    return Recognized([word for word, *_ in words], spans, score, posteriors)


def _ctc_weight(network: Recognizer, options: RecognitionOptions) -> float:
    only_ctc, given = not isinstance(network, AttentionRecognizer | Transducer), options.ctc_weight
    if options.scores_words:
        if network.ctc is None or given not in (None, 1):
            raise UserError("--lm, --lexicon and --word-bonus need CTC to decode alone, in a model trained with it.")
        return 1.0
    if given is None:
        if isinstance(network, AttentionRecognizer) and network.ctc is not None:
            return _JOINT_CTC_WEIGHT
        return 1.0 if only_ctc else 0.0
    if given and network.ctc is None:
        raise UserError(f"--ctc-weight {given:g} needs a model that was trained with CTC, and this one was not.")
    if (only_ctc and given < 1) or (isinstance(network, Transducer) and 0 < given < 1):
        raise UserError(f"--ctc-weight {given:g} mixes CTC with an attention decoder, and this model has none.")
    return given


def _joint(
    network: Transducer, silent: list[int], frames: Tensor, predict: Predictions, frame: int, texts: Sequence[Labels]
) -> Tensor:
    log_probabilities: Tensor = network.output((frames[frame] + predict(texts)).tanh()).log_softmax(1)
    log_probabilities[:, silent] = -torch.inf
    return log_probabilities
