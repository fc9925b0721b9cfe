"""From prepared recordings to the job of training a recognizer."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from sockeye_like.audio.features import FRAMES_A_SECOND
from sockeye_like.audio.sound import Samples
from sockeye_like.core.errors import UserError
from sockeye_like.core.metric_names import SPEECH_METRICS
from sockeye_like.core.protocols import Job
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.prepared import Dropped, SpeechCorpus, describe_dropped, report
from sockeye_like.data.batch_loader import ShuffledBatchLoader, sorted_batches
from sockeye_like.families.asr.batches import UsableRecordings
from sockeye_like.families.asr.config import AsrConfig, AsrModel
from sockeye_like.families.asr.model import RecognizerShape, build_recognizer
from sockeye_like.families.asr.recognizer import AsrRecognizer
from sockeye_like.families.asr.task import AsrTask, Teacher
from sockeye_like.families.speech.label_ngram import LABEL_NGRAM_NAME, LabelNgram, TooManyStates, estimate
from sockeye_like.families.speech.options import RecognitionOptions, SpeechSettings
from sockeye_like.families.speech.recognizer import SpeechRecognizer
from sockeye_like.families.warm_start import parameter_counts, start_of
from sockeye_like.metrics.scores import choose_tokenizer, corpus_metrics
from sockeye_like.storage.lines import describe_lines, split_tokens
from sockeye_like.storage.model_dir import CONFIG_NAME
from sockeye_like.tokenizers.units import Units, composed
from sockeye_like.tokenizers.unknown import unknown_warnings
from sockeye_like.training.options import CheckpointOptions


class SampleTranscriber:
    shown = SPEECH_METRICS

    def __init__(
        self,
        model: SpeechRecognizer,
        listing: Manifest,
        corpus: SpeechCorpus,
        options: CheckpointOptions,
        beam: int = 1,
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
        return [one.text for one in self._recognition.decode(self._features, at_each_step)]

    def whole_words(self, line: str) -> str:
        return line


@dataclass(frozen=True)
class SpeechData:
    """Each pair is of the training data and the validation data."""

    corpora: tuple[SpeechCorpus, SpeechCorpus]
    #: Prepared training data has none.
    listings: tuple[Manifest | None, Manifest]
    noises: Sequence[Samples]

    def report(
        self, settings: SpeechSettings, unusable: Sequence[Dropped], units: Units | None, remedy: str
    ) -> tuple[list[str], list[str]]:
        """A summary and warnings. The `remedy` is for data of which nothing can be used."""
        summary, warnings = list[str](), list[str]()
        parts = zip(("Training data", "Validation data"), self.corpora, unusable, self.listings, strict=True)
        for title, corpus, dropped, listing in parts:
            describe = listing.describe if listing else describe_lines
            if sum(map(len, dropped.values())) == len(corpus.lines):
                raise UserError(f"{title}: nothing is left, {describe_dropped(dropped, describe)}. {remedy}")
            lines, found = report(title, corpus.description, dropped, describe)
            if units:
                unknown, labels = int((corpus.labels.ids[:] == units.special.unknown).sum()), corpus.description.labels
                lines[-1] += f", {unknown / labels:.2%} unknown"
                texts = (composed(one.text) for one in listing.recordings) if listing else ()
                is_fine_tuning = corpus is self.corpora[0] and bool(settings.start.finetune)
                found += unknown_warnings(
                    title, unknown, labels, texts, units.splitter, units.vocabulary, is_fine_tuning
                )
            summary, warnings = summary + lines, warnings + found
        return summary, warnings

    def decoder(self, settings: SpeechSettings, model: SpeechRecognizer, beam: int = 1) -> SampleTranscriber | None:
        if not settings.checkpoints.decode_and_evaluate:
            return None
        return SampleTranscriber(model, self.listings[1], self.corpora[1], settings.checkpoints, beam)


def batch_terms(settings: SpeechSettings) -> tuple[str, str]:
    """A line for the summary, and the flag that sizes a batch."""
    batches = settings.batches_in_use
    if batches.batch_type == "sentence":
        return f"Batch: {batches.batch_size:,} recordings", "--batch-size"
    return f"Batch: {batches.batch_size:,} padded frames at most", "--batch-frames"


def speech_job(settings: SpeechSettings, data: SpeechData, teacher: Teacher | None) -> Job:
    (training, validation), batches = data.corpora, settings.batches_in_use
    model = _new_model(training, settings)
    output_layers = [layer for layer in model.network.children() if isinstance(layer, nn.Linear)]
    start = start_of(model.network, settings.start, settings.recognizer.model, output_layers)
    classes, ngram = model.config.shape.classes, model.label_ngram
    strict = ngram if settings.recognizer.crf_smoothing == "none" else None
    usable = UsableRecordings(training, settings.recognizer), UsableRecordings(validation, settings.recognizer, strict)
    remedy = "Lower --subsampling or --stack-frames, or use longer units such as --subword unigram."
    summary, warnings = data.report(settings, [own.dropped for own in usable], model.units, remedy)
    summary.append(f"Output units: {classes:,} classes, by {model.units.kind}")
    files = {CONFIG_NAME: model.config.to_yaml(), **model.units.files()}
    if ngram:
        summary.append(f"Label model: order {settings.recognizer.crf_order}, {len(ngram.last):,} states")
        files[LABEL_NGRAM_NAME] = ngram.to_bytes()
    if teacher:
        teacher.check_fits(model.config)
    if settings.recognizer.chunk_frames:
        summary.append(f"Chunks: a stream's text follows its audio by at most {model.config.latency:.2f} s")
    if (flags := settings.conditions.flags_in_use) and not model.config.sample_rate:
        warnings.append(f"{', '.join(flags)}: no effect on stored features, whose kind is unknown.")
    # CTC-CRF has learned to work beside its label model, which greedy search cannot do justice to.
    decoder = data.decoder(settings, AsrRecognizer(model), beam=5 if ngram else 1)
    batch_line, batch_flag = batch_terms(settings)
    return Job(
        task=AsrTask(model, settings, teacher, data.noises),
        batch_loader=ShuffledBatchLoader(usable[0].lengths, usable[0].load, batches, settings.seed),
        validation=sorted_batches(usable[1].lengths, usable[1].load, batches),
        decoder=decoder,
        # CTC and a transducer also pay for every frame, so chance has no bound in terms of labels.
        chance_perplexity=classes if settings.recognizer.objective == "attention" else math.inf,
        files=files,
        summary=[*summary, parameter_counts(model.network), batch_line, *([decoder.describe()] if decoder else [])],
        batch_size=batches.batch_size,
        batch_size_setting=batch_flag,
        output_layers=output_layers,
        unit="labels",
        warnings=warnings,
        start=start,
    )


def _new_model(training: SpeechCorpus, settings: SpeechSettings) -> AsrModel:
    facts, longest, options = training.description, int(training.lengths.max()), settings.recognizer
    window = options.chunk_left_context + options.chunk_frames + options.chunk_right_context
    # Slowed recordings, and those that are transcribed later, may be longer than any here.
    positions = (
        2 * math.ceil((window or longest) / options.frames_in_one),
        2 * int(training.labels.lengths[:].max()) + 1,
    )
    shape = RecognizerShape(options, facts.bins, len(training.units.vocabulary), positions)
    network = build_recognizer(shape)
    network.front_end.adopt(facts.mean, facts.deviation, facts.deviation_within)
    model_config = AsrConfig(shape, facts.sample_rate, facts.unit_kind, longest / FRAMES_A_SECOND)
    return AsrModel(
        model_config, training.units, network, label_ngram_for(training, settings) if options.is_crf else None
    )


MOST_ARCS = 10_000_000
#: Of the sums that the loss keeps for a batch: two float64 numbers a state and encoder frame
MOST_BYTES = 4 * 2**30


def label_ngram_for(corpus: SpeechCorpus, settings: SpeechSettings) -> LabelNgram:
    options = settings.recognizer
    classes, longest = len(corpus.units.vocabulary), int(corpus.lengths.max())
    in_batch = (
        longest * settings.batches.batch_size
        if settings.batches.batch_type == "sentence"
        else max(longest, settings.data.batch_frames)
    )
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
