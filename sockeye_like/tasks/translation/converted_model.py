"""A text model in CTranslate2's format: an export, or any other model once it has been converted."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

import torch

from sockeye_like.config.checksums import CHECKSUMS_NAME, checksum_of
from sockeye_like.config.model_file import CONFIG_NAME, PRETRAINED
from sockeye_like.config.pretrained import is_transformers_model
from sockeye_like.core.errors import UserError
from sockeye_like.core.version import __version__
from sockeye_like.models.convert.ctranslate2 import import_ctranslate2
from sockeye_like.models.pretrained.hub import ModelFiles
from sockeye_like.runtime.best_link import followed
from sockeye_like.runtime.weight_files import BASE_NAME, BEST_NAME, params_name
from sockeye_like.tasks.translation.conversion_cache import cached_conversion
from sockeye_like.tasks.translation.engine import LoadedModel

#: Holds the model's `saved_as`, which may take its weights to tell
_TYPE_NAME = "saved_as.txt"


class ConvertedModel:
    """A `LoadedModel` that has no weights for torch."""

    def __init__(self, folder: Path, saved_as: str, described: LoadedModel) -> None:
        """`described` needs no weights."""
        self.folder, self.saved_as = folder, saved_as
        self.config, self.tokenizers, self.framing = described.config, described.tokenizers, described.framing
        self.frame, self.has_encoder, self.usage = described.frame, described.has_encoder, described.usage
        self.ctranslate2_positions = described.ctranslate2_positions

    @property
    def model(self) -> NoReturn:
        raise UserError(f"{self.folder} is an export for CTranslate2. Give the model that it was made from.")

    def write_ctranslate2(self, folder: Path, dtype: str, for_export: bool) -> None:
        raise UserError(f"{self.folder} is an export for CTranslate2 already.")

    def write_transformers(self, folder: Path, dtype: str) -> None:
        raise UserError(f"{self.folder} cannot be converted back for transformers.")


@contextlib.contextmanager
def converted(
    name: str,
    checkpoint: int | None,
    dtype: str | None,
    described: LoadedModel,
    with_weights: Callable[[], LoadedModel],
) -> Iterator[ConvertedModel]:
    """`with_weights` is called only if the cache lacks the model. `dtype` is the type that the user has asked for."""
    if isinstance(described, ConvertedModel):
        yield described
        return
    narrowed = None if dtype == "float32" else dtype

    def convert(folder: Path) -> None:
        loaded = with_weights()
        loaded.write_ctranslate2(folder, narrowed or _narrowest_exact_type(loaded.model), for_export=False)
        (folder / _TYPE_NAME).write_text(loaded.saved_as)

    settings = {
        "versions": [__version__, import_ctranslate2().__version__],
        "dtype": narrowed,
        "tokens": checksum_of(json.dumps([side.vocabulary.tokens for side in described.tokenizers]).encode()),
        "start": described.frame.before_target[:1],
    }
    with cached_conversion(_source_files(name, checkpoint), settings, convert) as folder:
        yield ConvertedModel(folder, (folder / _TYPE_NAME).read_text(), described)


def _source_files(name: str, checkpoint: int | None) -> list[Path]:
    """Not all of its folder, where logs and outputs come and go."""
    folder = Path(name)
    weights = folder / (BEST_NAME if checkpoint is None else params_name(checkpoint))
    if is_transformers_model(name):
        if checkpoint is not None:
            raise UserError(f"{name} has no checkpoints, since it was not trained here.")
        files = ModelFiles.find(name)
        return [*files.describing_files(), *files.fetch_weights(), files.folder / CHECKSUMS_NAME]
    return [weights, followed(weights), folder / BASE_NAME, folder / CONFIG_NAME, *(folder / PRETRAINED).glob("*")]


def _narrowest_exact_type(model: torch.nn.Module) -> str:
    """A config may name half precision for weights that tuning has since left in float32."""
    for name in ("bfloat16", "float16"):
        if all(torch.equal(weight.to(getattr(torch, name)).to(weight.dtype), weight) for weight in model.parameters()):
            return name
    return "float32"
