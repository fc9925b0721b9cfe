"""The settings of the demo command."""

from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.options import Options, option


@dataclass(frozen=True, kw_only=True)
class DemoConfig(Options):
    """Make a small corpus of English and German number words, train on it and translate unseen numbers."""

    output: str = option("demo-run", kinds.FOLDER, "Where the corpus and the model go.", "-o")
    max_updates: int = option(700, kinds.integer(1), "How long to train.")
