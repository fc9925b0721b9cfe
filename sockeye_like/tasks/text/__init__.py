"""Translation: text to text."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from sockeye_like.core.protocols import DataModule
from sockeye_like.families.text.family import Exportable
from sockeye_like.families.text.options import TextSettings
from sockeye_like.inference.options import EngineOptions
from sockeye_like.tasks.options import TextPrepareSettings, TranslationSettings
from sockeye_like.tasks.spec import Inference, Preparation, TaskSpec
from sockeye_like.tokenizers.options import LanguageOptions

if TYPE_CHECKING:
    import torch


def _data_module(settings: TextSettings) -> DataModule:
    from sockeye_like.tasks.text.data import TextDataModule

    return TextDataModule(settings)


def _load(options: EngineOptions, device: torch.device) -> Inference:
    from sockeye_like.inference.text.loading import TextInference

    return TextInference(options, device)


def _exportable(name: str, languages: LanguageOptions, checkpoint: int | None) -> Exportable:
    from sockeye_like.inference.text.loading import read_model

    return read_model(name, languages, checkpoint)


def prepare_text(settings: TextPrepareSettings, folder: Path) -> tuple[list[str], list[str]]:
    from sockeye_like.tasks.text.data import prepare_and_report

    return prepare_and_report(settings, folder)


TASK = TaskSpec(
    settings=TranslationSettings,
    data_module=_data_module,
    load=_load,
    command="translate",
    model_files=r"pretrained|subword\.model|vocab\.(src|trg)\.\d+\.json",
    preparation=Preparation(TextPrepareSettings, prepare_text),
    exportable=_exportable,
)
