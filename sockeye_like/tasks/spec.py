"""What a task brings to the table of tasks. Nothing here imports torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Protocol

from sockeye_like.config import kinds, unsupported
from sockeye_like.config.data import BucketOptions, OrderOptions, PreparedOptions
from sockeye_like.config.decoding import EngineOptions
from sockeye_like.config.finetuning import StartOptions
from sockeye_like.config.model import LossOptions
from sockeye_like.config.options import flag, flat_values, group, option, options_of, same_as
from sockeye_like.config.pretrained import LanguageOptions
from sockeye_like.config.runtime import CommandSettings
from sockeye_like.config.training import TrainerSettings
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import JobSource
from sockeye_like.core.results import Transcription, Translation

if TYPE_CHECKING:
    import torch

#: Parts of the names of those settings of a model that fine-tuning may change
_ADJUSTABLE = ("dropout", "lhuc", "clamp_to_dtype", "chunk_", "crf_", "ctc_weight", "max_seq_len", "language_tag")
#: The settings that make vocabularies and factors, all of which the parent model brings
SUPERSEDED = (
    *("source_vocab", "target_vocab", "source_factor_vocabs", "target_factor_vocabs", "shared_vocab"),
    *("subword", "subword_vocab_size", "subword_model", "byte_fallback", "units", "num_embed"),
    *("source_factors_combine", "source_factors_num_embed", "source_factors_share_embedding"),
    *("target_factors_combine", "target_factors_num_embed", "target_factors_share_embedding"),
)


@dataclass(frozen=True, kw_only=True)
class TaskSettings(TrainerSettings):
    """The flags of train for one task."""

    unsupported = unsupported.TRAIN
    common: ClassVar[Mapping[str, str]] = {"": "task output overwrite_output dry_run"}

    task: str = option("translation", kinds.NAME, "What the model does.")

    @property
    def least_parameters(self) -> int:
        """A lower bound, by which a model that cannot fit in memory is refused before the data is read."""
        return 0

    @classmethod
    def of_parent(cls, config: Mapping[str, Any]) -> tuple[dict[str, Any], Collection[str]]:
        """From the ``config`` file of a model to fine-tune: its settings, and the names of those that must stay."""
        raise UserError(f"--finetune cannot start from a {config['task']} model.")


@dataclass(frozen=True, kw_only=True)
class SequenceSettings(TaskSettings):
    """What the tasks of our own sequence models share."""

    common: ClassVar[Mapping[str, str]] = {
        **TaskSettings.common,
        "Starting from a trained or pretrained model": "finetune lora_rank",
        "Batches and learning rate": "batch_size update_interval initial_learning_rate",
        "Checkpoints and stopping": "checkpoint_interval optimized_metric max_num_checkpoint_not_improved "
        "max_num_epochs max_updates",
        "Speed and memory": "amp activation_checkpointing parallel use_cpu",
    }

    prepared: PreparedOptions = group(PreparedOptions)
    batches: OrderOptions = group(OrderOptions)
    start: StartOptions = group(StartOptions)
    loss: LossOptions = group(LossOptions)
    buckets: BucketOptions = group(BucketOptions)

    @classmethod
    def of_parent(cls, config: Mapping[str, Any]) -> tuple[dict[str, Any], Collection[str]]:
        values = {**config["model"], **cls.data_settings_of(config)}
        # A setting that is newer than the model has its default there.
        for name in ("transformer_norm", "transformer_key_value_heads"):
            values.setdefault(name, None)
        binding = [name for name in values if name != "num_embed" and not any(part in name for part in _ADJUSTABLE)]
        return values | {"num_embed": None}, binding

    @classmethod
    def data_settings_of(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def data_errors(self) -> Iterator[str]:
        """Whether the flags name training and validation data, each in one way."""
        raise NotImplementedError

    def own_errors(self) -> Iterator[str]:
        yield from super().own_errors()
        yield from self.data_errors()
        values = flat_values(self)
        if values["lhuc"] and self.start.fixed_param_strategy:
            yield "--lhuc freezes all else, so it excludes --fixed-param-strategy."
        if values["lhuc"] and self.start.lora.lora_rank:
            yield "--lhuc and --lora-rank each freeze all else. Use one of them."

    def own_notes(self) -> Iterator[str]:
        yield from super().own_notes()
        if self.start.finetune:
            names = [name for name in SUPERSEDED if name in options_of(type(self))]
            yield from self.without_effect("beside what --finetune brings", *names)


@dataclass(frozen=True, kw_only=True)
class PrepareSettings(CommandSettings):
    """The flags of prepare_data for one task."""

    description = "Encode a corpus once, for train --prepared-data."
    data_names: ClassVar[tuple[str, ...]] = ()

    task: str = same_as(TaskSettings, "task")
    output: str = option("", kinds.FOLDER, "The folder to write.", "-o", required=True)
    max_processes: int = option(
        1, kinds.integer(1), "Processes that tokenize text, or threads that compute features. The result is the same."
    )
    seed: int = option(13, kinds.integer(0), "Seed of --subword's sample of a large corpus, and of augmentation.")
    num_samples_per_shard: int = option(10_000_000, kinds.integer(1), "Not needed: the corpus is memory-mapped.")
    min_num_shards: int = option(1, kinds.integer(1), "Not needed: the corpus is memory-mapped.")
    buckets: BucketOptions = group(BucketOptions)

    def data_errors(self) -> Iterator[str]:
        if not all(flat_values(self)[name] for name in self.data_names):
            yield f"Give the data with {' and '.join(map(flag, self.data_names))}."

    def own_errors(self) -> Iterator[str]:
        return self.data_errors()

    def own_notes(self) -> Iterator[str]:
        yield from super().own_notes()
        if flags := self.changed("num_samples_per_shard", "min_num_shards"):
            yield f"{', '.join(flags)}: not needed, since each side of the corpus is one memory-mapped file."


class Inference:
    """A loaded model, behind the public `Model`. A task overrides what its models can do."""

    #: For a caller who has asked for anything else
    advice = "This model cannot do that."

    def nbest(
        self, lines: list[str], size: int, target_prefixes: list[str], search: Mapping[str, Any]
    ) -> list[list[Translation]]:
        self._refuse()

    def score(self, sources: list[str], targets: list[str] | None, scoring: Mapping[str, Any]) -> list[float]:
        self._refuse()

    def transcriptions(
        self, audio: os.PathLike[str] | Iterable[Any], sample_rate: int | None, search: Mapping[str, Any]
    ) -> list[Transcription]:
        self._refuse()

    def stream(self, sample_rate: int | None, search: Mapping[str, Any]) -> Any:
        """An object with `sample_rate`, `latency`, ``feed(samples)`` and ``finish()``."""
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise UserError(self.advice)


class Exportable(Protocol):
    """A model with its weights, for other programs. Each `folder` exists."""

    def write_ctranslate2(self, folder: Path, dtype: str, for_export: bool) -> None:
        """An export also has the tokenizer's files."""

    def write_transformers(self, folder: Path, dtype: str) -> None: ...

    def usage(self) -> list[str]:
        """What a user of an export must know."""


@dataclass(frozen=True)
class Preparation:
    """How prepare_data serves a task."""

    settings: type[PrepareSettings]
    #: Writes the folder, and returns a summary and warnings
    run: Callable[[Any, Path], tuple[list[str], list[str]]]


@dataclass(frozen=True)
class TaskSpec:
    """Its functions import torch when they are called, so that --help and errors in the flags come at once."""

    settings: type[TaskSettings]
    #: From those settings to the data, the model, the loss and the checkpoint decoder
    job_source: Callable[[Any], JobSource]
    load: Callable[[EngineOptions, torch.device], Inference]
    #: The command that uses its models
    command: str
    #: A regular expression for the names of the files that it puts beside the weights and the ``config``
    model_files: str = ""
    preparation: Preparation | None = None
    #: From a model's name, the languages and a checkpoint
    exportable: Callable[[str, LanguageOptions, int | None], Exportable] | None = None
    #: Each ``model_type`` of transformers that is this task's. All others are taken for text models.
    pretrained_types: Collection[str] = ()
