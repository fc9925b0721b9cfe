"""Settings for the optimizer and the learning rate schedule."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.options import Change, Options, Requirement, not_using, option, strictly, using

#: The schedules that reach 0 at the end of the run
SPANNING_SCHEDULES = ("linear-decay", "cosine-decay", "warmup-stable-decay")


def _schedule(*names: str) -> Requirement:
    return using("learning_rate_scheduler_type", *names)


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(Options):
    """Optimizer."""

    optimizer: str = option(
        "adam",
        kinds.choice("adam", "adamw", "muon", "sgd"),
        "muon updates the hidden matrices, and leaves all other parameters to adamw.",
    )
    optimizer_betas: tuple[float, float] = option(
        (0.9, 0.999), kinds.pair(kinds.FRACTION), "Adam's beta1 and beta2.", requires=not_using("optimizer", "sgd")
    )
    optimizer_eps: float = option(1e-8, kinds.POSITIVE, "Adam's epsilon.", requires=not_using("optimizer", "sgd"))
    momentum: float = option(0.0, kinds.FRACTION, "Momentum of SGD.", requires=using("optimizer", "sgd"))
    muon_momentum: float = option(0.95, kinds.FRACTION, "Momentum of Muon.", requires=using("optimizer", "muon"))
    weight_decay: float = option(0.0, kinds.NOT_NEGATIVE, "An L2 penalty; with adamw and muon, decoupled decay.")
    ema_decay: float = option(
        0.0,
        kinds.FRACTION,
        "Validate and save an exponential moving average of the weights with this decay, say 0.999.",
    )
    gradient_clipping_type: str = option(
        "none", kinds.choice("abs", "norm", "none"), "Clip each value of the gradient, its whole norm, or nothing."
    )
    gradient_clipping_threshold: float = option(
        1.0, kinds.real(), "Where to clip; 0 or less turns clipping off.",
        requires=using("gradient_clipping_type", "abs", "norm"),
    )  # fmt: skip
    gradient_norm_order: float = option(
        2.0, kinds.NORM_ORDER, "The p of the gradient's norm, as it is clipped and logged; inf takes the largest value."
    )


@dataclass(frozen=True, kw_only=True)
class ScheduleOptions(Options):
    """Learning rate."""

    initial_learning_rate: float = option(0.0002, kinds.POSITIVE, "The base learning rate, which the schedule scales.")
    learning_rate_scheduler_type: str = option(
        "plateau-reduce",
        kinds.choice(
            "none", "inv-sqrt-decay", "noam", "warm-hold-decay", *SPANNING_SCHEDULES, "plateau-reduce", "anneal"
        ),
        "The schedule. inv-sqrt-decay peaks at base / sqrt(warm-up); the linear, cosine and stable ones reach 0 at "
        "--max-updates or --max-num-epochs.",
    )
    learning_rate_warmup: int = option(
        0, kinds.integer(0), "Warmup: updates over which the learning rate rises from 0."
    )
    learning_rate_hold: int = option(
        0, kinds.integer(0), "Updates for which warm-hold-decay stays at its peak.",
        requires=_schedule("warm-hold-decay"),
    )  # fmt: skip
    learning_rate_decay_power: float = option(
        0.5, kinds.POSITIVE, "The exponent of its polynomial decay after that.", requires=_schedule("warm-hold-decay")
    )
    learning_rate_decay_share: float = option(
        0.2, kinds.POSITIVE_SHARE, "The last share of the run, in which warmup-stable-decay decays.",
        requires=_schedule("warmup-stable-decay"),
    )  # fmt: skip
    learning_rate_reduce_factor: float = option(
        0.9,
        kinds.POSITIVE_SHARE,
        "The factor by which a plateau, or an epoch of annealing, reduces the learning rate.",
        requires=_schedule("plateau-reduce", "anneal"),
    )
    learning_rate_reduce_num_not_improved: int = option(
        8, kinds.integer(0), "Checkpoints without improvement that make a plateau.",
        requires=_schedule("plateau-reduce"),
    )  # fmt: skip
    no_reload_on_learning_rate_reduce: bool = option(
        False, kinds.SWITCH, "On a plateau, do not go back to the best weights and optimizer state.",
        requires=_schedule("plateau-reduce"),
    )  # fmt: skip
    learning_rate_anneal_epoch: int | None = option(
        None, kinds.integer(1), "Annealing starts after this epoch, or after an earlier one that does not improve.",
        requires=_schedule("anneal"),
    )  # fmt: skip
    learning_rate_anneal_min_epoch: int = option(
        1, kinds.integer(1), "Lack of improvement starts no annealing before this epoch.", requires=_schedule("anneal")
    )
    min_learning_rate: float | None = option(
        None,
        kinds.POSITIVE,
        "Stop when the learning rate has fallen below this.",
        change=Change.ON_RESUME,
        requires=strictly(
            not_using("learning_rate_scheduler_type", "none"), "{flags} is never reached with the schedule none."
        ),
    )
    learning_rate_reference_batch: int | None = option(
        None, kinds.integer(1), "Linear scaling: above this effective batch size, the learning rate grows with it."
    )
    learning_rate_ramp_epochs: int = option(
        0, kinds.integer(0), "Epochs over which the rate climbs to that multiple.",
        requires=using("learning_rate_reference_batch"),
    )  # fmt: skip

    def extra_errors(self) -> Iterator[str]:
        if self.min_learning_rate and self.min_learning_rate > self.initial_learning_rate:
            yield f"--min-learning-rate is above the --initial-learning-rate of {self.initial_learning_rate:g}."
