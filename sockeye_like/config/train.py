"""The settings of the train command."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sockeye_like.config import kinds, unsupported
from sockeye_like.config.data import BucketOptions, OrderOptions, SamplingOptions
from sockeye_like.config.factors import FactorTrainingOptions
from sockeye_like.config.finetuning import StartOptions, settings_of_model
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
    OrderOptions,
    SamplingOptions,
    FactorTrainingOptions,
    StartOptions,
    SpeechTrainingOptions,
    RecognizerOptions,
    LossOptions,
    TrainerOptions,
    BucketOptions,
):
    """Train a model, or go on with the run in the output folder."""

    unsupported = unsupported.TRAIN

    @classmethod
    def inherited(cls, given: Mapping[str, Any]) -> tuple[Mapping[str, Any], Collection[str]]:
        return settings_of_model(given["finetune"]) if given.get("finetune") else ({}, ())

    @property
    def metric_names(self) -> tuple[str, ...]:
        if self.task != "speech":
            return "perplexity", "accuracy", *TEXT_METRICS * (self.task == "translation")
        return "perplexity", *["accuracy"] * (self.objective == "attention"), *SPEECH_METRICS

    @property
    def model_width(self) -> int:
        return self.transformer_model_size[self.task == "lm"]

    @property
    def batches(self) -> OrderOptions:
        """In the terms of the batch plan, which counts frames as it does words."""
        values = plain_values(self, OrderOptions)
        if self.task == "speech":
            values["batch_sentences_multiple_of"] = 1
            if self.batch_type != "sentence":
                values |= {"batch_size": self.batch_frames, "batch_type": "max-word"}
        return OrderOptions(**values)

    def needs_every_piece(self) -> bool:
        return bool(self.subword_sampling)

    def shares_vocabulary(self) -> bool:
        return super().shares_vocabulary() or self.ties_embeddings

    def own_faults(self) -> Iterator[str]:
        if self.prepared_data and (self.source or self.target or self.manifest):
            yield f"Give either --prepared-data or {self.data_flags}, not both."
        if not self.prepared_data and not self.names_data:
            yield f"Give the training data with {self.data_flags}, or with --prepared-data."
        yield from (f"{flag(name)} is required." for name in self.validation_names if not getattr(self, name))
        if self.prepared_data and (flags := self.changed("source_factors", "target_factors")):
            yield f"{' and '.join(flags)}: --prepared-data brings its own factors."
        if self.lhuc and self.fixed_param_strategy:
            yield "--lhuc freezes all else, so it excludes --fixed-param-strategy."
        if self.task != "speech":
            yield from self.translation_faults() if self.task == "translation" else ()
            return
        yield from self.speech_faults()
        yield from self.chunk_faults(self.objective, self.feature_normalization, self.frames_in_one)
        counts_recordings = self.batch_type == "sentence" and not self.changed("batch_frames")
        if self.changed("batch_size", "batch_type") and not counts_recordings:
            yield "A batch of speech is set by --batch-frames, or else by --batch-type sentence and --batch-size."

    def own_notes(self) -> Iterator[str]:
        if self.task == "lm":
            yield from self.without_effect(
                "on a language model", "decode_and_evaluate", "stop_training_on_decoder_failure"
            )
        if self.task == "speech":
            yield from self.speech_notes()
            if self.objective != "attention":
                reason = f"with --objective {self.objective}"
                yield from self.without_effect(reason, "label_smoothing", "label_smoothing_impl")
