"""What `load` hands to `Model`, whatever the task."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from sockeye_like.core.errors import UserError
from sockeye_like.core.results import Transcription, Translation

NO_TORCH_MODULE = "CTranslate2 runs this model, so there is no torch module to read or modify."


class Inference:
    """A loaded model, behind the public `Model`. A task overrides what its models can do."""

    #: The error message for a method that the task does not override
    advice = "This model cannot do that."

    def module(self) -> Any:
        """The torch module. Later calls must take account of what the caller does to it."""
        self._refuse()

    def nbest(
        self, lines: list[str], size: int, target_prefixes: list[str], search: Mapping[str, Any]
    ) -> list[list[Translation]]:
        self._refuse()

    def score(self, sources: list[str], targets: list[str] | None, scoring: Mapping[str, Any]) -> list[float]:
        self._refuse()

    def transcriptions(
        self, audio: os.PathLike[str] | Iterable[Any], sample_rate: int | None, search: Mapping[str, Any]
    ) -> list[Transcription]:
        self._refuse()

    def stream(self, sample_rate: int | None, search: Mapping[str, Any]) -> Any:
        """An object with `sample_rate`, `latency`, ``feed(samples)`` and ``finish()``."""
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise UserError(self.advice)
