"""The settings of the export command."""

from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.options import option
from sockeye_like.config.runtime import LogOptions


@dataclass(frozen=True, kw_only=True)
class ExportConfig(LogOptions):
    """Write a model in CTranslate2's format, with its subword model."""

    model: str = option("", kinds.FOLDER, "The model folder, ours or Sockeye's.", "-m", required=True)
    checkpoint: int | None = option(None, kinds.integer(0), "The checkpoint to use in place of the best.", "-c")
    output: str = option("", kinds.FOLDER, "The folder to write. It must be new or empty.", "-o", required=True)
    dtype: str = option("float32", kinds.choice("float32", "int8"), "Number type of the weights.")
