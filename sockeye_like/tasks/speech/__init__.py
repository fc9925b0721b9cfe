"""Speech recognition."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from sockeye_like.config.decoding import EngineOptions
from sockeye_like.config.pretrained import SPEECH_TYPES, LanguageOptions, is_pretrained
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import JobSource
from sockeye_like.models.pretrained.hub import require_extra_for
from sockeye_like.tasks.spec import Exportable, Inference, Preparation, TaskSpec
from sockeye_like.tasks.speech.options import SpeechPrepareSettings, SpeechSettings

if TYPE_CHECKING:
    import torch


def _job_source(settings: SpeechSettings) -> JobSource:
    from sockeye_like.tasks.speech.data import SpeechJobSource

    return SpeechJobSource(settings)


def _load(options: EngineOptions, device: torch.device) -> Inference:
    from sockeye_like.tasks.speech.inference import SpeechInference

    return SpeechInference(options, device)


def _prepare(settings: SpeechPrepareSettings, folder: Path) -> tuple[list[str], list[str]]:
    from sockeye_like.tasks.speech.data import prepare_and_report

    return prepare_and_report(settings, folder)


def _exportable(name: str, languages: LanguageOptions, checkpoint: int | None) -> Exportable:
    if not is_pretrained(name):
        raise UserError(f"{name} is a speech model of this program's own. Export it with --format native.")
    require_extra_for(name)
    from sockeye_like.tasks.speech.pretrained.export import SpeechExport

    return SpeechExport(name, languages, checkpoint)


TASK = TaskSpec(
    settings=SpeechSettings,
    job_source=_job_source,
    load=_load,
    command="transcribe",
    model_files=r"pretrained|subword\.model|vocab\.trg\.0\.json|labels\.npz",
    preparation=Preparation(SpeechPrepareSettings, _prepare),
    exportable=_exportable,
    pretrained_types=SPEECH_TYPES,
)
