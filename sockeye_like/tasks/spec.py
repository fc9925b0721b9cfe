"""What a task brings to the table of tasks. Nothing here imports torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import DataModule
from sockeye_like.core.results import Transcription, Translation
from sockeye_like.families.options import TaskSettings
from sockeye_like.families.text.family import Exportable
from sockeye_like.inference.options import EngineOptions
from sockeye_like.tasks.options import PrepareSettings
from sockeye_like.tokenizers.options import LanguageOptions

if TYPE_CHECKING:
    import torch


class Inference:
    """A loaded model, behind the public `Model`. A task overrides what its models can do."""

    #: For a caller who has asked for anything else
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


@dataclass(frozen=True)
class Preparation:
    """How prepare_data serves a task."""

    settings: type[PrepareSettings]
    #: Writes the folder, and returns a summary and warnings
    run: Callable[[Any, Path], tuple[list[str], list[str]]]


@dataclass(frozen=True)
class TaskSpec:
    """Its functions import torch when they are called, so that --help and errors in the flags come at once."""

    settings: type[TaskSettings]
    #: From those settings to the data, the model, the loss and the checkpoint decoder
    data_module: Callable[[Any], DataModule]
    load: Callable[[EngineOptions, torch.device], Inference]
    #: The command that uses its models
    command: str
    #: A regular expression for the names of the files that it puts beside the weights and the ``config``
    model_files: str = ""
    preparation: Preparation | None = None
    #: From a model's name, the languages and a checkpoint
    exportable: Callable[[str, LanguageOptions, int | None], Exportable] | None = None
    #: Each ``model_type`` of transformers that is this task's. All others are taken for text models.
    pretrained_types: Collection[str] = ()
