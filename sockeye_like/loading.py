"""Trained models for Python."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sockeye_like.config.reading import config_from
from sockeye_like.config.runtime import DeviceOptions
from sockeye_like.config.translate import SearchOptions
from sockeye_like.errors import UserError

if TYPE_CHECKING:
    from sockeye_like.tasks.translation.translator import Translator


class Model:
    """What `load` returns."""

    def __init__(self, translator: Translator) -> None:
        self._translator = translator

    def translate(self, lines: Iterable[str], *, batch_size: int = 32, **search: Any) -> list[str]:
        """One translation for each line. `search` takes translate's search flags, such as ``beam_size=1``."""
        if isinstance(lines, str):
            raise UserError("translate takes a list of lines. For one sentence, write translate([sentence])[0].")
        return self._translator.translate(lines, config_from(SearchOptions, {"batch_size": batch_size, **search}))


def load(
    path: str | os.PathLike[str], *, checkpoint: int | None = None, use_cpu: bool = False, device_id: int = 0
) -> Model:
    """Load a model folder once, at its best checkpoint unless another is named, onto a GPU if there is one."""
    from sockeye_like.devices import choose_device
    from sockeye_like.tasks.translation.translator import Translator

    device = choose_device(DeviceOptions(use_cpu=use_cpu, device_id=device_id))
    return Model(Translator.read(Path(path), checkpoint, device))
