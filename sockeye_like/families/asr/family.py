"""The family of the native speech models."""

import dataclasses
import functools
import math

from torch import nn

from sockeye_like.audio.features import FRAMES_A_SECOND
from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import plain_code
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.options import RecordingOptions
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.data.audio.preparing import Recipe
from sockeye_like.families.asr.config import AsrConfig, AsrModel
from sockeye_like.families.asr.model import RecognizerShape, build_recognizer
from sockeye_like.families.asr.recognizer import AsrRecognizer
from sockeye_like.families.asr.task import AsrTask, FeatureLoader, Teacher
from sockeye_like.families.family import LoadOptions, Parent
from sockeye_like.families.speech.family import (
    ONLY_ATTENTION_TRANSLATES,
    SpeechBuilder,
    SpeechData,
    SpeechFamily,
    SpeechModelToTrain,
)
from sockeye_like.families.speech.label_ngram import LABEL_NGRAM_NAME, LabelNgram, TooManyStates, estimate
from sockeye_like.families.speech.options import SpeechSettings
from sockeye_like.families.warm_start import parameter_counts, start_of
from sockeye_like.storage.model_dir import CONFIG_NAME, ModelDir
from sockeye_like.tokenizers.units import Units

MOST_ARCS = 10_000_000
#: The limit on the sums that CTC-CRF keeps for a batch: two float64 numbers a state and encoder frame
MOST_BYTES = 4 * 2**30


class Asr(SpeechFamily):
    takes_samples = False
    units: Units

    def __init__(self, source: ModelDir, options: LoadOptions) -> None:
        super().__init__(source, options)
        self._config = AsrConfig.read(source)
        self.sample_rate, self.units = self._config.sample_rate, Units.read(source.folder, self._config.unit_kind)

    def recipe(self, manifest: Manifest, options: RecordingOptions, extend: bool) -> Recipe:
        if self.sample_rate:
            options = dataclasses.replace(options, sample_rate=self.sample_rate, num_mel_bins=self._config.shape.bins)
        units = self.units.extended(recording.text for recording in manifest.recordings) if extend else self.units
        return Recipe.learn(manifest, options, units)

    def units_of(self, corpus: SpeechCorpus, extend: bool) -> Units | None:
        return corpus.units if self.has_input_of(corpus) and corpus.units.begins_with(self.units, extend) else None

    @classmethod
    def builder(cls, settings: SpeechSettings, parent: Parent | None) -> SpeechBuilder:
        teacher = Teacher(*settings.teacher.teacher_model) if settings.teacher.teacher_model else None
        return SpeechBuilder(
            functools.partial(_build, settings, teacher),
            cls(parent.source, LoadOptions()) if parent else None,
            {"--teacher-model": f"weights with digest {teacher.digest}"} if teacher else {},
        )

    def load(self) -> AsrRecognizer:
        return AsrRecognizer(AsrModel.read(self.source, self.options.checkpoint, not self.loads_later))


def _build(settings: SpeechSettings, teacher: Teacher | None, data: SpeechData) -> SpeechModelToTrain:
    model, options = _new_model(data.training, settings, data.target_lang(plain_code)), settings.recognizer
    output_layers = [layer for layer in model.network.children() if isinstance(layer, nn.Linear)]
    start = start_of(model.network, settings.start, options.model, output_layers)
    classes, ngram = model.config.shape.classes, model.label_ngram
    summary, warnings = [f"Output units: {classes:,} classes, by {model.units.kind}"], []
    files = {CONFIG_NAME: model.config.to_yaml(), **model.units.files()}
    if ngram:
        summary.append(f"Label model: order {options.crf_order}, {len(ngram.last):,} states")
        files[LABEL_NGRAM_NAME] = ngram.to_bytes()
    if teacher:
        teacher.check_fits(model.config)
    if options.chunk_frames:
        summary.append(f"Chunks: a stream's text follows its audio by at most {model.config.latency:.2f} s")
    if (flags := settings.conditions.flags_in_use) and not model.config.sample_rate:
        warnings.append(f"{', '.join(flags)}: no effect on stored features, whose kind is unknown.")
    return SpeechModelToTrain(
        task=AsrTask(model, settings, teacher, data.noises),
        training=FeatureLoader(data.training, options),
        validation=FeatureLoader(data.validation, options, ngram if options.crf_smoothing == "none" else None),
        recognizer=AsrRecognizer(model),
        # CTC-CRF has learned to work beside its label model, which greedy search cannot do justice to.
        beam_size=5 if ngram else 1,
        units=model.units,
        chance_perplexity=classes if options.objective == "attention" else math.inf,
        remedy="Lower --subsampling or --stack-frames, or use longer units such as --subword unigram.",
        files=files,
        start=start,
        output_layers=output_layers,
        summary=[*summary, parameter_counts(model.network)],
        warnings=warnings,
    )


def _new_model(training: SpeechCorpus, settings: SpeechSettings, target: str | None) -> AsrModel:
    if target and settings.recognizer.objective != "attention":
        raise UserError(ONLY_ATTENTION_TRANSLATES)
    info, longest, options = training.info, int(training.lengths.max()), settings.recognizer
    window = options.chunk_left_context + options.chunk_frames + options.chunk_right_context
    # Slowed recordings, and those that are transcribed later, may be longer than any here.
    positions = (
        2 * math.ceil((window or longest) / options.frames_in_one),
        2 * int(training.labels.lengths[:].max()) + 1,
    )
    shape = RecognizerShape(options, info.bins, len(training.units.vocabulary), positions)
    network = build_recognizer(shape)
    network.front_end.adopt(info.mean, info.deviation, info.deviation_within)
    config = AsrConfig(shape, info.sample_rate, info.unit_kind, longest / FRAMES_A_SECOND, training.languages, target)
    return AsrModel(config, training.units, network, _label_ngram_for(training, settings) if options.is_crf else None)


def _label_ngram_for(corpus: SpeechCorpus, settings: SpeechSettings) -> LabelNgram:
    options = settings.recognizer
    classes, longest = len(corpus.units.vocabulary), int(corpus.lengths.max())
    if settings.counts_sentences:
        in_batch = longest * settings.batches_in_use.batch_size
    else:
        in_batch = max(longest, settings.data.batch_frames)
    most = min(MOST_ARCS // classes, MOST_BYTES // (16 * math.ceil(in_batch / options.frames_in_one)))
    try:
        return estimate(corpus.labels, classes, options.crf_order, options.crf_smoothing != "none", most)
    except TooManyStates as excess:
        lower = f"--crf-order {excess.order - 1}, " if excess.order > 2 else ""
        raise UserError(
            f"--crf-order {options.crf_order} does not fit: with {classes:,} classes it has {excess.states:,} states "
            f"or more, and there is room for {most:,}. The limits are {MOST_ARCS:,} arcs, and {MOST_BYTES // 2**30} GB "
            f"a batch. Use {lower}fewer units or a smaller batch."
        ) from None
