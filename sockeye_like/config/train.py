"""The settings of the train command."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds, unsupported
from sockeye_like.config.data import BatchOptions, BucketOptions, CorpusOptions, TextOptions
from sockeye_like.config.model import LossOptions, ModelOptions
from sockeye_like.config.options import Change, Options, option
from sockeye_like.config.training import TrainerOptions


@dataclass(frozen=True, kw_only=True)
class InputOptions(Options):
    """Task and data."""

    task: str = option("translation", kinds.choice("translation"), "What kind of model to train.")
    prepared_data: str | None = option(
        None, kinds.FOLDER, "A folder made by prepare_data, in place of --source and --target.", "-d",
        change=Change.PER_WORKER,
    )  # fmt: skip
    validation_source: str = option(
        "", kinds.INPUT_FILE, "Source side of the validation text.", "-vs", required=True, change=Change.PER_WORKER
    )
    validation_target: str = option(
        "", kinds.INPUT_FILE, "Target side of the validation text.", "-vt", required=True, change=Change.PER_WORKER
    )


@dataclass(frozen=True, kw_only=True)
class TrainConfig(
    InputOptions, CorpusOptions, TextOptions, BatchOptions, ModelOptions, LossOptions, TrainerOptions, BucketOptions
):
    """Train a model, or go on with the run in the output folder."""

    unsupported = unsupported.TRAIN

    def shares_vocabulary(self) -> bool:
        return self.shared_vocab or self.ties_embeddings

    def own_faults(self) -> Iterator[str]:
        if self.prepared_data and (self.source or self.target):
            yield "Give either --prepared-data or --source and --target, not both."
        if not self.prepared_data and not (self.source and self.target):
            yield "Give the training text with --source and --target, or with --prepared-data."
