"""The settings of the average command."""

from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.options import option, with_default
from sockeye_like.config.runtime import LogOptions
from sockeye_like.config.training import HIGHER_IS_BETTER, CheckpointOptions


@dataclass(frozen=True, kw_only=True)
class AverageConfig(LogOptions):
    """Average weight files, ours or Sockeye's."""

    positional = "inputs"

    inputs: tuple[str, ...] = option(
        (), kinds.several(kinds.PATH), "A model folder to choose checkpoints from, or weight files.", required=True
    )
    output: str = option("", kinds.OUTPUT_FILE, "The file to write, such as MODEL/params.best.", "-o", required=True)
    n: int = option(4, kinds.integer(1), "How many checkpoints of a folder to average.", "-n")
    metric: str = option("perplexity", kinds.choice(*HIGHER_IS_BETTER), "The metric that ranks them.")
    strategy: str = with_default(CheckpointOptions, "cache_strategy", "best")
