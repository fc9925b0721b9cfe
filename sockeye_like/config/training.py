"""Settings of the trainer itself, whatever the task."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sockeye_like.config import kinds
from sockeye_like.config.optimization import SPANNING_SCHEDULES, OptimizerOptions, ScheduleOptions
from sockeye_like.config.options import Change, Options, flag, option
from sockeye_like.config.runtime import DeviceOptions, LogOptions

_FREE = Change.ON_RESUME
DEFAULT_PATIENCE = 10

#: The metrics that can rank checkpoints, and whether higher is better.
HIGHER_IS_BETTER = {
    "perplexity": False,
    "accuracy": True,
    "bleu": True,
    "chrf": True,
    "ter": False,
    "rouge1": True,
    "rouge2": True,
    "rougel": True,
    "wer": False,
    "cer": False,
    "loss": False,
}
#: Those among them that need no decoding, and those that each task's decoder gives.
LOSS_METRICS = ("perplexity", "accuracy", "loss")
TEXT_METRICS = ("bleu", "chrf", "ter", "rouge1", "rouge2", "rougel")
SPEECH_METRICS = ("wer", "cer")


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """The run."""

    output: str = option(
        "", kinds.FOLDER, "The model folder. A run that lies there is resumed.", "-o",
        required=True, change=Change.PER_WORKER,
    )  # fmt: skip
    overwrite_output: bool = option(
        False, kinds.SWITCH, "Delete the run in the model folder and start afresh.", change=Change.PER_LAUNCH
    )
    dry_run: bool = option(
        False, kinds.SWITCH, "Check flags and data, run one update, report, and keep nothing.", change=Change.PER_LAUNCH
    )
    seed: int = option(1, kinds.integer(0), "Seed of the first weights, the data order and dropout.", change=_FREE)
    dist: bool = option(
        False, kinds.SWITCH, "Insist on being started by torchrun, which is detected anyway.", change=Change.PER_LAUNCH
    )


def _limit(help: str, least: int | None = 1) -> Any:
    return option(None, kinds.integer(least), help, change=_FREE)


@dataclass(frozen=True, kw_only=True)
class StoppingOptions(Options):
    """Stopping."""

    optimized_metric: str = option(
        "perplexity",
        kinds.NAME,
        f"What picks the best checkpoint: perplexity, accuracy, {', '.join(TEXT_METRICS)}; for speech wer or cer; or a "
        "custom metric.",
    )
    max_num_checkpoint_not_improved: int | None = _limit(
        f"Patience: stop after this many checkpoints without improvement. {DEFAULT_PATIENCE} if nothing else would "
        "stop the run; a negative number turns it off.",
        None,
    )
    checkpoint_improvement_threshold: float = option(
        0.0, kinds.NOT_NEGATIVE, "The gain over the patience window must exceed this.", change=_FREE
    )
    max_updates: int | None = _limit("Stop after this many updates.")
    max_samples: int | None = _limit("Stop after this many examples.")
    max_num_epochs: int | None = _limit("Stop after this many passes over the data.")
    max_seconds: int | None = _limit("Stop at the first checkpoint after this much training time, over all launches.")
    max_checkpoints: int | None = _limit("Stop after this many further checkpoints.")
    min_updates: int | None = _limit("Patience does not stop the run before this many updates.", 0)
    min_samples: int | None = _limit("Patience does not stop the run before this many examples.", 0)
    min_num_epochs: int | None = _limit("Patience does not stop the run before this many passes.", 0)

    @property
    def patience(self) -> int | None:
        given = self.max_num_checkpoint_not_improved
        if given is not None:
            return given if given >= 0 else None
        return None if self.has_limit else DEFAULT_PATIENCE

    @property
    def has_limit(self) -> bool:
        return bool(self.changed("max_updates", "max_samples", "max_num_epochs", "max_seconds", "max_checkpoints"))

    def own_faults(self) -> Iterator[str]:
        for unit in ("updates", "samples", "num_epochs"):
            least, most = getattr(self, f"min_{unit}"), getattr(self, f"max_{unit}")
            if least is not None and most is not None and least > most:
                yield f"{flag(f'min_{unit}')} {least} is above {flag(f'max_{unit}')} {most}."

    def own_notes(self) -> Iterator[str]:
        if self.patience is None:
            yield from self.without_effect(
                "without --max-num-checkpoint-not-improved",
                "checkpoint_improvement_threshold",
                "min_updates",
                "min_samples",
                "min_num_epochs",
            )


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions(Options):
    """Checkpoints and reports."""

    checkpoint_interval: int = option(4000, kinds.integer(1), "Updates between checkpoints.", change=_FREE)
    checkpoint_each_epoch: bool = option(
        False, kinds.SWITCH, "Make a checkpoint at the end of each epoch, and at no interval.", change=_FREE
    )
    decode_and_evaluate: int = option(
        500, kinds.integer(), "Validation examples to decode at each checkpoint; 0 for none, -1 for all."
    )
    stop_training_on_decoder_failure: bool = option(
        False, kinds.SWITCH, "End the run when decoding or a metric fails at a checkpoint.", change=_FREE
    )
    keep_last_params: int = option(
        -1, kinds.integer(), "Keep only this many recent weight files, and the best; -1 keeps all.", change=_FREE
    )
    keep_initializations: bool = option(False, kinds.SWITCH, "Never prune params.00000.", change=_FREE)
    cache_last_best_params: int = option(
        0, kinds.integer(0), "Also keep this many top weight files from pruning.", change=_FREE
    )
    cache_strategy: str = option(
        "best",
        kinds.choice("best", "last", "lifespan"),
        "Top means: best scores, the last ones up to the best, or longest time as the best.",
        change=_FREE,
    )
    cache_metric: str = option("perplexity", kinds.NAME, "The metric that ranks the top files.", change=_FREE)
    average_best: int = option(
        0,
        kinds.integer(0),
        "At the end, average this many of the best checkpoints, and make that params.best if it validates better.",
        change=_FREE,
    )
    log_interval: int = option(
        50, kinds.integer(1), "Updates between lines in the log and in TensorBoard.", change=_FREE
    )
    tensorboard_embeddings: bool = option(
        False, kinds.SWITCH, "At the end, write the best embeddings for TensorBoard's projector.", change=_FREE
    )
    dtype: str = option(
        "float32",
        kinds.choice("float32", "float16", "bfloat16"),
        "Number type of the weight files. Training itself is set by --amp.",
        change=_FREE,
    )

    def own_notes(self) -> Iterator[str]:
        if self.checkpoint_each_epoch:
            yield from self.without_effect("with --checkpoint-each-epoch", "checkpoint_interval")
        if self.keep_last_params <= 0:
            yield from self.without_effect(
                "without --keep-last-params, since every file is kept", "keep_initializations", "cache_last_best_params"
            )
        if not self.cache_last_best_params:
            yield from self.without_effect("without --cache-last-best-params", "cache_strategy", "cache_metric")
        if not self.decode_and_evaluate:
            yield from self.without_effect("with --decode-and-evaluate 0", "stop_training_on_decoder_failure")


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions(Options):
    """Precision and execution."""

    amp: bool = option(False, kinds.SWITCH, "Train in mixed precision.", change=_FREE)
    amp_dtype: str = option(
        "auto",
        kinds.choice("auto", "bfloat16", "float16"),
        "The half-precision type. auto: bfloat16 where the hardware has it, float16 on other GPUs, else none.",
        change=_FREE,
    )
    amp_level: str = option(
        "O1",
        kinds.choice("O1", "O2"),
        "O1 casts for each operation; O2 keeps half-precision weights beside float32 masters.",
        change=_FREE,
    )
    apex_amp: bool = option(False, kinds.SWITCH, "Train with NVIDIA Apex's float16 at level O2.", change=_FREE)
    execution: str = option(
        "trace",
        kinds.choice("trace", "eager", "compile"),
        "Run the model through torch.jit.trace, as it is, or through torch.compile.",
        change=_FREE,
    )
    activation_checkpointing: bool = option(
        False, kinds.SWITCH, "Save memory by running each layer again in the backward pass.", change=_FREE
    )
    loader_workers: int | None = option(
        None, kinds.integer(0), "Threads that load batches ahead. Unset: 2 for a GPU, none on a CPU.",
        change=Change.PER_WORKER,
    )  # fmt: skip
    gradient_compression: str = option(
        "none", kinds.choice("none", "fp16", "bf16"), "Exchange gradients between workers in this type.", change=_FREE
    )
    deterministic: bool = option(
        False, kinds.SWITCH, "Allow only repeatable algorithms. They are the rule on a CPU.", change=_FREE
    )

    @property
    def execution_in_use(self) -> str:
        return "eager" if self.activation_checkpointing and self.execution == "trace" else self.execution

    def own_notes(self) -> Iterator[str]:
        if self.execution_in_use != self.execution:
            yield "--activation-checkpointing cannot be traced, so execution is eager."

    def own_faults(self) -> Iterator[str]:
        if self.amp and self.apex_amp:
            yield "--amp and --apex-amp exclude each other. --amp --amp-level O2 does what Apex does."
        if not self.amp and (flags := self.changed("amp_dtype", "amp_level")):
            yield f"--amp is needed for {' and '.join(flags)}."


@dataclass(frozen=True, kw_only=True)
class TrainerOptions(
    RunOptions,
    OptimizerOptions,
    ScheduleOptions,
    StoppingOptions,
    CheckpointOptions,
    ExecutionOptions,
    DeviceOptions,
    LogOptions,
):
    """The trainer."""

    has_workers = True

    @property
    def metric_names(self) -> tuple[str, ...]:
        """The built-in metrics that this run has."""
        return LOSS_METRICS

    @property
    def has_limit(self) -> bool:
        return super().has_limit or bool(self.min_learning_rate)

    @property
    def model_width(self) -> int | None:
        return None

    def own_faults(self) -> Iterator[str]:
        schedule = self.learning_rate_scheduler_type
        if schedule in SPANNING_SCHEDULES and not (self.max_updates or self.max_num_epochs):
            yield f"--learning-rate-scheduler-type {schedule} needs --max-updates or --max-num-epochs, to reach 0 at."
        if schedule == "anneal" and not self.checkpoint_each_epoch:
            yield "--learning-rate-scheduler-type anneal goes by epochs, so it needs --checkpoint-each-epoch."
        if schedule == "noam" and not self.model_width:
            yield "The noam schedule needs a model's width. Use inv-sqrt-decay, with the rate divided by its root."
        if schedule in ("noam", "warm-hold-decay") and not self.learning_rate_warmup:
            yield f"--learning-rate-scheduler-type {schedule} needs a --learning-rate-warmup."
