"""From prepared recordings and a model of any family to the job of training it."""

import collections

import numpy as np

from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Job
from sockeye_like.data.alignment import check_alignment
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.prepared import SpeechCorpus, describe_dropped, report
from sockeye_like.data.batching import ShuffledBatchLoader, sorted_batches
from sockeye_like.families.speech.batches import UsableRecordings
from sockeye_like.families.speech.family import SpeechModelToTrain
from sockeye_like.families.speech.options import SpeechSettings
from sockeye_like.storage.lines import describe_lines
from sockeye_like.tasks.speech.checkpoint_decoder import SampleTranscriber
from sockeye_like.tokenizers.units import composed
from sockeye_like.tokenizers.unknown import unknown_warnings

#: In frames, from benchmarks/pass_size.py
_LARGEST_CPU_PASS = 6000
_LEAKED_SHARE = 0.05


def speech_job(settings: SpeechSettings, built: SpeechModelToTrain, manifests: tuple[Manifest | None, Manifest]) -> Job:
    """`manifests` are of the training data and the validation data. Prepared training data has none."""
    corpora = built.training.corpus, built.validation.corpus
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
        lines += _recordings_by_language(usable)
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
    mix = training.mixer(settings.data.corpus_weights)
    return Job(
        task=built.task,
        batch_loader=ShuffledBatchLoader(
            training.lengths, training.load, batches, settings.seed, mix, training.lay_out, has_random_sizes=True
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


def _recordings_by_language(usable: UsableRecordings) -> list[str]:
    groups, counts = usable.corpus.groups, collections.Counter[str]()
    sizes = np.bincount(usable.corpus.group_numbers[usable.rows], minlength=len(groups))
    for group, count in zip(groups, sizes, strict=True):
        counts[group.language] += int(count)
    parts = (f"{count:,} in {language or 'no stated language'}" for language, count in counts.items())
    return [f"  {', '.join(parts)}"] if len(counts) > 1 else []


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
    leaked = sum(identity in known for identity in validation.identities)
    if leaked <= _LEAKED_SHARE * len(validation.identities):
        return []
    return [f"Validation scores will be too good: {leaked:,} recordings of {validation.name} are in {training.name}."]
