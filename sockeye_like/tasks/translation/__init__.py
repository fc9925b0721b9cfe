"""Translation: text to text."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from sockeye_like.config.decoding import EngineOptions
from sockeye_like.config.pretrained import LanguageOptions
from sockeye_like.core.protocols import JobSource
from sockeye_like.tasks.spec import Exportable, Inference, Preparation, TaskSpec
from sockeye_like.tasks.translation.options import TextPrepareSettings, TextSettings, TranslationSettings

if TYPE_CHECKING:
    import torch


def _job_source(settings: TextSettings) -> JobSource:
    from sockeye_like.tasks.translation.data import TextJobSource

    return TextJobSource(settings)


def _load(options: EngineOptions, device: torch.device) -> Inference:
    from sockeye_like.tasks.translation.inference import TextInference

    return TextInference(options, device)


def _exportable(name: str, languages: LanguageOptions, checkpoint: int | None) -> Exportable:
    from sockeye_like.tasks.translation.inference import read_model

    return read_model(name, languages, checkpoint)


def prepare_text(settings: TextPrepareSettings, folder: Path) -> tuple[list[str], list[str]]:
    from sockeye_like.tasks.translation.preparation import prepare_and_report

    return prepare_and_report(settings, folder)


TASK = TaskSpec(
    settings=TranslationSettings,
    job_source=_job_source,
    load=_load,
    command="translate",
    model_files=r"pretrained|subword\.model|vocab\.(src|trg)\.\d+\.json",
    preparation=Preparation(TextPrepareSettings, prepare_text),
    exportable=_exportable,
)
