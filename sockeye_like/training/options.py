"""Settings of the trainer itself, whatever the task."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from sockeye_like.config import kinds
from sockeye_like.config.command import CommandSettings
from sockeye_like.config.options import (
    Change,
    Options,
    Requirement,
    Requirements,
    Source,
    flag,
    flat_values,
    group,
    having,
    not_having,
    not_using,
    option,
    strictly,
    using,
)
from sockeye_like.core.metric_names import (
    DECODING_TIMES,
    HIGHER_IS_BETTER,
    LENGTH_METRIC,
    LOSS_METRICS,
    METRIC_NAME,
    TEXT_METRICS,
    directions,
)
from sockeye_like.core.protocols import Metric
from sockeye_like.core.tracker_names import TRACKERS
from sockeye_like.device.options import DeviceOptions
from sockeye_like.training.optim.options import SPANNING_SCHEDULES, OptimizerOptions, ScheduleOptions

_FREE = Change.ON_RESUME
DEFAULT_PATIENCE = 10
_UNSUPPORTED_METRICS = {LENGTH_METRIC: "needs --length-task", "bow-perplexity": "is not supported"}
_TAKEN_NAMES = {*HIGHER_IS_BETTER, *_UNSUPPORTED_METRICS, *DECODING_TIMES}
_PRUNING = having("--keep-last-params", lambda checkpoints: checkpoints.keep_last_params > 0)
_AMP_OR_APEX = "--amp and --apex-amp exclude each other. --amp --amp-level O2 does what Apex does."


def _limit(help: str, least: int | None = 1) -> Any:
    return option(None, kinds.integer(least), help, change=_FREE)


def _decoding_for(setting: str) -> Requirement:
    """The requirement of a setting that names a metric."""

    def lacks_text(settings: "TrainerSettings") -> bool:
        name = flat_values(settings)[setting]
        return settings.skips_decoding and name in settings.metrics and name not in (*LOSS_METRICS, LENGTH_METRIC)

    requirement = not_having("--decode-and-evaluate 0, if the metric scores text", lacks_text, "decode_and_evaluate")
    return strictly(requirement, "{flags} names a metric of decoded text, so --decode-and-evaluate cannot be 0.")


@dataclass(frozen=True, kw_only=True)
class UpdateOptions(Options):
    """The size of an update."""

    global_batch_size: int | None = option(
        None,
        kinds.integer(1),
        "The size of one update over all workers, in the unit of --batch-type, or for speech in frames. It is shared "
        "out, and cut into passes that fit in memory.",
        change=Change.ON_RESUME,
    )
    update_interval: int = option(
        1, kinds.integer(1), "Gradient accumulation: the batches that each worker runs for one update.",
        change=Change.ON_RESUME,
    )  # fmt: skip
    batches_per_update: int | None = option(
        None,
        kinds.integer(1),
        "By default workers x --update-interval. args.yaml records it, and so repeats a run on any number of workers.",
        change=Change.ON_RESUME,
    )


def batch_requirements(*sizes: str) -> Requirements:
    """`sizes` are a task's settings for one worker's batch. Of two ways to size an update, the later layer's counts."""
    per_worker = (*sizes, "update_interval")
    flags = " or ".join(map(flag, per_worker))

    def is_set_after(name: str, layers: int) -> Callable[[Options], bool]:
        def test(settings: Options) -> bool:
            chosen = [origin for origin in map(settings.origin, per_worker) if origin.source is not Source.DEFAULT]
            return any(origin.is_explicit and origin.layer >= settings.origin(name).layer + layers for origin in chosen)

        return test

    error = f"--global-batch-size sizes a whole update, and {flags} one worker's share. Give only one kind."
    return {
        "global_batch_size": strictly(not_having(flags, is_set_after("global_batch_size", 0), *per_worker), error),
        (*per_worker, "batches_per_update"): strictly(not_using("global_batch_size"), error),
        "batches_per_update": strictly(
            not_having(f"a later {flags}", is_set_after("batches_per_update", 1), *per_worker)
        ),
    }


@dataclass(frozen=True, kw_only=True)
class StoppingOptions(Options):
    """Early stopping and limits."""

    optimized_metric: str = option(
        "perplexity",
        kinds.NAME,
        f"What picks the best checkpoint: perplexity, accuracy, {', '.join(TEXT_METRICS)}; for speech wer or cer; or a "
        "custom metric.",
    )
    max_num_checkpoint_not_improved: int | None = _limit(
        f"Early stopping patience: stop after this many checkpoints without improvement. {DEFAULT_PATIENCE} if "
        "nothing else would stop the run; a negative number turns it off.",
        None,
    )
    checkpoint_improvement_threshold: float = option(
        0.0, kinds.NOT_NEGATIVE, "The gain over the patience window must exceed this.", change=_FREE
    )
    max_updates: int | None = _limit("Stop after this many updates.")
    max_samples: int | None = _limit("Stop after this many examples.")
    max_num_epochs: int | None = _limit("Stop after this many epochs.")
    max_seconds: int | None = _limit("Stop at the first checkpoint after this much training time, over all launches.")
    max_checkpoints: int | None = _limit("Stop after this many further checkpoints.")
    min_updates: int | None = _limit("Patience does not stop the run before this many updates.", 0)
    min_samples: int | None = _limit("Patience does not stop the run before this many examples.", 0)
    min_num_epochs: int | None = _limit("Patience does not stop the run before this many epochs.", 0)

    @property
    def has_limit(self) -> bool:
        return any((self.max_updates, self.max_samples, self.max_num_epochs, self.max_seconds, self.max_checkpoints))

    def extra_errors(self) -> Iterator[str]:
        for unit in ("updates", "samples", "num_epochs"):
            least, most = getattr(self, f"min_{unit}"), getattr(self, f"max_{unit}")
            if least is not None and most is not None and least > most:
                yield f"{flag(f'min_{unit}')} {least} is above {flag(f'max_{unit}')} {most}."


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions(Options):
    """Checkpoints and reports."""

    checkpoint_interval: int = option(
        4000, kinds.integer(1), "Updates between checkpoints. By default about an epoch, if that is shorter.",
        change=_FREE, requires=not_using("checkpoint_each_epoch"),
    )  # fmt: skip
    checkpoint_each_epoch: bool = option(
        False, kinds.SWITCH, "Make a checkpoint at the end of each epoch instead.", change=_FREE
    )
    decode_and_evaluate: int = option(
        500, kinds.integer(), "Validation examples to decode at each checkpoint; 0 for none, -1 for all."
    )
    metric_tokenizer: str = option(
        "auto",
        kinds.choice("auto", "none", "13a", "intl", "zh", "char"),
        "BLEU's tokenizer; zh and char also split for TER, ROUGE and WER. auto follows the language or the script.",
        requires=not_using("decode_and_evaluate", 0),
    )
    stop_training_on_decoder_failure: bool = option(
        False, kinds.SWITCH, "End the run when decoding or a metric fails at a checkpoint.",
        change=_FREE, requires=not_using("decode_and_evaluate", 0),
    )  # fmt: skip
    keep_last_params: int = option(
        -1, kinds.integer(), "Keep only this many recent weight files, and the best; -1 keeps all.", change=_FREE
    )
    keep_initializations: bool = option(
        False, kinds.SWITCH, "Never prune params.00000.", change=_FREE, requires=_PRUNING
    )
    cache_last_best_params: int = option(
        0, kinds.integer(0), "Also keep this many top weight files from pruning.", change=_FREE, requires=_PRUNING
    )
    cache_strategy: str = option(
        "best",
        kinds.choice("best", "last", "lifespan"),
        "Top means: best scores, the last ones up to the best, or longest time as the best.",
        change=_FREE,
        requires=using("cache_last_best_params"),
    )
    cache_metric: str = option(
        "perplexity", kinds.NAME, "The metric that ranks the top files.",
        change=_FREE, requires=using("cache_last_best_params"),
    )  # fmt: skip
    average_best: int = option(
        0,
        kinds.integer(0),
        "At the end, average this many of the best checkpoints, and make that params.best if it validates better.",
        change=_FREE,
    )
    log_interval: int = option(
        50, kinds.integer(1), "Updates between lines in the log, TensorBoard and trackers.", change=_FREE
    )
    tracker: tuple[str, ...] = option(
        (),
        kinds.several(kinds.choice(*TRACKERS)),
        "Also send the settings and metrics to MLflow or Weights & Biases. Their environment variables say where.",
        change=_FREE,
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


@dataclass(frozen=True, kw_only=True)
class PrecisionOptions(Options):
    """Mixed precision."""

    amp: bool = option(
        False, kinds.SWITCH, "Train in mixed precision.",
        change=_FREE, requires=strictly(not_using("apex_amp"), _AMP_OR_APEX),
    )  # fmt: skip
    amp_dtype: str = option(
        "auto",
        kinds.choice("auto", "bfloat16", "float16"),
        "The half-precision type. auto: bfloat16 where the hardware has it, float16 on other GPUs, else none.",
        change=_FREE,
        requires=strictly(using("amp")),
    )
    amp_level: str = option(
        "O1",
        kinds.choice("O1", "O2"),
        "O1 casts for each operation; O2 keeps half-precision weights beside float32 master weights.",
        change=_FREE,
        requires=strictly(using("amp")),
    )
    apex_amp: bool = option(
        False, kinds.SWITCH, "Train with NVIDIA Apex's float16 at level O2.",
        change=_FREE, requires=strictly(not_using("amp"), _AMP_OR_APEX),
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions(Options):
    """Execution."""

    execution: str = option(
        "trace",
        kinds.choice("trace", "eager", "compile"),
        "Trace the model, run it eagerly, or tune it for a GPU with torch.compile and CUDA graphs. Unless trace is "
        "given, a model that cannot be traced runs eagerly.",
        change=_FREE,
    )
    activation_checkpointing: bool = option(
        False, kinds.SWITCH, "Gradient checkpointing: save memory by running each layer again in the backward pass.",
        change=_FREE,
    )  # fmt: skip
    loader_workers: int | None = option(
        None, kinds.integer(0), "Threads that prefetch batches. By default 2 for a GPU, none on a CPU.",
        change=Change.PER_WORKER,
    )  # fmt: skip
    parallel: str = option(
        "ddp",
        kinds.choice("ddp", "fsdp"),
        "Under torchrun, every worker holds the whole model, or a shard of the weights, gradients and optimizer state.",
        change=_FREE,
    )
    hybrid_shard: bool = option(
        False, kinds.SWITCH, "With fsdp, shard within each machine, and replicate across machines.",
        change=_FREE, requires=using("parallel", "fsdp"),
    )  # fmt: skip
    gradient_compression: str = option(
        "none", kinds.choice("none", "fp16", "bf16"), "All-reduce the gradients in this number type.", change=_FREE
    )
    profile: int = option(
        0, kinds.integer(0), "Write a torch profiler trace of this many updates into each rank's folder.",
        change=Change.PER_LAUNCH,
    )  # fmt: skip
    deterministic: bool = option(
        False, kinds.SWITCH, "Allow only deterministic algorithms, as a CPU uses anyway.", change=_FREE
    )

    @property
    def is_eager_inside(self) -> bool:
        """Whether Python has work to do between the layers of a pass, which a trace or a CUDA graph would skip."""
        return self.activation_checkpointing or self.parallel == "fsdp"

    @property
    def execution_in_use(self) -> str:
        return "eager" if self.is_eager_inside and self.execution == "trace" else self.execution

    def extra_notes(self) -> Iterator[str]:
        if self.execution_in_use != self.execution:
            cause = "--activation-checkpointing" if self.activation_checkpointing else "--parallel fsdp"
            yield f"{cause} cannot be traced, so execution is eager."


@dataclass(frozen=True, kw_only=True)
class TrainerSettings(CommandSettings):
    """All that the trainer reads. Each task adds further groups."""

    description = "Train a model, or resume the run in the output folder."
    has_workers = True
    #: Whether custom metrics score decoded text
    has_decoder: ClassVar[bool] = True

    output: str = option(
        "", kinds.FOLDER, "The model folder. If it holds a run, that run is resumed.", "-o",
        required=True, change=Change.PER_WORKER,
    )  # fmt: skip
    overwrite_output: bool = option(
        False, kinds.SWITCH, "Delete the run in the model folder and start again.", change=Change.PER_LAUNCH
    )
    dry_run: bool = option(
        False,
        kinds.SWITCH,
        "Check flags and data, forecast memory, time and disk, and keep nothing.",
        change=Change.PER_LAUNCH,
    )
    seed: int = option(1, kinds.integer(0), "Seed of the initial weights, the data order and dropout.", change=_FREE)
    dist: bool = option(
        False, kinds.SWITCH, "Insist on being started by torchrun, which is detected anyway.", change=Change.PER_LAUNCH
    )
    worker_timeout: float = option(
        600.0,
        dataclasses.replace(kinds.real("at least 1", lambda seconds: seconds >= 1), metavar="SECONDS"),
        "End the job when a worker has been frozen, deadlocked or missing for this long. Slow work is no failure.",
        change=_FREE,
    )
    #: Only from Python
    has_custom_losses: bool = dataclasses.field(default=False, compare=False, repr=False)
    updates: UpdateOptions = group(UpdateOptions)
    optimization: OptimizerOptions = group(OptimizerOptions)
    schedule: ScheduleOptions = group(ScheduleOptions)
    stopping: StoppingOptions = group(StoppingOptions)
    checkpoints: CheckpointOptions = group(CheckpointOptions)
    precision: PrecisionOptions = group(PrecisionOptions)
    execution: ExecutionOptions = group(ExecutionOptions)
    device: DeviceOptions = group(DeviceOptions)
    #: The built-in metrics that a Python caller has named, for checkpoints to report
    further_metrics: tuple[str, ...] = dataclasses.field(default=(), compare=False, repr=False)

    requirements = {
        ("checkpoint_improvement_threshold", "min_updates", "min_samples", "min_num_epochs"): having(
            "--max-num-checkpoint-not-improved", lambda settings: settings.patience is not None
        ),
        "profile": not_using("dry_run"),
        "optimized_metric": _decoding_for("optimized_metric"),
        "cache_metric": _decoding_for("cache_metric"),
    }

    @property
    def metrics(self) -> Mapping[str, bool]:
        """The built-in metrics that this run has, and for each whether higher is better."""
        return directions(*LOSS_METRICS)

    @property
    def asked_metrics(self) -> tuple[str, ...]:
        return self.stopping.optimized_metric, self.checkpoints.cache_metric, *self.further_metrics

    @property
    def model_width(self) -> int | None:
        """The width by which the noam schedule scales the learning rate."""
        return None

    @property
    def patience(self) -> int | None:
        given = self.stopping.max_num_checkpoint_not_improved
        if given is not None:
            return given if given >= 0 else None
        return None if self.stopping.has_limit or self.schedule.min_learning_rate else DEFAULT_PATIENCE

    def directions(self, custom: Sequence[Metric]) -> dict[str, bool]:
        """For the built-in metrics and the `custom` ones, whether higher is better."""
        return dict(self.metrics) | {metric.name: bool(metric.higher_is_better) for metric in custom}

    def batches_in_update(self, workers: int) -> int:
        updates = self.updates
        return 1 if updates.global_batch_size else updates.batches_per_update or workers * updates.update_interval

    @property
    def skips_decoding(self) -> bool:
        return self.has_decoder and not self.checkpoints.decode_and_evaluate

    def extra_errors(self) -> Iterator[str]:
        schedule = self.schedule.learning_rate_scheduler_type
        if schedule in SPANNING_SCHEDULES and not (self.stopping.max_updates or self.stopping.max_num_epochs):
            yield f"--learning-rate-scheduler-type {schedule} needs --max-updates or --max-num-epochs, to reach 0 at."
        if schedule == "anneal" and not self.checkpoints.checkpoint_each_epoch:
            yield "--learning-rate-scheduler-type anneal goes by epochs, so it needs --checkpoint-each-epoch."
        if schedule == "noam" and not self.model_width:
            yield "The noam schedule needs a model's width. Use inv-sqrt-decay, with the rate divided by its root."
        if schedule in ("noam", "warm-hold-decay") and not self.schedule.learning_rate_warmup:
            yield f"--learning-rate-scheduler-type {schedule} needs a --learning-rate-warmup."
        if self.execution.parallel == "fsdp":
            if self.execution.execution == "trace" and self.execution.given("execution"):
                yield "--parallel fsdp cannot use --execution trace. Leave that out, or use compile."
            if self.optimization.optimizer == "muon":
                yield "--parallel fsdp cannot use --optimizer muon, which needs whole matrices. Use adamw."
            if self.precision.apex_amp:
                yield "--parallel fsdp cannot use --apex-amp. Use --amp --amp-level O2."

    def metric_errors(self, given: Sequence[Metric | str] = ()) -> Iterator[str]:
        """Check the metric flags against the built-in metrics and those that are `given` from Python."""
        names = [metric.name for metric in given if isinstance(metric, Metric)]
        built_in = ", ".join(self.metrics)
        for metric in given:
            if not (callable(metric.function) if isinstance(metric, Metric) else metric in list(self.metrics)):
                yield f"metrics takes a list of Metric(name, function), or of {built_in}; not {metric!r}."
        for name in dict.fromkeys(names):
            if not METRIC_NAME.fullmatch(name):
                yield f"The metric name {name!r} may hold only letters, digits and, after the first, - _ . + @"
            elif (self.has_decoder and name in _TAKEN_NAMES) or name in self.metrics or names.count(name) > 1:
                yield f"There already is a metric {name!r}. Choose another name."
        if self.skips_decoding and any(metric not in LOSS_METRICS for metric in given):
            yield "Custom metrics score decoded text, so --decode-and-evaluate cannot be 0."
        known = [*self.metrics, *names]
        for setting in ("optimized_metric", "cache_metric"):
            if (name := flat_values(self)[setting]) in known:
                continue
            if name in _UNSUPPORTED_METRICS:
                yield f"{flag(setting)} {name} {_UNSUPPORTED_METRICS[name]}."
            else:
                yield f"{flag(setting)} takes one of {', '.join(known)}, not {name!r}."
