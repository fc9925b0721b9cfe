"""Settings for the loss."""

from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.options import Change, Options, option


@dataclass(frozen=True, kw_only=True)
class TeacherOptions(Options):
    """Knowledge distillation."""

    teacher_model: tuple[str, ...] | None = option(
        None,
        kinds.several(kinds.INPUT_FOLDER),
        "For text, models whose mean prediction the student learns. For speech, a full-context model whose upper "
        "layers the chunked encoder learns to match.",
        change=Change.PER_WORKER,
    )


@dataclass(frozen=True, kw_only=True)
class LossOptions(Options):
    """Loss."""

    label_smoothing: float = option(0.1, kinds.FRACTION, "Share of each target's probability that is spread out.")
    label_smoothing_impl: str = option(
        "mxnet",
        kinds.choice("mxnet", "fairseq", "torch"),
        "mxnet and torch spread it over all tokens, fairseq over the wrong ones.",
    )
    r_drop: float = option(
        0.0,
        kinds.NOT_NEGATIVE,
        "R-Drop: run each batch under two dropout masks, and add their KL divergence with this weight. "
        "For speech the noise and SpecAugment differ too (CR-CTC).",
    )
