"""Finding speech that got no words, and decoding it again by itself.

A decoder that attends to the whole piece may end early or jump ahead. Given only what it skipped, it has neither cause.
The words of the first decoding stay, and new ones are taken only if the model is sure of them.
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from sockeye_like.audio.features import hop_of, quietest
from sockeye_like.audio.loudness import Loudness, voiced_steps
from sockeye_like.audio.sound import Samples
from sockeye_like.core.languages import UNIT, UNSPACED, unspaced_characters
from sockeye_like.core.results import Word
from sockeye_like.families.speech.recognizer import SpeechHypothesis

#: A piece is decoded again in at most so many stretches a round, which bounds the cost.
_ROUNDS, _STRETCHES = 3, 2
#: In steps of 10 ms: the voice of about two syllables, and the quiet that a stretch keeps around its voice
_LEAST_VOICE, _MARGIN = 30, 40
#: A translation's words do not follow the sound, so only a gap of about a sentence is one.
_LEAST_VOICE_IN_TRANSLATION = 200
#: The most that a word may account for, by its characters. Time warping can give it all that was skipped.
_SECONDS_A_WORD, _SECONDS_A_CHARACTER = 0.4, 0.15
#: New words are believed with this mean confidence, and at this rate. Words for music are fewer, or less sure.
_LEAST_CONFIDENCE, _LEAST_WORDS_A_VOICED_SECOND = 0.6, 1.0
#: How many characters on each side of a cut tell its script, so that a number or a name there does not decide
_CONTEXT = 8
_SPACED_LETTERS = regex.compile(rf"(?:(?![{UNSPACED}])[\p{{L}}\p{{N}},.;:!?]){{2}}")
_SPACE_IN_UNSPACED_TEXT = regex.compile(f"(?<=[{UNSPACED}]) (?=[{UNSPACED}])")
#: A space after every so many characters is one between words. Phrases are longer.
_LONGEST_MEAN_WORD = 4

Decode = Callable[[list[Samples]], list[SpeechHypothesis]]


def with_skipped_speech(
    sounds: Sequence[Samples], results: Sequence[SpeechHypothesis], rate: int, decode: Decode, translates: bool = False
) -> list[SpeechHypothesis]:
    """Improves `results`, the first decoding of `sounds`, by decoding what it has skipped."""
    least = _LEAST_VOICE_IN_TRANSLATION if translates else _LEAST_VOICE
    pieces = [_Piece(sound, rate, result, least) for sound, result in zip(sounds, results, strict=True)]
    for _ in range(_ROUNDS):
        retries = [(piece, stretch) for piece in pieces for stretch in piece.next_stretches()]
        if not retries:
            break
        hypotheses = decode([piece.samples[first:end] for piece, (first, end) in retries])
        for (piece, stretch), result in zip(retries, hypotheses, strict=True):
            piece.add(stretch, result)
    return [piece.result() for piece in pieces]


def joined_texts(texts: Iterable[str]) -> str:
    """Joins texts that may be cut in mid-sentence. Scripts without spaces get none, unless the model writes them."""
    parts = [text for text in texts if text]
    spaces = sum(len(_SPACE_IN_UNSPACED_TEXT.findall(part)) for part in parts)
    if not parts or _LONGEST_MEAN_WORD * spaces >= sum(map(unspaced_characters, parts)):
        return " ".join(parts)
    return parts[0] + "".join(_separator(before, after) + after for before, after in itertools.pairwise(parts))


class _Stretch(NamedTuple):
    #: In samples
    first: int
    end: int


class _Piece:
    def __init__(self, samples: Samples, rate: int, first_result: SpeechHypothesis, least_voice: int) -> None:
        self._least_voice = least_voice
        self.samples, self._rate, self._hop, self._result = samples, rate, hop_of(rate), first_result
        self._loudness = Loudness.of(samples, rate)
        self._voiced = voiced_steps(samples, rate) & self._loudness.loud_steps()
        #: Voice that gave no believable words by itself either
        self._given_up = np.zeros_like(self._voiced)
        #: What the halves of the piece gave, for a model without times
        self._halves: list[SpeechHypothesis] = []
        self._has_gained = False

    def next_stretches(self) -> list[_Stretch]:
        if self._result.words is None:
            # Without times, only the number of words tells that some are missing.
            is_sparse = not self._has_enough_words(self._result, self._voiced)
            return self._halves_of_piece() if is_sparse and not self._halves else []
        if self._result.words:
            return self._gaps()[:_STRETCHES]
        # The same sound would give the same nothing.
        return [] if self._given_up.any() else self._halves_of_piece()

    def add(self, stretch: _Stretch, hypothesis: SpeechHypothesis) -> None:
        steps = slice(stretch.first // self._hop, stretch.end // self._hop)
        if self._result.words is None or hypothesis.words is None:
            self._halves.append(hypothesis)
        elif _is_sure(hypothesis) and self._has_enough_words(hypothesis, self._voiced[steps]):
            self._result, self._has_gained = _inserted(self._result, hypothesis, stretch.first / self._rate), True
        else:
            self._given_up[steps] = True

    def result(self) -> SpeechHypothesis:
        text = joined_texts(half.text for half in self._halves)
        if _word_count(text) > _word_count(self._result.text) and all(
            _is_sure(half) for half in self._halves if half.text
        ):
            return dataclasses.replace(self._result, text=text, score=sum(half.score for half in self._halves))
        if self._has_gained and not (self._gaps() or self._given_up.any()):
            # The first decoding may have warned of missing words, and they are back.
            return dataclasses.replace(self._result, warning=None)
        if not self._result.text and self._has_voice():
            return dataclasses.replace(self._result, warning="sounds like a voice, but the model gives no words for it")
        return self._result

    def _has_enough_words(self, hypothesis: SpeechHypothesis, voiced: NDArray[np.bool_]) -> bool:
        return bool(
            _word_count(hypothesis.text) >= _LEAST_WORDS_A_VOICED_SECOND * voiced.sum() * self._hop / self._rate
        )

    def _gaps(self) -> list[_Stretch]:
        """The stretches between words that have a voice in them, those with the most first."""
        words = [
            _ending_by(word, word.start + _SECONDS_A_WORD + _SECONDS_A_CHARACTER * len(word.text))
            for word in self._result.words or ()
        ]
        times = (time for word in self._loudness.spanning(words) for time in (word.start, word.end))
        edges = [0, *(round(time * self._rate / self._hop) for time in times), len(self._voiced)]
        gaps, unexplained = [], self._voiced & ~self._given_up
        for first, end in zip(edges[::2], edges[1::2], strict=True):
            if len(voice := first + np.flatnonzero(unexplained[first:end])) >= self._least_voice:
                first, end = max(first, int(voice[0]) - _MARGIN), min(end, int(voice[-1]) + _MARGIN)
                gaps.append((len(voice), _Stretch(first * self._hop, end * self._hop)))
        return [gap for _, gap in sorted(gaps, reverse=True)]

    def _has_voice(self) -> bool:
        return self._voiced.sum() >= 2 * self._least_voice and not self._loudness.is_steady()

    def _halves_of_piece(self) -> list[_Stretch]:
        if not self._has_voice():
            return []
        voice = np.flatnonzero(self._voiced) * self._hop
        earliest, latest = int(voice[len(voice) // 4]), int(voice[-len(voice) // 4])
        cut = quietest(self.samples[:latest], earliest, _LEAST_VOICE // 2 * self._hop)
        return list(itertools.starmap(_Stretch, itertools.pairwise([0, cut, len(self.samples)])))


def _word_count(text: str) -> int:
    return sum(unit[0].isalnum() for unit in UNIT.findall(text))


def _is_sure(hypothesis: SpeechHypothesis) -> bool:
    if not (count := _word_count(hypothesis.text)):
        return False
    if hypothesis.words:
        return statistics.fmean(word.confidence or 0 for word in hypothesis.words) >= _LEAST_CONFIDENCE
    return math.exp(hypothesis.score / count) >= _LEAST_CONFIDENCE


def _ending_by(word: Word, seconds: float) -> Word:
    return dataclasses.replace(word, end=min(word.end, seconds))


def _inserted(result: SpeechHypothesis, retry: SpeechHypothesis, start: float) -> SpeechHypothesis:
    """Inserts `retry`, the words of a stretch that begins `start` seconds into the piece of `result`."""
    words, place = result.words or [], 0
    count = sum(word.start < start for word in words)
    for word in words[:count]:
        place = max(place, result.text.find(word.text, place)) + len(word.text)
    new = [dataclasses.replace(word, start=start + word.start, end=start + word.end) for word in retry.words or ()]
    return dataclasses.replace(
        result,
        text=joined_texts([result.text[:place], retry.text, result.text[place:].lstrip()]),
        words=[*(_ending_by(word, start) for word in words[:count]), *new, *words[count:]],
        score=result.score + retry.score,
        language=result.language or retry.language,
    )


def _separator(before: str, after: str) -> str:
    is_unspaced = unspaced_characters(before[-_CONTEXT:]) and unspaced_characters(after[:_CONTEXT])
    return "" if is_unspaced and not _SPACED_LETTERS.match(before[-1] + after[0]) else " "
