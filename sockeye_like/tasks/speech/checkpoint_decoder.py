"""Decoding a sample of the validation recordings at each checkpoint, and scoring each language of it."""

import collections
import functools
import random
import re
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from sockeye_like.core.metric_names import SPEECH_METRICS, TRANSLATION_METRICS
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.families.speech.options import SpeechSettings
from sockeye_like.families.speech.recognizer import SpeechRecognizer
from sockeye_like.families.speech.search_options import RecognitionOptions
from sockeye_like.metrics.scores import CorpusMetric, Lines, choose_tokenizer
from sockeye_like.metrics.table import checkpoint_metrics
from sockeye_like.storage.lines import split_tokens
from sockeye_like.tokenizers.units import composed

_REHEARSED = 8
_NOT_IN_A_NAME = re.compile(r"\W+")


class SampleTranscriber:
    """The checkpoint decoder, which transcribes a sample of the validation recordings."""

    def __init__(
        self, model: SpeechRecognizer, manifest: Manifest, corpus: SpeechCorpus, settings: SpeechSettings, beam: int
    ) -> None:
        options = settings.checkpoints
        sample = _sample(corpus, options.decode_and_evaluate)
        rows = sorted(row for chosen in sample.values() for row in chosen)
        recordings = [manifest.numbered[int(corpus.lines[row])] for row in rows]
        self._decoder, self._beam = model.decoder(RecognitionOptions(beam_size=beam)), beam
        stored = map(corpus.features_of, rows)
        self._model_inputs = list(map(model.input_of, stored) if corpus.info.has_samples else stored)
        self.inputs = [" ".join(split_tokens(recording.id)) for recording in recordings]
        self.references = [composed(recording.text) for recording in recordings]
        self.sources = [recording.path for recording in recordings]

        def metrics(names: Sequence[str], references: Lines) -> tuple[dict[str, CorpusMetric], list[str]]:
            tokenizer = choose_tokenizer(references) if options.metric_tokenizer == "auto" else options.metric_tokenizer
            return checkpoint_metrics(names, tokenizer, settings.asked_metrics)

        usual = TRANSLATION_METRICS if model.traits.target_lang else SPEECH_METRICS
        asked = [name for name in (*SPEECH_METRICS, *TRANSLATION_METRICS) if name in settings.asked_metrics]
        whole, self.shown = metrics([*usual, *asked], self.references)
        self.scorers = dict[str, Callable[..., float]](whole)
        lines = dict(zip(rows, zip(self.sources, self.references, strict=True), strict=True))
        for code in filter(None, sample if len(sample) > 1 else ()):
            part = {lines[row] for row in sample[code]}
            scorers, shown = metrics(usual, sorted(text for _, text in part))
            for name in shown:
                self.shown.append(f"{name}-{_NOT_IN_A_NAME.sub('+', code)}")
                self.scorers[self.shown[-1]] = functools.partial(_of_part, scorers[name], part)

    def describe(self) -> str:
        return f"Checkpoint decoder: {len(self.inputs):,} recordings, beam {self._beam}"

    def decode(self, at_each_step: Callable[[], None]) -> list[str]:
        return self._transcribe(self._model_inputs, at_each_step)

    def rehearse(self) -> tuple[dict[int, str], float]:
        chosen, start = range(0, len(self.inputs), -(-len(self.inputs) // _REHEARSED)), time.perf_counter()
        outputs = self._transcribe([self._model_inputs[index] for index in chosen], lambda: None)
        return dict(zip(chosen, outputs, strict=True)), (time.perf_counter() - start) * len(self.inputs) / len(chosen)

    def whole_words(self, line: str) -> str:
        return line

    def _transcribe(self, model_inputs: Sequence[Any], at_each_step: Callable[[], None]) -> list[str]:
        hypotheses = iter(self._decoder.decode(list(filter(len, model_inputs)), at_each_step))
        return [next(hypotheses).text if len(content) else "" for content in model_inputs]


def _sample(corpus: SpeechCorpus, size: int) -> dict[str, list[int]]:
    """So many rows of each language. The seed is fixed, so that scores are comparable between runs."""
    by_language = collections.defaultdict[str, list[int]](list)
    for row in range(len(corpus.lines)):
        by_language[corpus.language_of(row)].append(row)
    return {
        code: random.Random(0).sample(rows, size) if 0 < size < len(rows) else rows
        for code, rows in by_language.items()
    }


def _of_part(
    metric: CorpusMetric, part: Collection[tuple[str, str]], hypotheses: Lines, references: Lines, sources: Lines
) -> float:
    """Scores the lines whose file and reference are in `part`. A rehearsal may have none of them."""
    pairs = [pair for *pair, path in zip(hypotheses, references, sources, strict=True) if (path, pair[1]) in part]
    return metric(*zip(*pairs, strict=True)) if pairs else 0.0
