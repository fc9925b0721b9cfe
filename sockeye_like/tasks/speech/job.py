"""From prepared recordings and a model of any family to the job of training it."""

import random
import time
from collections.abc import Callable, Sequence
from typing import Any

from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Job
from sockeye_like.data.alignment import check_alignment
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.prepared import SpeechCorpus, describe_dropped, report
from sockeye_like.data.batching import ShuffledBatchLoader, sorted_batches
from sockeye_like.families.speech.family import SpeechModelToTrain
from sockeye_like.families.speech.options import SpeechSettings
from sockeye_like.families.speech.recognizer import SpeechRecognizer
from sockeye_like.families.speech.search_options import RecognitionOptions
from sockeye_like.metrics.scores import choose_tokenizer
from sockeye_like.metrics.table import checkpoint_metrics
from sockeye_like.storage.lines import describe_lines, split_tokens
from sockeye_like.tokenizers.units import composed
from sockeye_like.tokenizers.unknown import unknown_warnings

#: In frames, from benchmarks/pass_size.py
_LARGEST_CPU_PASS = 6000
_REHEARSED = 8
_LEAKED_SHARE = 0.05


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
        if not settings.start.is_resumed:
            problems += _alignment_warnings(title, corpus, manifest)
        kept = corpus.info.recordings - sum(map(len, usable.dropped.values()))
        sizes += [f"{title}: {kept:,} recordings", *lines[1:]]
        summary, warnings = summary + lines, warnings + problems
    summary += [*built.summary, *_preset_hint(settings)]
    if manifests[0]:
        warnings += _leak_warnings(manifests[0], manifests[1])
    decoder = None
    if settings.checkpoints.decode_and_evaluate:
        decoder = SampleTranscriber(built.recognizer, manifests[1], corpora[1], settings, built.beam_size)
        summary.append(decoder.describe())
    training, validation = built.training, built.validation
    return Job(
        task=built.task,
        batch_loader=ShuffledBatchLoader(
            training.lengths, training.load, batches, settings.seed, lay_out=training.lay_out, has_random_sizes=True
        ),
        validation=sorted_batches(validation.lengths, validation.load, batches, validation.lay_out),
        decoder=decoder,
        chance_perplexity=built.chance_perplexity,
        files=built.files,
        summary=summary,
        data_sizes=sizes,
        batch_size=batches.batch_size,
        batch_unit="recordings" if batches.batch_type == "sentence" else "padded frames at most",
        # Batch norm sees a pass, so a batch whose size the user has given stays whole.
        largest_cpu_pass=_LARGEST_CPU_PASS if settings.updates.global_batch_size else None,
        length_setting="--max-duration",
        output_layers=built.output_layers,
        unit="labels",
        warnings=[*warnings, *built.warnings],
        start=built.start,
        untraceable=built.untraceable,
        may_skip_parameters=built.may_skip_parameters,
        overflows_float16=built.overflows_float16,
    )


def _preset_hint(settings: SpeechSettings) -> list[str]:
    recognizer, is_tuning = settings.recognizer, settings.tunes_pretrained
    name = "finetune" if is_tuning else "streaming" if recognizer.chunk_frames else recognizer.objective
    return settings.preset_hint(f"speech/{name}", is_tuning)


def _alignment_warnings(title: str, corpus: SpeechCorpus, manifest: Manifest | None) -> list[str]:
    def place(row: int) -> str:
        recording = manifest and manifest.numbered[int(corpus.lines[row])]
        return f"the recording {recording.id}" if recording else f"line {corpus.lines[row]:,}"

    # The check allows for the noise of a few characters, which in speech are tenths of a second.
    tenths, labels = corpus.lengths[:] // 10, corpus.labels.lengths[:]
    return check_alignment(title, tenths, labels, place, ("recording", "transcript"))


def _leak_warnings(training: Manifest, validation: Manifest) -> list[str]:
    known = set(training.identities)
    if (leaked := sum(identity in known for identity in validation.identities)) <= _LEAKED_SHARE * len(
        validation.identities
    ):
        return []
    return [f"Validation scores will be too good: {leaked:,} recordings of {validation.name} are in {training.name}."]


class SampleTranscriber:
    """The checkpoint decoder, which transcribes a sample of the validation recordings."""

    def __init__(
        self, model: SpeechRecognizer, manifest: Manifest, corpus: SpeechCorpus, settings: SpeechSettings, beam: int
    ) -> None:
        options = settings.checkpoints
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
        self.sources = [recording.path for recording in recordings]
        tokenizer = choose_tokenizer(self.references) if tokenizer == "auto" else tokenizer
        self.scorers, self.shown = checkpoint_metrics("speech", tokenizer, settings.asked_metrics)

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
