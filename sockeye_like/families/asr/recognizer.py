"""Decoding with a native model, by the search that suits its outputs: in batches, or as the audio arrives."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from sockeye_like.audio.features import Features, FeatureStream, filterbank
from sockeye_like.audio.sound import Samples
from sockeye_like.core.errors import UserError
from sockeye_like.core.results import Transcription, Word
from sockeye_like.device import cuda
from sockeye_like.families.asr.config import AsrModel
from sockeye_like.families.asr.model import (
    NO_AUDIO,
    AttentionRecognizer,
    ChunkedRecognizer,
    Recognizer,
    Transducer,
    padded_features,
)
from sockeye_like.families.speech.ctc import CtcSearch
from sockeye_like.families.speech.recognizer import (
    KeepPosteriors,
    SpeechDecoder,
    SpeechHypothesis,
    SpeechRecognizer,
    SpeechStream,
    SpeechTraits,
    Words,
    in_batches,
    text_of,
    timed_words,
)
from sockeye_like.families.speech.search_options import RecognitionOptions
from sockeye_like.families.text.model import TextModel
from sockeye_like.families.transformer.family import read_language_model
from sockeye_like.losses.transducer import transducer_losses
from sockeye_like.nn.fast_paths import copy_for_decoding
from sockeye_like.nn.front_end import is_real
from sockeye_like.search.beam import Search, SearchRequest, Stepper, beam_search
from sockeye_like.search.ctc import Emission
from sockeye_like.search.joint_ctc import JointCtc
from sockeye_like.search.steppers import Fusion, OneModel
from sockeye_like.search.transducer import Path, transducer_search

#: The default weight of CTC beside an attention decoder, and beside a transducer
_JOINT_CTC_WEIGHT, _RESCORING_CTC_WEIGHT = 0.5, 0.7
#: A stream's words are final once they are so old.
_SECONDS_TO_SETTLE = 5


_StartSearch = Callable[..., Stepper]


class AsrRecognizer(SpeechRecognizer):
    def __init__(self, model: AsrModel) -> None:
        self.model = model.network
        self._model, config, has_ctc = model, model.config, model.network.ctc is not None
        self.traits = SpeechTraits(
            sample_rate=config.sample_rate,
            bins=config.shape.bins,
            piece_seconds=max(1.0, 1.25 * config.longest_seconds),
            seconds_a_step=config.seconds_a_step,
            has_times=has_ctc or isinstance(model.network, Transducer),
            ctc_units=model.units if has_ctc else None,
            latency=config.latency if config.shape.options.chunk_frames else None,
            target_lang=config.target_lang,
        )

    def move_to(self, device: torch.device) -> None:
        self._model.network.to(device)

    def input_of(self, samples: Samples) -> Features:
        assert self.traits.sample_rate
        return filterbank(samples, self.traits.sample_rate, self.traits.bins)

    def decoder(self, options: RecognitionOptions) -> SpeechDecoder:
        return AsrDecoder(self._model, options)


class AsrDecoder(SpeechDecoder):
    def __init__(self, model: AsrModel, options: RecognitionOptions) -> None:
        options.refuse_language()
        self._model, self._network, self._units, self._options = model, model.network, model.units, options
        self._ctc_weight = _ctc_weight(model.network, options)
        self._ctc = CtcSearch(model.units, model.label_ngram, model.config.seconds_a_step, options)
        self._language_model = None
        if options.lm and not options.arpa:
            if not isinstance(model.network, AttentionRecognizer) or self._ctc_weight == 1:
                raise UserError("The folder of a language model joins an attention decoder. CTC takes an ARPA file.")
            fused = read_language_model(options.lm, model.units.vocabulary).to(model.network.front_end.mean.device)
            self._language_model = _stepper_of(fused)

    @torch.inference_mode()
    def decode(self, inputs: Sequence[Features], at_each_step: Callable[[], None]) -> list[SpeechHypothesis]:
        network = self._network
        # Made anew for each call, since in training the weights change between them.
        decoder = _stepper_of(network) if isinstance(network, AttentionRecognizer) else None

        def run(batch: list[Features]) -> list[SpeechHypothesis]:
            at_each_step()
            features, lengths = (cuda.send(part, network.front_end.mean.device) for part in padded_features(batch))
            return self._search(*network.encode(*network.arranged(features, lengths)), decoder, at_each_step)

        return in_batches(inputs, self._options.batch_size, run)

    def stream(self, rate: int | None, start: float = 0.0, keep: KeepPosteriors | None = None) -> SpeechStream:
        return _ChunkStream(self._model, self._ctc, self._options.batch_size, rate, start, keep)

    def _search(
        self, states: Tensor, lengths: Tensor, decoder: _StartSearch | None, at_each_step: Callable[[], None]
    ) -> list[SpeechHypothesis]:
        network, weight, counts = self._network, self._ctc_weight, lengths.tolist()
        ctc = None if network.ctc is None else network.ctc(states).log_softmax(2)
        on_host = None if ctc is None else ctc.cpu()
        posteriors = [None if on_host is None else on_host[row, :count] for row, count in enumerate(counts)]
        if weight == 1:
            return [self._ctc.recognized(frames) for frames in posteriors if frames is not None]
        if isinstance(network, Transducer):
            paths = self._transduce(network, states, lengths)
            if not weight:
                return list(map(self._of_path, paths, posteriors))
            rows = zip(paths, states, posteriors, strict=True)
            return [
                self._rescored(network, path, encoded, frames) for path, encoded, frames in rows if frames is not None
            ]
        special = self._units.special
        assert decoder is not None
        stepper = decoder(states, lengths)
        if ctc is not None and weight:
            stepper = JointCtc(stepper, ctc, is_real(lengths, states.size(1)), weight, special.end)
        if self._language_model:
            stepper = Fusion(stepper, self._language_model(states), self._options.lm_weight)
        requests = [SearchRequest(count, 2 * count + 1) for count in counts]
        search = Search(special.start, special.end, (special.pad, special.unknown, special.start), self._options.beam)
        best = [first for first, *_ in beam_search(stepper, requests, search, states.device, at_each_step)]
        return [
            self._ctc.timed(self._units.words(labels), labels, score, frames)
            for (labels, score), frames in zip(best, posteriors, strict=True)
        ]

    def _transduce(self, network: Transducer, states: Tensor, lengths: Tensor) -> list[Path]:
        silent = cuda.send(torch.tensor(self._units.silent), states.device)

        def joint(frames: Tensor, predicted: Tensor) -> Tensor:
            logits: Tensor = network.output((frames + predicted).tanh())
            return logits.log_softmax(2).index_fill_(2, silent, -torch.inf)

        def predict(labels: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
            predicted, memory = network.predictor.advance(labels[:, None, None], memory)
            return predicted[:, 0], memory

        start = self._units.special.start
        return transducer_search(network.projection(states), lengths, joint, predict, start, self._options.beam)

    def _rescored(self, network: Transducer, path: Path, states: Tensor, posteriors: Tensor) -> SpeechHypothesis:
        """The best of the transducer's text and of CTC's beam, by the likelihoods of both outputs."""
        search = self._ctc.prefix_search()
        search.advance(self._ctc.searchable(posteriors))
        texts = [path.labels, *(labels for labels in search.hypotheses() if labels != path.labels)]
        scores = _joint_scores(network, states, posteriors, texts, self._units.special.start, self._ctc_weight)
        score, labels = max(zip(scores, texts, strict=True), key=lambda pair: pair[0])
        if labels is path.labels:
            return self._of_path(path._replace(log_probability=score), posteriors)
        return self._ctc.timed(self._units.words(labels), labels, score, posteriors)

    def _of_path(self, path: Path, posteriors: Tensor | None) -> SpeechHypothesis:
        words, spans = self._units.words(path.labels), [(frame, frame) for frame in path.frames]
        timed = timed_words(words, spans, path.probabilities, self._model.config.seconds_a_step)
        return SpeechHypothesis(text_of(words), timed, path.log_probability, posteriors)


class _ChunkStream:
    """The `SpeechStream` of a chunked model. Of its memory, only the text grows with the audio."""

    def __init__(
        self,
        model: AsrModel,
        ctc: CtcSearch,
        batch_size: int,
        rate: int | None,
        start: float,
        keep: KeepPosteriors | None,
    ) -> None:
        config, network = model.config, model.network
        assert isinstance(network, ChunkedRecognizer)
        self._network, self._options, self._ctc = network, config.shape.options, ctc
        self._batch_size, self._keep_posteriors = batch_size, keep
        self._start, self._step = start, config.seconds_a_step
        self._features = None
        if rate and config.sample_rate:
            self._features = FeatureStream(rate, config.sample_rate, config.shape.bins)
        #: The frames from the left context of the next chunk on
        self._held = network.front_end.mean.new_full((self._options.chunk_left_context, config.shape.bins), NO_AUDIO)
        self._search = self._ctc.prefix_search(math.ceil(_SECONDS_TO_SETTLE / self._step))
        self._settled: list[Word] = []
        self._settled_text = ""
        self.frames = self._steps = 0
        self.text = ""

    def add_samples(self, samples: Samples) -> None:
        assert self._features
        self.add_features(self._features.add(samples))

    @torch.inference_mode()
    def add_features(self, features: Features) -> None:
        options, self.frames = self._options, self.frames + len(features)
        self._held = torch.cat((self._held, torch.tensor(features).to(self._held)))
        ready = len(self._held) - options.chunk_left_context - options.chunk_right_context
        if ready >= options.chunk_frames:
            self._decode(ready - ready % options.chunk_frames)

    @torch.inference_mode()
    def finish(self) -> Transcription:
        if self._features:
            self.add_features(self._features.add(np.zeros(0, np.float32), is_last=True))
        if frames := len(self._held) - self._options.chunk_left_context:
            missing = -frames % self._options.chunk_frames + self._options.chunk_right_context
            self._held = nn.functional.pad(self._held, (0, 0, 0, missing), value=NO_AUDIO)
            self._decode(frames)
        emissions, score = self._search.best(has_ended=True)
        rest = [*self._search.settled, *emissions]
        places = self._ctc.words(rest)
        self.text = (self._settled_text + text_of(places)).rstrip()
        return Transcription(text=self.text, score=0 - score, words=(*self._settled, *self._timed(places, rest)))

    def _decode(self, frames: int) -> None:
        network, options, search = self._network, self._options, self._search
        windows = network.windows(self._held[None], options.chunk_frames)[0]
        steps = math.ceil(frames / options.frames_in_one)
        assert network.ctc is not None
        for batch in windows.split(self._batch_size):
            posteriors = network.ctc(network.encode_windows(batch[None])[-1][0, :steps]).log_softmax(1)
            if self._keep_posteriors:
                self._keep_posteriors(posteriors, self._start + self._steps * self._step)
            search.advance(self._ctc.searchable(posteriors))
            steps, self._steps = steps - len(posteriors), self._steps + len(posteriors)
        self._held = self._held[frames:]
        # The last settled word may still go on.
        if len(places := self._ctc.words(search.settled)) > 1:
            self._settled += self._timed(places[:-1], search.settled)
            self._settled_text += f"{text_of(places[:-1])} "
            del search.settled[: places[-1][1]]
        recent = self._ctc.words([*search.settled, *search.best(has_ended=False)[0]])
        self.text = self._settled_text + text_of(recent)

    def _timed(self, places: Words, emissions: Sequence[Emission]) -> list[Word]:
        spans = [(emission.frame, emission.frame) for emission in emissions]
        return timed_words(
            places, spans, [math.exp(emission.log_probability) for emission in emissions], self._step, self._start
        )


def _joint_scores(
    network: Transducer, states: Tensor, posteriors: Tensor, texts: Sequence[list[int]], start: int, ctc_weight: float
) -> list[float]:
    """For one recording: each text's log-probability over all alignments, mixed from the transducer's and CTC's."""
    lengths, counts = torch.full((len(texts),), len(posteriors)), torch.tensor(list(map(len, texts)))
    whole = torch.tensor([[start, *labels, *[start] * (max(1, int(counts.max())) - len(labels))] for labels in texts])
    inputs, frames = cuda.send(whole, states.device), network.projection(states[None, : len(posteriors)])
    given = frames.expand(len(texts), -1, -1), lengths, network.predictor(inputs[:, :, None]), inputs[:, 1:], counts
    of_transducer = transducer_losses(*given, network.output).cpu()
    of_ctc = torch.nn.functional.ctc_loss(
        posteriors[:, None].expand(-1, len(texts), -1), whole[:, 1:], lengths, counts, reduction="none"
    )
    scores: list[float] = (-(1 - ctc_weight) * of_transducer - ctc_weight * of_ctc).tolist()
    return scores


def _stepper_of(model: AttentionRecognizer | TextModel) -> _StartSearch:
    start, output = model.cached_decoder(), copy_for_decoding(model.output)
    return lambda *inputs: OneModel(start(*inputs), output)


def _ctc_weight(network: Recognizer, options: RecognitionOptions) -> float:
    only_ctc, given = not isinstance(network, AttentionRecognizer | Transducer), options.ctc_weight
    if options.scores_words:
        if network.ctc is None or given not in (None, 1):
            raise UserError("--lm, --lexicon and --word-bonus need CTC to decode alone, in a model trained with it.")
        return 1.0
    if given is None:
        if only_ctc or network.ctc is None:
            return float(only_ctc)
        if isinstance(network, Transducer):
            return _RESCORING_CTC_WEIGHT if options.beam > 1 else 0.0
        return _JOINT_CTC_WEIGHT
    if given and network.ctc is None:
        raise UserError(f"--ctc-weight {given:g} needs a model that was trained with CTC, and this one was not.")
    if only_ctc and given < 1:
        raise UserError(f"--ctc-weight {given:g} mixes CTC with a decoder or a transducer, and this model has none.")
    return given
