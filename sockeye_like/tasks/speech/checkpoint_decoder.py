"""Transcribing a fixed sample of the validation recordings during training."""

import random
from collections.abc import Callable

from sockeye_like.config.training import SPEECH_METRICS, CheckpointOptions
from sockeye_like.data.audio.listing import Listing
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.data.audio.units import composed
from sockeye_like.data.lines import split_tokens
from sockeye_like.metrics.scores import corpus_metrics
from sockeye_like.metrics.tokenization import choose_tokenizer
from sockeye_like.tasks.speech.engine import LoadedRecognizer
from sockeye_like.tasks.speech.inference_options import RecognitionOptions


class SampleTranscriber:
    shown = SPEECH_METRICS

    def __init__(
        self, model: LoadedRecognizer, listing: Listing, corpus: SpeechCorpus, options: CheckpointOptions, beam: int = 1
    ) -> None:
        rows, sample_size = list(range(len(corpus.lines))), options.decode_and_evaluate
        if 0 < sample_size < len(rows):
            # Not the run's seed: scores stay comparable between runs.
            rows = sorted(random.Random(0).sample(rows, sample_size))
        recordings, tokenizer = [listing.numbered[int(corpus.lines[row])] for row in rows], options.metric_tokenizer
        self._recognition, self._beam = model.recognition(RecognitionOptions(beam_size=beam)), beam
        self._features = [corpus.features_of(row) for row in rows]
        self.inputs = [" ".join(split_tokens(one.id)) for one in recordings]
        self.references = [composed(one.text) for one in recordings]
        metrics = corpus_metrics(choose_tokenizer(self.references) if tokenizer == "auto" else tokenizer)
        self.scorers = {name: metrics[name] for name in SPEECH_METRICS}

    def describe(self) -> str:
        return f"Checkpoint decoder: {len(self.inputs):,} recordings, beam {self._beam}"

    def decode(self, at_each_step: Callable[[], None]) -> list[str]:
        return [one.text for one in self._recognition.of(self._features, at_each_step)]

    def whole_words(self, line: str) -> str:
        return line
