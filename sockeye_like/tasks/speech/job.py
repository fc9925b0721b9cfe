"""From prepared recordings to the job of training a recogniser."""

import math

from sockeye_like.config.model_file import CONFIG_NAME
from sockeye_like.config.train import TrainConfig
from sockeye_like.data.feed import ShuffledFeed, sorted_batches
from sockeye_like.data.speech.filterbank import FRAMES_A_SECOND
from sockeye_like.data.speech.label_ngram import LABEL_NGRAM_NAME
from sockeye_like.data.speech.listing import Listing
from sockeye_like.data.speech.prepared import SpeechCorpus
from sockeye_like.data.speech.statistics import describe_dropped, report
from sockeye_like.errors import UserError
from sockeye_like.models.recognizers import RecognizerShape, build_recognizer
from sockeye_like.protocols import Job
from sockeye_like.tasks.parameter_counts import parameter_counts
from sockeye_like.tasks.speech.batches import UsableRecordings
from sockeye_like.tasks.speech.checkpoint_decoder import SampleTranscriber
from sockeye_like.tasks.speech.crf import label_ngram_for
from sockeye_like.tasks.speech.model_config import SpeechConfig
from sockeye_like.tasks.speech.stored import SpeechModel
from sockeye_like.tasks.speech.task import SpeechTask
from sockeye_like.tasks.speech.twin import Twin
from sockeye_like.tasks.starting import start_of


def speech_job(
    config: TrainConfig, training: SpeechCorpus, validation: SpeechCorpus, listing: Listing, twin: Twin | None
) -> Job:
    """`listing` is that of the validation recordings."""
    model, batches = _new_model(training, config), config.batches
    start = start_of(model.network, config)
    classes, ngram = model.config.shape.classes, model.label_ngram
    strict = ngram if config.crf_smoothing == "none" else None
    usable = UsableRecordings(training, config), UsableRecordings(validation, config, strict)
    summary, warnings = list[str](), list[str]()
    for title, corpus, own in zip(("Training data", "Validation data"), (training, validation), usable, strict=True):
        if not own:
            raise UserError(
                f"{title}: nothing is left, {describe_dropped(own.dropped)}. "
                "Lower --subsampling or --stack-frames, or use longer units such as --subword unigram."
            )
        lines, cautions = report(title, corpus.description, own.dropped)
        summary, warnings = summary + lines, warnings + cautions
    summary.append(f"Units: {classes:,} classes, by {model.units.kind}")
    files = {CONFIG_NAME: model.config.to_yaml(), **model.units.files()}
    if ngram:
        summary.append(f"Label model: order {config.crf_order}, {len(ngram.last):,} states")
        files[LABEL_NGRAM_NAME] = ngram.to_bytes()
    if twin:
        twin.check_fits(model.config)
    if config.chunk_frames:
        summary.append(f"Chunks: a stream's text follows its audio by at most {model.config.latency:.2f} s")
    unit = "recordings" if batches.batch_type == "sentence" else "padded frames at most"
    summary += [parameter_counts(model.network), f"Batch: {batches.batch_size:,} {unit}"]
    decoder = None
    if config.decode_and_evaluate:
        decoder = SampleTranscriber(model, listing, validation, config.decode_and_evaluate)
        summary.append(decoder.describe())
    return Job(
        task=SpeechTask(model, config, twin),
        feed=ShuffledFeed(usable[0].lengths, usable[0].load, batches, config.seed),
        validation=sorted_batches(usable[1].lengths, usable[1].load, batches),
        decoder=decoder,
        # CTC and a transducer also pay for every frame, so chance has no bound in terms of labels.
        chance_perplexity=classes if config.objective == "attention" else math.inf,
        files=files,
        summary=summary,
        batch_size=batches.batch_size,
        unit="labels",
        warnings=warnings,
        start=start,
    )


def _new_model(training: SpeechCorpus, config: TrainConfig) -> SpeechModel:
    facts, longest = training.description, int(training.lengths.max())
    window = config.chunk_left_context + config.chunk_frames + config.chunk_right_context
    # Slowed recordings, and those that are transcribed later, may be longer than any here.
    positions = 2 * math.ceil((window or longest) / config.frames_in_one), 2 * int(training.labels.lengths.max()) + 1
    shape = RecognizerShape(config, facts.bins, len(training.units.vocabulary), positions)
    network = build_recognizer(shape)
    network.front_end.adopt(facts.mean, facts.deviation, facts.deviation_within)
    model_config = SpeechConfig(shape, facts.sample_rate, facts.unit_kind, longest / FRAMES_A_SECOND)
    return SpeechModel(
        model_config, training.units, network, label_ngram_for(training, config) if config.is_crf else None
    )
