"""The settings of train that all model families share: the starting weights, batches and the loss."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from sockeye_like.compat import flags as sockeye_flags
from sockeye_like.config import kinds
from sockeye_like.config.options import Change, Options, group, having, not_using, option, strictly, using
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Modification, ModifyModel
from sockeye_like.data.options import BucketOptions, OrderOptions, PreparedOptions
from sockeye_like.losses.options import LossOptions
from sockeye_like.nn.options import LoraOptions
from sockeye_like.training.options import TrainerSettings

_STRATEGIES = (
    "all_except_decoder",
    "all_except_outer_layers",
    "all_except_embeddings",
    "all_except_output_proj",
    "all_except_feed_forward",
    "encoder_and_source_embeddings",
    "encoder_half_and_source_embeddings",
)
#: Parts of the names of those settings of a model that fine-tuning may change
_ADJUSTABLE = ("dropout", "lhuc", "clamp_to_dtype", "chunk_", "crf_", "ctc_weight", "max_seq_len")
#: The settings that make vocabularies and factors, all of which the parent model brings
SUPERSEDED = (
    *("source_vocab", "target_vocab", "source_factor_vocabs", "target_factor_vocabs", "shared_vocab"),
    *("subword", "subword_vocab_size", "subword_model", "byte_fallback", "units", "num_embed"),
    *("source_factors_combine", "source_factors_num_embed", "source_factors_share_embedding"),
    *("target_factors_combine", "target_factors_num_embed", "target_factors_share_embedding"),
)
NEEDS_PARENT = strictly(using("finetune"), gives_way=False)
_WARM_START = having("--finetune or --params", lambda start: start.finetune or start.params)


class Modifier(NamedTuple):
    """A Python caller's ``modify_model``."""

    function: ModifyModel
    seed: int
    #: Whether the model of ``--finetune`` needs it too
    is_parents: bool
    #: What it did when the resumed run began
    earlier: Modification | None


@dataclass(frozen=True, kw_only=True)
class StartOptions(Options):
    """Fine-tuning."""

    finetune: str | None = option(
        None,
        kinds.INPUT_FOLDER,
        "Take task, shape, tokenizer and weights from this model: ours, Sockeye's, or a Hugging Face name or folder.",
        change=Change.PER_WORKER,
    )
    extend_vocab: bool | None = option(
        None,
        kinds.SWITCH,
        "Add the corpus's unseen tokens and languages. By default a model of raw text gains the characters it lacks.",
        requires=strictly(
            having("--finetune", lambda start: start.finetune or not start.extend_vocab), gives_way=False
        ),
    )
    keep_optimizer_state: bool = option(
        False,
        kinds.SWITCH,
        "Also take the optimizer state from that run.",
        requires=[
            NEEDS_PARENT,
            strictly(
                not_using("lora_rank"),
                "--lora-rank trains new weights, so {flags} has no state to keep.",
                gives_way=False,
            ),
        ],
    )
    params: str | None = option(
        None, kinds.INPUT_FILE, "Warm start from this weight file, ours or Sockeye's.", "-p", change=Change.PER_WORKER
    )
    allow_missing_params: bool = option(
        False, kinds.SWITCH, "Weights that it lacks are initialized at random.", requires=_WARM_START
    )
    ignore_extra_params: bool = option(
        False, kinds.SWITCH, "Weights that the model lacks are left out.", requires=_WARM_START
    )
    fixed_param_names: tuple[str, ...] = option(
        (), kinds.several(kinds.NAME), "Freeze these parameters, by our names or Sockeye's; * matches anything."
    )
    fixed_param_strategy: str | None = option(None, kinds.choice(*_STRATEGIES), "Freeze a group of parameters.")
    lora: LoraOptions = group(LoraOptions)
    #: Whether a training state will bring the weights, so that those of ``--finetune`` and ``--params`` are not read
    is_resumed: bool = field(default=False, compare=False, repr=False)
    #: The resumed run's folder, where that describes the model in place of ``--finetune``
    substitute: str | None = field(default=None, compare=False, repr=False)
    modifier: Modifier | None = field(default=None, compare=False, repr=False)

    requirements = {
        "lora_rank": strictly(_WARM_START, "{flags} adapts a trained model, so it needs --finetune or --params.")
    }

    @property
    def parent_is_modified(self) -> bool:
        """Whether the weights of ``--finetune`` fit the model only after ``modify_model``."""
        return bool(self.modifier and self.modifier.is_parents)

    @property
    def parent(self) -> str | None:
        """Where the configuration and the tokenizer of the model to fine-tune are read."""
        return self.substitute or self.finetune


@dataclass(frozen=True, kw_only=True)
class TaskSettings(TrainerSettings):
    """The flags of train for one task."""

    unsupported = sockeye_flags.TRAIN
    common: ClassVar[Mapping[str, str]] = {"": "task output overwrite_output dry_run"}

    task: str = option("translation", kinds.NAME, "What the model does.")

    @property
    def least_parameters(self) -> int:
        """A lower bound, by which a model that cannot fit in memory is refused before the data is read."""
        return 0

    @classmethod
    def of_parent(cls, config: Mapping[str, Any]) -> tuple[dict[str, Any], Collection[str]]:
        """The settings in the ``config`` file of a model to fine-tune, and the names of those that must stay."""
        raise UserError(f"--finetune cannot start from a {config['task']} model.")


@dataclass(frozen=True, kw_only=True)
class SequenceSettings(TaskSettings):
    """The settings that the tasks of sequence models share."""

    common: ClassVar[Mapping[str, str]] = {
        **TaskSettings.common,
        "Starting from a trained or pretrained model": "finetune lora_rank",
        "Batches and learning rate": "global_batch_size batch_type initial_learning_rate",
        "Checkpoints and stopping": "checkpoint_interval optimized_metric max_num_checkpoint_not_improved "
        "max_num_epochs max_updates",
        "Speed and memory": "amp activation_checkpointing parallel use_cpu",
    }

    prepared: PreparedOptions = group(PreparedOptions)
    batches: OrderOptions = group(OrderOptions)
    start: StartOptions = group(StartOptions)
    loss: LossOptions = group(LossOptions)
    buckets: BucketOptions = group(BucketOptions)

    requirements = {
        SUPERSEDED: not_using("finetune"),
        ("fixed_param_strategy", "lora_rank"): strictly(
            not_using("lhuc"), "--lhuc freezes all else, so it excludes {flags}.", gives_way=False
        ),
    }

    @classmethod
    def of_parent(cls, config: Mapping[str, Any]) -> tuple[dict[str, Any], Collection[str]]:
        values = {**config["model"], **cls.data_settings_of(config)}
        binding = [name for name in values if name != "num_embed" and not any(part in name for part in _ADJUSTABLE)]
        return values | {"num_embed": None}, binding

    @classmethod
    def data_settings_of(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    @property
    def batches_in_use(self) -> OrderOptions:
        """The settings of the batch plan, to which a global batch is a batch like any other."""
        return dataclasses.replace(self.batches, batch_size=self.updates.global_batch_size or self.batches.batch_size)

    def preset_hint(self, name: str | None, is_for_tuning: bool) -> list[str]:
        """A line for the log of a new run that names no preset. Only a preset for tuning suits a trained model."""
        if not name or self.presets or self.start.is_resumed or (self.start.finetune and not is_for_tuning):
            return []
        return [f"Preset: none is given. --config {name} suits this data."]

    def data_errors(self) -> Iterator[str]:
        """Check that the flags name training and validation data, each in one way."""
        raise NotImplementedError

    def extra_errors(self) -> Iterator[str]:
        yield from super().extra_errors()
        yield from self.data_errors()
        if self.start.lora.lora_base_dtype == "nf4" and self.execution.parallel == "fsdp":
            yield "--parallel fsdp cannot share out the weights of --lora-base-dtype nf4. Use one of them."
