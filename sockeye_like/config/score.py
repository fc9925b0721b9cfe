"""The settings of the score command."""

from dataclasses import dataclass

from sockeye_like.config import kinds, unsupported
from sockeye_like.config.data import TextOptions
from sockeye_like.config.decoding import EngineOptions, ScoringOptions
from sockeye_like.config.factors import FactorTextOptions
from sockeye_like.config.options import option, with_default
from sockeye_like.config.runtime import DeviceOptions, LogOptions


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(ScoringOptions, FactorTextOptions, TextOptions, DeviceOptions, LogOptions):
    """Score given translations, one line out for each pair in."""

    unsupported = unsupported.SCORE

    model: str = option("", kinds.FOLDER, "The model folder, ours or Sockeye's.", "-m", required=True)
    checkpoint: int | None = option(None, kinds.integer(0), "The checkpoint to use in place of the best.", "-c")
    source: str | None = option(None, kinds.INPUT_FILE, "The inputs, unless the model is a language model.", "-s")
    target: str = option("", kinds.INPUT_FILE, "Their translations, line for line.", "-t", required=True)
    output: str | None = option(None, kinds.OUTPUT_FILE, "Where to write. Unset, standard output.", "-o")
    output_type: str = option("score", kinds.choice("score", "pair_with_score"), "What each line of the output holds.")
    score_type: str = option(
        "neglogprob", kinds.choice("neglogprob", "logprob"), "neglogprob is translate's cost; logprob is its negative."
    )
    dtype: str | None = with_default(EngineOptions, "dtype", None)
