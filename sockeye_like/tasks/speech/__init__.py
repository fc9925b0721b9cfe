"""Speech recognition."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from sockeye_like.config.decoding import EngineOptions
from sockeye_like.core.protocols import JobSource
from sockeye_like.tasks.spec import Inference, Preparation, TaskSpec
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
    from sockeye_like.data.audio.preparing import prepare_and_report

    return prepare_and_report(settings.recordings, folder, settings.max_processes, settings.log.quiet)


TASK = TaskSpec(
    settings=SpeechSettings,
    job_source=_job_source,
    load=_load,
    command="transcribe",
    model_files=r"subword\.model|vocab\.trg\.0\.json|labels\.npz",
    preparation=Preparation(SpeechPrepareSettings, _prepare),
)
