"""The settings of the demo command."""

from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.options import option
from sockeye_like.config.tasks import TaskOptions


@dataclass(frozen=True, kw_only=True)
class DemoConfig(TaskOptions):
    """Make a small corpus of number words, written or sung, train on it and show the output on unseen ones."""

    output: str = option("demo-run", kinds.FOLDER, "Where the corpus and the model go.", "-o")
    max_updates: int = option(700, kinds.integer(1), "How long to train.")
