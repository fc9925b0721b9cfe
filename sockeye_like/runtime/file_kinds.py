"""Telling the files that no output may replace: recordings, and the files of a model."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from sockeye_like.config.checksums import CHECKSUMS_NAME, listed_checksums
from sockeye_like.config.export_file import CTRANSLATE2_WEIGHTS, OWN_FOLDER
from sockeye_like.config.resuming import STATE_FOLDER_NAME
from sockeye_like.core.errors import UserError

MEDIA_ENDINGS = tuple(
    f".{ending}"
    for ending in "wav flac mp3 ogg oga opus m4a m4b aac wma amr awb 3gp 3ga aif aiff aifc au caf sph w64 mp2 mka ac3 "
    "ape wv spx weba webm mp4 m4v mov mkv avi wmv flv mpg mpeg mts m2ts ogv".split()
)

#: The names of what a run of ours or of Sockeye's writes into its folder, whatever its task
RUN_FILES = (
    r"config|args\.yaml|launches\.jsonl|version|data\.info|best\.json|params\.(\d{5}|best|average|base)"
    r"|metrics|metrics\.csv|training\.png|tensorboard|log|timings\.csv|secondary_worker_logs"
    r"|decode\.(source|target)\.\d|decode\.output\.\d\.\d{5}|(optimizer|lr_scheduler)_best\.pkl"
    rf"|{STATE_FOLDER_NAME}|{re.escape(CHECKSUMS_NAME)}"
)
_HF_WEIGHTS = r"(adapter_)?model.*\.safetensors|pytorch_model.*\.bin"
_WEIGHTS = re.compile(rf"params\.(\d{{5}}|best)|{STATE_FOLDER_NAME}|{re.escape(CTRANSLATE2_WEIGHTS)}|{_HF_WEIGHTS}")
_MODEL_FILES = re.compile(
    rf"{RUN_FILES}|{_WEIGHTS.pattern}|{OWN_FOLDER}|(params\.best|config)\.b?float\d\d"
    r"|pretrained|labels\.npz|vocab\.(src|trg)\.\d+\.json|.*\.(model|spm|tiktoken|index\.json)"
    r"|((\w+_)?config|tokenizer|special_tokens_map|added_tokens|normalizer)\.json"
    r"|(\w+_)?vocab(ulary)?\.(json|txt)|merges\.txt|chat_template\.(json|jinja)"
)


def is_recording(path: str) -> bool:
    """Whether the file at `path` holds audio or video, by its name or by its first bytes."""
    import filetype

    if any(name.lower().endswith(MEDIA_ENDINGS) for name in (path, os.path.realpath(path))):
        return True
    return os.access(path, os.R_OK) and (filetype.is_audio(path) or filetype.is_video(path))


def files_of_model(folder: Path) -> Iterator[Path]:
    """The files of the model in `folder`, without what users keep beside them. None if it holds no weights."""
    names = os.listdir(folder) if os.access(folder, os.R_OK) and folder.is_dir() else []
    if not any(map(_WEIGHTS.fullmatch, names)):
        return
    for name in filter(_MODEL_FILES.fullmatch, names):
        yield from (folder / name).rglob("*") if (folder / name).is_dir() else [folder / name]
    # Loading the model explains a damaged list.
    with contextlib.suppress(UserError):
        yield from (folder / name for name in listed_checksums(folder))
