"""From the flags of train to a speech job."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

from sockeye_like.config.model_file import CONFIG_NAME
from sockeye_like.config.reading import input_paths
from sockeye_like.config.train import TrainConfig
from sockeye_like.data.feed import ShuffledFeed, sorted_batches
from sockeye_like.data.prepared_folder import contradictions, refuse_contradictions, unchanging
from sockeye_like.data.speech.filterbank import FRAMES_A_SECOND
from sockeye_like.data.speech.label_ngram import LABEL_NGRAM_NAME
from sockeye_like.data.speech.listing import Listing
from sockeye_like.data.speech.prepared import Description, SpeechCorpus
from sockeye_like.data.speech.preparing import Recipe, prepare_speech, settings_of
from sockeye_like.data.speech.statistics import describe_dropped, report
from sockeye_like.data.speech.units import Units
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


class SpeechSource:
    """Both manifests are prepared into the run's scratch folder, unless the training data comes prepared."""

    def __init__(self, config: TrainConfig) -> None:
        self._config = config

    @property
    def paths(self) -> list[str]:
        listings = [self._validation] if self._config.prepared_data else [self._training, self._validation]
        folders = {os.path.dirname(one.path) for listing in listings for one in listing.recordings}
        return [
            *input_paths(self._config),
            *filter(None, [self._config.prepared_data, self._config.twin_model, self._config.finetune]),
            *folders,
        ]

    def identify(self) -> dict[str, str]:
        identity, config = {"validation recordings": self._validation.fingerprint}, self._config
        if self._twin:
            identity["--twin-model"] = f"weights with digest {self._twin.digest}"
        if not config.prepared_data:
            subwords = settings_of(config)["subword_model"]
            given = {"--subword-model": f"digest {subwords}"} if subwords else {}
            return identity | {"training recordings": self._training.fingerprint} | given
        with unchanging(Path(config.prepared_data)):
            facts = Description.read(Path(config.prepared_data))
        stored = facts.recipe | {"sample_rate": facts.sample_rate}
        refuse_contradictions(config.prepared_data, contradictions(stored, settings_of(config), config))
        recipe = f"{facts.recipe} with the units {' '.join(facts.unit_files.values())}"
        return identity | {"training recordings": facts.listing, "prepared as": recipe}

    def prepare(self, scratch: Path) -> None:
        config, folder = self._config, self._training_folder(scratch)
        if not config.prepared_data and not _holds(folder, self._training, settings_of(config)):
            units = self._inherited
            if units and config.extend_vocab:
                units = units.extended(one.text for one in self._training.recordings)
            self._prepare(self._training, Recipe.learn(self._training, config, units), folder)
        with unchanging(folder):
            training = SpeechCorpus.open(folder)
        facts = training.description
        # Validation features are only as good as the training data whose units and rate they share.
        settings = facts.recipe | {"units of": facts.listing}
        if not _holds(scratch / "validation", self._validation, settings):
            recipe = Recipe(settings, training.units, facts.sample_rate, facts.bins)
            self._prepare(self._validation, recipe, scratch / "validation")

    @contextlib.contextmanager
    def open(self, scratch: Path) -> Iterator[Job]:
        with unchanging(self._training_folder(scratch)):
            folders = self._training_folder(scratch), scratch / "validation"
            training, validation = (SpeechCorpus.open(folder, self._config.corpus_in_memory) for folder in folders)
            self._check_inheritance(training)
            yield self._job(training, validation)

    @functools.cached_property
    def _training(self) -> Listing:
        return Listing.read(
            str(self._config.manifest), self._config.encoding, bool(self._start and not self._start.sample_rate)
        )

    @functools.cached_property
    def _validation(self) -> Listing:
        config = self._config
        rate = (
            Description.read(Path(config.prepared_data)).sample_rate
            if config.prepared_data
            else self._training.commonest_rate
        )
        return Listing.read(str(config.validation_manifest), config.encoding, prefers_features=rate is None)

    @functools.cached_property
    def _twin(self) -> Twin | None:
        return Twin(self._config.twin_model) if self._config.twin_model else None

    @functools.cached_property
    def _start(self) -> SpeechConfig | None:
        return SpeechConfig.read(Path(self._config.finetune)) if self._config.finetune else None

    @functools.cached_property
    def _inherited(self) -> Units | None:
        return Units.read(Path(str(self._config.finetune)), self._start.unit_kind) if self._start else None

    def _check_inheritance(self, training: SpeechCorpus) -> None:
        if not (self._start and self._inherited):
            return
        old, own = self._inherited.vocabulary.tokens, training.units.vocabulary.tokens
        is_same = (own[: len(old)] if self._config.extend_vocab else own) == old
        if not is_same or training.description.sample_rate != self._start.sample_rate:
            raise UserError(
                f"The training data does not have the units and the kind of features of {self._config.finetune}. "
                "Train on a manifest, with audio or stored features as that model was."
            )

    def _training_folder(self, scratch: Path) -> Path:
        return Path(self._config.prepared_data or scratch)

    def _prepare(self, listing: Listing, recipe: Recipe, folder: Path) -> None:
        prepare_speech(listing, recipe, folder, self._config.threads or os.cpu_count() or 1, not self._config.quiet)

    def _job(self, training: SpeechCorpus, validation: SpeechCorpus) -> Job:
        config, model, batches = self._config, _new_model(training, self._config), self._config.batches
        start = start_of(model.network, config)
        classes, ngram = model.config.shape.classes, model.label_ngram
        strict = ngram if config.crf_smoothing == "none" else None
        usable = UsableRecordings(training, config), UsableRecordings(validation, config, strict)
        summary, warnings = list[str](), list[str]()
        for title, corpus, own in zip(
            ("Training data", "Validation data"), (training, validation), usable, strict=True
        ):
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
        if self._twin:
            self._twin.check_fits(model.config)
        if config.chunk_frames:
            summary.append(f"Chunks: a stream's text follows its audio by at most {model.config.latency:.2f} s")
        unit = "recordings" if batches.batch_type == "sentence" else "padded frames at most"
        summary += [parameter_counts(model.network), f"Batch: {batches.batch_size:,} {unit}"]
        decoder = None
        if config.decode_and_evaluate:
            decoder = SampleTranscriber(model, self._validation, validation, config.decode_and_evaluate)
            summary.append(decoder.describe())
        return Job(
            task=SpeechTask(model, config, self._twin),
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


def _holds(folder: Path, listing: Listing, settings: dict[str, object]) -> bool:
    try:
        earlier = SpeechCorpus.open(folder)
    except UserError:
        return False
    lines = sorted([*earlier.lines.tolist(), *(line for own in earlier.description.dropped.values() for line in own)])
    is_same = earlier.description.listing == listing.fingerprint and earlier.description.recipe == settings
    return is_same and lines == [one.line for one in listing.recordings]
