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
from sockeye_like.tasks.speech.inference_options import RecognitionOptions
from sockeye_like.tasks.speech.model_folder import SpeechModel
from sockeye_like.tasks.speech.recognition import Recognition


class SampleTranscriber:
    shown = SPEECH_METRICS

    def __init__(self, model: SpeechModel, listing: Listing, corpus: SpeechCorpus, options: CheckpointOptions) -> None:
        rows, sample_size, tokenizer = (
            list(range(len(corpus.lines))),
            options.decode_and_evaluate,
            options.metric_tokenizer,
        )
        if 0 < sample_size < len(rows):
            # Not the run's seed: scores stay comparable between runs.
            rows = sorted(random.Random(0).sample(rows, sample_size))
        by_line = {one.line: one for one in listing.recordings}
        recordings = [by_line[int(corpus.lines[row])] for row in rows]
        # CTC-CRF has learned to work beside its label model, which greedy search cannot do justice to.
        self._recognition = Recognition(model, RecognitionOptions(beam_size=5 if model.label_ngram else 1))
        self._features = [corpus.features_of(row) for row in rows]
        self.inputs = [" ".join(split_tokens(one.id)) for one in recordings]
        self.references = [composed(one.text) for one in recordings]
        metrics = corpus_metrics(choose_tokenizer(self.references) if tokenizer == "auto" else tokenizer)
        self.scorers = {name: metrics[name] for name in SPEECH_METRICS}

    def describe(self) -> str:
        return f"Checkpoint decoder: {len(self.inputs):,} recordings, beam {self._recognition.options.beam}"

    def decode(self, at_each_step: Callable[[], None]) -> list[str]:
        return [" ".join(one.words) for one in self._recognition.of(self._features, at_each_step)]

    def whole_words(self, line: str) -> str:
        return line
