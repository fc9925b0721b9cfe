"""Recognizing with a chunked model as the audio arrives. Only the text grows with it."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from sockeye_like.audio.features import Features, FeatureStream
from sockeye_like.audio.sound import Samples
from sockeye_like.core.results import Transcription, Word
from sockeye_like.families.asr.model import ChunkedRecognizer
from sockeye_like.families.asr.recognizer import AsrDecoder
from sockeye_like.families.speech.recognizer import Words, text_of, timed_words
from sockeye_like.search.ctc import Emission

_SECONDS_TO_SETTLE = 5


class ChunkStream:
    """It takes samples at `sample_rate`, or without one stored features. `start` is added to the words' times."""

    def __init__(
        self,
        recognition: AsrDecoder,
        sample_rate: int | None,
        start: float,
        keep_posteriors: Callable[[Tensor, float], object],
    ) -> None:
        config, network = recognition.model.config, recognition.model.network
        assert isinstance(network, ChunkedRecognizer)
        self._network, self._options, self._ctc_decoder = network, config.shape.options, recognition.ctc_decoder
        self._batch_size, self._keep_posteriors = recognition.options.batch_size, keep_posteriors
        self._start, self._step = start, config.seconds_a_step
        rates = sample_rate, config.sample_rate
        self._features = FeatureStream(rates[0], rates[1], config.shape.bins) if rates[0] and rates[1] else None
        #: Normalized, from the left context of the next chunk on
        self._held = network.front_end.mean.new_zeros(self._options.chunk_left_context, config.shape.bins)
        self._search = self._ctc_decoder.search(math.ceil(_SECONDS_TO_SETTLE / self._step))
        self._settled: list[Word] = []
        self._settled_text = ""
        self.frames = self._steps = 0
        self.text = ""

    def add_samples(self, samples: Samples) -> None:
        assert self._features
        self.add_features(self._features.after(samples))

    @torch.inference_mode()
    def add_features(self, features: Features) -> None:
        options, self.frames = self._options, self.frames + len(features)
        frames = torch.tensor(features).to(self._held)[None]
        normalized = self._network.front_end.normalized(frames, torch.tensor([len(features)]))
        self._held = torch.cat((self._held, normalized[0]))
        ready = len(self._held) - options.chunk_left_context - options.chunk_right_context
        if ready >= options.chunk_frames:
            self._decode(ready - ready % options.chunk_frames)

    @torch.inference_mode()
    def finish(self) -> Transcription:
        if self._features:
            self.add_features(self._features.after(np.zeros(0, np.float32), is_last=True))
        if frames := len(self._held) - self._options.chunk_left_context:
            missing = -frames % self._options.chunk_frames + self._options.chunk_right_context
            self._held = nn.functional.pad(self._held, (0, 0, 0, missing))
            self._decode(frames)
        emissions, score = self._search.best(has_ended=True)
        rest = [*self._search.settled, *emissions]
        places = self._ctc_decoder.words(rest)
        self.text = (self._settled_text + text_of(places)).rstrip()
        return Transcription(text=self.text, score=0 - score, words=(*self._settled, *self._timed(places, rest)))

    def _decode(self, frames: int) -> None:
        network, options, search = self._network, self._options, self._search
        windows = network.windows(self._held[None], options.chunk_frames)[0]
        steps = math.ceil(frames / options.frames_in_one)
        assert network.ctc is not None
        for batch in windows.split(self._batch_size):
            posteriors = network.ctc(network.encode_windows(batch[None])[-1][0, :steps]).log_softmax(1)
            self._keep_posteriors(posteriors, self._start + self._steps * self._step)
            search.advance(self._ctc_decoder.searchable(posteriors))
            steps, self._steps = steps - len(posteriors), self._steps + len(posteriors)
        self._held = self._held[frames:]
        # The last settled word may still go on.
        if len(places := self._ctc_decoder.words(search.settled)) > 1:
            self._settled += self._timed(places[:-1], search.settled)
            self._settled_text += f"{text_of(places[:-1])} "
            del search.settled[: places[-1][1]]
        recent = self._ctc_decoder.words([*search.settled, *search.best(has_ended=False)[0]])
        self.text = self._settled_text + text_of(recent)

    def _timed(self, places: Words, emissions: Sequence[Emission]) -> list[Word]:
        spans = [(one.frame, one.frame) for one in emissions]
        return timed_words(places, spans, [math.exp(one.log_probability) for one in emissions], self._step, self._start)
