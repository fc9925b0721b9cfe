"""The settings of the train command."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds, unsupported
from sockeye_like.config.data import BatchOptions, BucketOptions, TextOptions
from sockeye_like.config.model import LossOptions
from sockeye_like.config.options import Change, Options, flag, option, plain_values
from sockeye_like.config.speech import RecognizerOptions, SpeechTrainingOptions
from sockeye_like.config.tasks import DataOptions
from sockeye_like.config.training import SPEECH_METRICS, TEXT_METRICS, TrainerOptions


@dataclass(frozen=True, kw_only=True)
class InputOptions(Options):
    """Prepared data and validation text."""

    prepared_data: str | None = option(
        None, kinds.FOLDER, "A folder made by prepare_data, in place of the training data.", "-d",
        change=Change.PER_WORKER,
    )  # fmt: skip
    validation_source: str | None = option(
        None, kinds.INPUT_FILE, "Source side of the validation text.", "-vs", change=Change.PER_WORKER
    )
    validation_target: str | None = option(
        None, kinds.INPUT_FILE, "Target side of the validation text.", "-vt", change=Change.PER_WORKER
    )


@dataclass(frozen=True, kw_only=True)
class TrainConfig(
    DataOptions,
    InputOptions,
    TextOptions,
    BatchOptions,
    SpeechTrainingOptions,
    RecognizerOptions,
    LossOptions,
    TrainerOptions,
    BucketOptions,
):
    """Train a model, or go on with the run in the output folder."""

    unsupported = unsupported.TRAIN

    @property
    def metric_names(self) -> tuple[str, ...]:
        if self.task == "translation":
            return "perplexity", "accuracy", *TEXT_METRICS
        return "perplexity", *["accuracy"] * (self.objective == "attention"), *SPEECH_METRICS

    @property
    def model_width(self) -> int:
        return self.transformer_model_size[0]

    @property
    def batches(self) -> BatchOptions:
        """In the terms of the batch plan, which counts frames as it does words."""
        values = plain_values(self, BatchOptions)
        if self.task == "speech":
            values["batch_sentences_multiple_of"] = 1
            if self.batch_type != "sentence":
                values |= {"batch_size": self.batch_frames, "batch_type": "max-word"}
        return BatchOptions(**values)

    def shares_vocabulary(self) -> bool:
        return self.shared_vocab or self.ties_embeddings

    def own_faults(self) -> Iterator[str]:
        if self.prepared_data and (self.source or self.target or self.manifest):
            yield f"Give either --prepared-data or {self.data_flags}, not both."
        if not self.prepared_data and not self.names_data:
            yield f"Give the training data with {self.data_flags}, or with --prepared-data."
        needed = ["validation_manifest"] if self.task == "speech" else ["validation_source", "validation_target"]
        yield from (f"{flag(name)} is required." for name in needed if not getattr(self, name))
        if self.task == "translation":
            yield from self.translation_faults()
            return
        yield from self.speech_faults()
        yield from self.chunk_faults(self.objective, self.feature_normalization, self.frames_in_one)
        counts_recordings = self.batch_type == "sentence" and not self.changed("batch_frames")
        if self.changed("batch_size", "batch_type") and not counts_recordings:
            yield "A batch of speech is set by --batch-frames, or else by --batch-type sentence and --batch-size."

    def own_notes(self) -> Iterator[str]:
        if self.task == "speech":
            yield from self.speech_notes()
            if self.objective != "attention":
                reason = f"with --objective {self.objective}"
                yield from self.without_effect(reason, "label_smoothing", "label_smoothing_impl")
