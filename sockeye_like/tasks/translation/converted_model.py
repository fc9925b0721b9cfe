"""A text model that was exported for CTranslate2, and has no weights for torch."""

from pathlib import Path
from typing import NoReturn

from sockeye_like.config.export_file import CTRANSLATE2_WEIGHTS, Export
from sockeye_like.core.errors import UserError
from sockeye_like.tasks.translation.engine import LoadedModel


class ConvertedModel:
    """A `LoadedModel`."""

    def __init__(self, export: Export, described: LoadedModel) -> None:
        """`described` has no weights."""
        self._folder, self.saved_as = export.folder, export.dtype
        self.config, self.tokenizers, self.framing = described.config, described.tokenizers, described.framing
        self.frame, self.has_encoder, self.usage = described.frame, described.has_encoder, described.usage
        self.ctranslate2_positions = described.ctranslate2_positions

    @property
    def model(self) -> NoReturn:
        raise UserError(f"{self._folder} is an export for CTranslate2. Give the model that it was made from.")

    def write_ctranslate2(self, folder: Path, dtype: str, for_export: bool) -> None:
        """Links, so that the engine can put a shortlist beside them."""
        for path in (
            self._folder / CTRANSLATE2_WEIGHTS,
            self._folder / "config.json",
            *self._folder.glob("*vocabulary.*"),
        ):
            (folder / path.name).symlink_to(path.resolve())

    def write_transformers(self, folder: Path, dtype: str) -> None:
        raise UserError(f"{self._folder} cannot be converted back for transformers.")
