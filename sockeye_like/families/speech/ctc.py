"""Decoding CTC's output into words: greedily, or with a label n-gram, an n-gram language model and a lexicon."""

import abc
import functools
import itertools
import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.prepared import describe_dropped
from sockeye_like.families.speech.label_ngram import LabelNgram
from sockeye_like.families.speech.recognizer import (
    SpeechDecoder,
    SpeechHypothesis,
    SpeechRecognizer,
    SpeechTraits,
    Words,
    in_batches,
    text_of,
    timed_words,
)
from sockeye_like.families.speech.search_options import RecognitionOptions
from sockeye_like.search.alignment import ctc_spans
from sockeye_like.search.ctc import Emission, LabelModel, NgramOfLabels, PrefixSearch, Product, only_the_best_path
from sockeye_like.search.ngram import LexiconFreeScorer, LexiconScorer, WordNgram, WordScores, read_arpa
from sockeye_like.storage.lines import read_entry_lines, split_tokens
from sockeye_like.tokenizers.units import Units, composed

logger = logging.getLogger(__name__)

#: A lexicon marks comments and variants as the CMU dictionary does.
_COMMENT, _VARIANT = re.compile(r"^;;;.*|\s#\s.*"), re.compile(r"(?<=.)\(\d+\)$")
#: Kaldi and the Montreal Forced Aligner write these between a word and its units.
_PROBABILITY = re.compile(r"\d\.\d+")
#: Models were trained on pieces of about this length, and their attention grows with its square.
_PIECE_SECONDS = 20.0


class CtcRecognizer(SpeechRecognizer):
    """The base for a model that takes samples and has nothing but a CTC output."""

    #: Whether a recording gives the same output in a batch as alone. Otherwise each is decoded alone.
    ignores_padding = False
    model: nn.Module

    def __init__(self, model: nn.Module, units: Units, rate: int, samples_a_step: int) -> None:
        self.model, self.units = model, units
        self.traits = SpeechTraits(rate, 0, _PIECE_SECONDS, samples_a_step / rate, has_times=True, ctc_units=units)

    @abc.abstractmethod
    def posteriors(self, inputs: list[NDArray[Any]]) -> list[Tensor]:
        """The (frames, classes) log-probabilities of each input, on the CPU."""

    def move_to(self, device: torch.device) -> None:
        self.model.to(device)

    def decoder(self, options: RecognitionOptions) -> SpeechDecoder:
        return _CtcDecoder(self, options)


class _CtcDecoder(SpeechDecoder):
    def __init__(self, recognizer: CtcRecognizer, options: RecognitionOptions) -> None:
        options.refuse_language()
        if options.ctc_weight not in (None, 1) or options.lm != options.arpa:
            raise UserError("This model has only CTC: its --ctc-weight is 1, and its --lm is an ARPA file.")
        self._recognizer, self._batch_size = recognizer, options.batch_size if recognizer.ignores_padding else 1
        self._search = CtcSearch(recognizer.units, None, recognizer.traits.seconds_a_step, options)

    @torch.inference_mode()
    def decode(self, inputs: Sequence[NDArray[Any]], at_each_step: Callable[[], None]) -> list[SpeechHypothesis]:
        def run(batch: list[NDArray[Any]]) -> list[SpeechHypothesis]:
            at_each_step()
            return list(map(self._search.recognized, self._recognizer.posteriors(batch)))

        return in_batches(inputs, self._batch_size, run)


class CtcSearch:
    """Finds words in CTC's posteriors."""

    def __init__(
        self, units: Units, ngram: LabelNgram | None, seconds_a_step: float, options: RecognitionOptions
    ) -> None:
        self._units, self._step, self._options = units, seconds_a_step, options
        models: list[LabelModel] = []
        weight = float(not options.arpa) if options.label_lm_weight is None else options.label_lm_weight
        if ngram and weight:
            models.append(NgramOfLabels(ngram.following, ngram.probabilities, weight))
        elif options.label_lm_weight:
            raise UserError("--label-lm-weight needs a model that was trained with --objective ctc-crf.")
        if options.scores_words:
            models.append(self._ngram_model())
        self._label_model = models[0] if len(models) == 1 else Product(*models)
        self._is_greedy = options.beam == 1 and not models

    def recognized(self, posteriors: Tensor) -> SpeechHypothesis:
        prefixes = self.prefix_search()
        prefixes.advance(self.searchable(posteriors))
        emissions, score = prefixes.best(has_ended=True)
        return self.timed(
            self.words(emissions), [emission.label for emission in emissions if emission.label], score, posteriors
        )

    def timed(self, words: Words, labels: Sequence[int], score: float, posteriors: Tensor | None) -> SpeechHypothesis:
        """The result of any search, with CTC's times and confidences where there are posteriors that allow it."""
        if posteriors is None or (spans := ctc_spans(frames := posteriors.numpy(force=True), labels)) is None:
            return SpeechHypothesis(text_of(words), None, score, posteriors)
        peaks = [math.exp(frames[a : b + 1, label].max()) for (a, b), label in zip(spans, labels, strict=True)]
        return SpeechHypothesis(text_of(words), timed_words(words, spans, peaks, self._step), score, posteriors)

    def prefix_search(self, horizon: int | None = None) -> PrefixSearch:
        return PrefixSearch(self._options.beam, self._label_model, horizon)

    def searchable(self, log_probabilities: Tensor) -> Tensor:
        scores = log_probabilities.clone()
        scores[:, self._units.silent] = -torch.inf
        return only_the_best_path(scores) if self._is_greedy else scores

    def words(self, emissions: Sequence[Emission]) -> list[tuple[str, int, int]]:
        """Each word, with the places of its first and its last emission."""
        if not self._options.lexicon:
            return self._units.words([emission.label for emission in emissions])
        words, first = [], 0
        for place, emission in enumerate(emissions):
            if emission.word and first < place:
                words.append((emission.word, first, place - 1))
            if emission.word or emission.label == self._units.separator:
                first = place + (emission.label == self._units.separator)
        return words

    def _ngram_model(self) -> LabelModel:
        options, units = self._options, self._units
        ngram = _word_ngram(options.arpa, options.encoding, version_of(options.arpa)) if options.arpa else None
        if options.lexicon:
            entries = _read_lexicon(options.lexicon, options.encoding, units)
            if ngram and not any(word in ngram for word, _ in entries):
                raise UserError(f"{options.arpa} has none of the words of {options.lexicon}. Case matters.")
            scores = WordScores(ngram, options.lm_weight, options.word_bonus, 0.0)
            return LexiconScorer(scores, entries, units.separator)
        if ngram and all(
            units.special.unknown in units.encode(word) for word in ngram.words if any(map(str.isalpha, word))
        ):
            raise UserError(
                f"The model's units, such as {units.examples}, cannot form any of the words of {options.arpa}. "
                "Case matters, and phones need a --lexicon."
            )
        return LexiconFreeScorer(
            WordScores(ngram, options.lm_weight, options.word_bonus, options.unknown_word_penalty), units.pieces
        )


def version_of(path: str | None) -> tuple[int, ...]:
    """A value that changes whenever the file does."""
    if path is None:
        return ()
    try:
        status = os.stat(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read_lexicon(path: str, encoding: str, units: Units) -> list[tuple[str, tuple[int, ...]]]:
    entries, unspellable = list[tuple[str, tuple[int, ...]]](), list[int]()
    for number, line in enumerate(read_entry_lines(path, encoding), 1):
        if fields := split_tokens(_COMMENT.sub("", composed(line))):
            word, spelling = _VARIANT.sub("", fields[0]), itertools.dropwhile(_PROBABILITY.fullmatch, fields[1:])
            labels = units.vocabulary.encode(list(spelling)) or units.encode(word)
            if units.special.unknown in labels or not labels:
                unspellable.append(number)
            else:
                entries.append((word, tuple(labels)))
    if not entries:
        raise UserError(
            f"{path}: the model's units, such as {units.examples}, cannot form any of its entries. "
            "A line is a word and its units, or a word alone; case matters."
        )
    if unspellable:
        logger.warning("%s: %s.", path, describe_dropped({"with units that the model lacks": unspellable}))
    return entries


@functools.lru_cache(maxsize=1)
def _word_ngram(path: str, encoding: str, version: tuple[int, ...]) -> WordNgram:
    """Cached, so that trying several weights from Python reads the file once."""
    return read_arpa(path, encoding)
