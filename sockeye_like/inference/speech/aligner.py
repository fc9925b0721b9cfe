"""Finding the times of a known transcript in a recording of any length."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sockeye_like.audio.recording import Unreadable
from sockeye_like.core.results import Word
from sockeye_like.families.speech.recognizer import in_characters
from sockeye_like.search.alignment import ctc_spans
from sockeye_like.storage.lines import split_tokens
from sockeye_like.tokenizers.units import Units, composed

logger = logging.getLogger(__name__)

#: What it costs to pass over a label that is heard but is not in the transcript
_UNLISTED_SPEECH = 2.0
#: A word that is not heard at all must not outweigh the rest.
_LEAST_LOG_PROBABILITY = -15.0
_DOUBTFUL = 0.01


class Aligner:
    """Aligns one recording. The transcript keeps its spelling, and the model gets each word in the case it knows."""

    def __init__(self, name: str, transcript: str, units: Units, seconds_a_step: float) -> None:
        self._name, self._step, self.words = name, seconds_a_step, split_tokens(transcript)
        #: Where each word's labels begin and end
        self._places: list[tuple[int, int]] = []
        labels: list[int] = []
        for spelled in (_labels_of(word, units) for word in self.words):
            labels += [units.separator] if spelled and labels and units.separator else []
            self._places.append((len(labels), len(labels) + len(spelled)))
            labels += spelled
        self._classes, columns = np.unique([0, *labels], return_inverse=True)
        self._labels: list[int] = columns[1:].tolist()
        self._scores: list[NDArray[np.float16]] = [np.zeros((0, len(self._classes)), np.float16)]
        self._times: list[NDArray[np.float64]] = [np.zeros(0)]

    def add(self, posteriors: Tensor, start: float) -> None:
        """Takes the next (frames, classes) log-probabilities, which begin at `start` seconds."""
        frames = posteriors.numpy(force=True)
        scores = frames[:, self._classes].clip(_LEAST_LOG_PROBABILITY)
        scores[:, 0] = np.maximum(scores[:, 0], frames.max(1) - _UNLISTED_SPEECH)
        self._scores.append(scores.astype(np.float16))
        self._times.append(start + np.arange(len(frames)) * self._step)

    def finish(self) -> tuple[list[Word], float]:
        """Returns the words, and the negative log-probability of their labels."""
        scores, times = np.concatenate(self._scores), np.concatenate(self._times)
        if not self._labels:
            raise Unreadable(f"{self._name} has no transcript, or none of its words can be formed of the model's units")
        if (spans := ctc_spans(scores, self._labels)) is None:
            raise Unreadable(f"{self._name} is too short for its transcript of {len(self.words):,} words")
        peaks = [float(scores[a : b + 1, label].max()) for (a, b), label in zip(spans, self._labels, strict=True)]
        words, end = [], float(times[spans[0][0]])
        for text, (first, after) in zip(self.words, self._places, strict=True):
            if first == after:
                words.append(Word(text=text, start=end, end=end, confidence=0.0))
                continue
            for part, part_first, last in in_characters(text, first, after - 1):
                start, end = float(times[spans[part_first][0]]), float(times[spans[last][1]]) + self._step
                confidence = round(float(np.exp(min(peaks[part_first : last + 1]))), 3)
                words.append(Word(text=part, start=start, end=end, confidence=confidence))
        self._warn(words)
        return words, -sum(peaks)

    def _warn(self, words: Sequence[Word]) -> None:
        spoken = [word for word in words if any(map(str.isalnum, word.text))]
        if unheard := [word for word in spoken if (word.confidence or 0) < _DOUBTFUL]:
            logger.warning(
                "%s: the model does not hear %d of its %d words, whose times are guessed. The first is %r at %.1f s.",
                *(self._name, len(unheard), len(spoken), unheard[0].text, unheard[0].start),
            )


def _labels_of(word: str, units: Units) -> list[int]:
    bare = "".join(sign for sign in composed(word) if sign.isalnum() or sign == "'") or word
    spellings = [units.encode(case(form)) for form in (word, bare) for case in (str, str.lower, str.upper)]
    unknown = units.special.unknown
    best = min(spellings, key=lambda labels: labels.count(unknown))
    known = [label for label in best if label != unknown]
    return known if units.words(known) else []
