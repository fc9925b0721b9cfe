"""From prepared recordings and a model of any family to the job of training it."""

import random
from collections.abc import Callable

from sockeye_like.core.errors import UserError
from sockeye_like.core.metric_names import SPEECH_METRICS
from sockeye_like.core.protocols import Job
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.prepared import SpeechCorpus, describe_dropped, report
from sockeye_like.data.batching import ShuffledBatchLoader, sorted_batches
from sockeye_like.families.speech.family import SpeechModelToTrain
from sockeye_like.families.speech.options import SpeechSettings
from sockeye_like.families.speech.recognizer import SpeechRecognizer
from sockeye_like.families.speech.search_options import RecognitionOptions
from sockeye_like.metrics.scores import choose_tokenizer
from sockeye_like.metrics.table import corpus_metrics
from sockeye_like.storage.lines import describe_lines, split_tokens
from sockeye_like.tokenizers.units import composed
from sockeye_like.tokenizers.unknown import unknown_warnings
from sockeye_like.training.options import CheckpointOptions


def speech_job(
    settings: SpeechSettings,
    built: SpeechModelToTrain,
    corpora: tuple[SpeechCorpus, SpeechCorpus],
    manifests: tuple[Manifest | None, Manifest],
) -> Job:
    """Each pair is of the training data and the validation data. Prepared training data has no manifest."""
    summary, sizes, warnings, batches = list[str](), list[str](), list[str](), settings.batches_in_use
    for title, corpus, usable, manifest in zip(
        ("Training data", "Validation data"), corpora, (built.training, built.validation), manifests, strict=True
    ):
        describe = manifest.describe if manifest else describe_lines
        if sum(map(len, usable.dropped.values())) == len(corpus.lines):
            raise UserError(f"{title}: nothing is left, {describe_dropped(usable.dropped, describe)}. {built.remedy}")
        lines, problems = report(title, corpus.info, usable.dropped, describe)
        if units := built.units:
            unknown, labels = int((corpus.labels.ids[:] == units.special.unknown).sum()), corpus.info.labels
            lines[-1] += f", {unknown / labels:.2%} unknown"
            texts = (composed(recording.text) for recording in manifest.recordings) if manifest else ()
            is_fine_tuning = corpus is corpora[0] and bool(settings.start.finetune)
            problems += unknown_warnings(
                title, unknown, labels, texts, units.splitter, units.vocabulary, is_fine_tuning
            )
        kept = corpus.info.recordings - sum(map(len, usable.dropped.values()))
        sizes += [f"{title}: {kept:,} recordings", *lines[1:]]
        summary, warnings = summary + lines, warnings + problems
    by_sentence = batches.batch_type == "sentence"
    summary += [
        *built.summary,
        f"Batch: {batches.batch_size:,} {'recordings' if by_sentence else 'padded frames at most'}",
    ]
    decoder = None
    if settings.checkpoints.decode_and_evaluate:
        decoder = SampleTranscriber(built.recognizer, manifests[1], corpora[1], settings.checkpoints, built.beam_size)
        summary.append(decoder.describe())
    training, validation = built.training, built.validation
    return Job(
        task=built.task,
        batch_loader=ShuffledBatchLoader(
            training.lengths, training.load, batches, settings.seed, load_augmented=training.load_augmented
        ),
        validation=sorted_batches(validation.lengths, validation.load, batches),
        decoder=decoder,
        chance_perplexity=built.chance_perplexity,
        files=built.files,
        summary=summary,
        data_sizes=sizes,
        batch_size=batches.batch_size,
        batch_size_setting="--batch-size" if by_sentence else "--batch-frames",
        output_layers=built.output_layers,
        unit="labels",
        warnings=[*warnings, *built.warnings],
        start=built.start,
        untraceable=built.untraceable,
        may_skip_parameters=built.may_skip_parameters,
        overflows_float16=built.overflows_float16,
    )


class SampleTranscriber:
    """The checkpoint decoder, which transcribes a sample of the validation recordings."""

    shown = SPEECH_METRICS

    def __init__(
        self, model: SpeechRecognizer, manifest: Manifest, corpus: SpeechCorpus, options: CheckpointOptions, beam: int
    ) -> None:
        rows, sample_size = list(range(len(corpus.lines))), options.decode_and_evaluate
        if 0 < sample_size < len(rows):
            # The seed is fixed, so that scores are comparable between runs.
            rows = sorted(random.Random(0).sample(rows, sample_size))
        recordings, tokenizer = [manifest.numbered[int(corpus.lines[row])] for row in rows], options.metric_tokenizer
        self._decoder, self._beam = model.decoder(RecognitionOptions(beam_size=beam)), beam
        stored = map(corpus.features_of, rows)
        self._model_inputs = list(map(model.input_of, stored) if corpus.info.has_samples else stored)
        self.inputs = [" ".join(split_tokens(recording.id)) for recording in recordings]
        self.references = [composed(recording.text) for recording in recordings]
        metrics = corpus_metrics(choose_tokenizer(self.references) if tokenizer == "auto" else tokenizer)
        self.scorers = {name: metrics[name] for name in SPEECH_METRICS}

    def describe(self) -> str:
        return f"Checkpoint decoder: {len(self.inputs):,} recordings, beam {self._beam}"

    def decode(self, at_each_step: Callable[[], None]) -> list[str]:
        hypotheses = iter(self._decoder.decode(list(filter(len, self._model_inputs)), at_each_step))
        return [next(hypotheses).text if len(content) else "" for content in self._model_inputs]

    def whole_words(self, line: str) -> str:
        return line
