"""What `load` hands to `Model`, whatever the task."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from sockeye_like.core.errors import UserError
from sockeye_like.core.results import Transcription, Translation


class Inference:
    """A loaded model, behind the public `Model`. A task overrides what its models can do."""

    #: The error message for a method that the task does not override
    advice = "This model cannot do that."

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
