"""Speech recognition."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import DataModule
from sockeye_like.families.speech.options import SpeechSettings
from sockeye_like.families.text.family import Exportable
from sockeye_like.inference.options import EngineOptions
from sockeye_like.storage.hub import require_extra_for
from sockeye_like.storage.model_dir import SPEECH_TYPES, is_pretrained
from sockeye_like.tasks.options import SpeechPrepareSettings
from sockeye_like.tasks.spec import Inference, Preparation, TaskSpec
from sockeye_like.tokenizers.options import LanguageOptions

if TYPE_CHECKING:
    import torch


def _data_module(settings: SpeechSettings) -> DataModule:
    from sockeye_like.tasks.speech.data import SpeechDataModule

    return SpeechDataModule(settings)


def _load(options: EngineOptions, device: torch.device) -> Inference:
    from sockeye_like.api.speech import SpeechInference

    return SpeechInference(options, device)


def _prepare(settings: SpeechPrepareSettings, folder: Path) -> tuple[list[str], list[str]]:
    from sockeye_like.tasks.speech.data import prepare_and_report

    return prepare_and_report(settings, folder)


def _exportable(name: str, languages: LanguageOptions, checkpoint: int | None) -> Exportable:
    if not is_pretrained(name):
        raise UserError(f"{name} is a speech model of this program's own. Export it with --format native.")
    require_extra_for(name)
    from sockeye_like.families.hf.speech_export import SpeechExport

    return SpeechExport(name, languages, checkpoint)


TASK = TaskSpec(
    settings=SpeechSettings,
    data_module=_data_module,
    load=_load,
    command="transcribe",
    model_files=r"pretrained|subword\.model|vocab\.trg\.0\.json|labels\.npz",
    preparation=Preparation(SpeechPrepareSettings, _prepare),
    exportable=_exportable,
    pretrained_types=SPEECH_TYPES,
)
