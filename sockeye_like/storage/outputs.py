"""A command's outputs: refusing those that would destroy a file, writing them, and the progress bar.

Files are compared by device and inode, so that no link and no other spelling of a path hides one.
"""

import bz2
import contextlib
import functools
import gzip
import lzma
import os
import re
import stat
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from sockeye_like.config.command import CommandSettings
from sockeye_like.config.options import flag
from sockeye_like.config.reading import input_paths, named_paths
from sockeye_like.core.errors import RunFailed, UserError
from sockeye_like.core.extras import import_extra
from sockeye_like.storage.checksums import CHECKSUMS_NAME, listed_checksums
from sockeye_like.storage.model_dir import CTRANSLATE2_WEIGHTS, RECORD_FOLDER
from sockeye_like.storage.run_settings import STATE_FOLDER_NAME


def _open_zstd(path: str, mode: str) -> Any:
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    return import_extra(module, "data", f"The compression of {path}").open(path, mode)


_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd}


def is_regular_file(output: str | None) -> bool:
    """Whether `output` is a regular file or will become one, as opposed to a pipe or a device."""
    return bool(output and not output.startswith("/dev/std") and (os.path.isfile(output) or not os.path.exists(output)))


@contextlib.contextmanager
def writing_lines(path: str | None) -> Iterator[Callable[[Iterable[str]], None]]:
    """A function that writes lines at once, in UTF-8 whatever the locale, to `path` or to standard output."""
    with writing_bytes(path, "--output") as write:
        yield lambda lines: write("".join(f"{line}\n" for line in lines).encode())


def compressed_opener(path: str) -> Callable[..., Any] | None:
    """The ending of a file's name tells its compression, in reading and in writing."""
    return _OPENERS.get(os.path.splitext(path)[1].lower())


def is_compressed(path: str) -> bool:
    return compressed_opener(path) is not None


@contextlib.contextmanager
def writing_bytes(path: str | None, flag: str) -> Iterator[Callable[[bytes], None]]:
    opener: Callable[..., Any] = compressed_opener(path or "") or functools.partial(open, buffering=0)
    try:
        stream = opener(path, "wb") if path else sys.stdout.buffer
    except OSError as error:
        raise UserError(f"{flag}: cannot write {path}: {error.strerror}.") from error

    @contextlib.contextmanager
    def reporting_failure() -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise RunFailed(f"Could not write {path or 'the output'}: {error.strerror}.") from error

    def write(content: bytes) -> None:
        with reporting_failure():
            rest = memoryview(content)
            while rest:
                rest = rest[stream.write(rest) :]
            # Flushing a compressor after every line would undo its work.
            if not (path and is_compressed(path)):
                stream.flush()

    try:
        yield write
    finally:
        if path:
            with reporting_failure():
                stream.close()


def progress_bar(lines: int | None, quiet: bool, output: str | None) -> "tqdm[Any]":
    """The bar shows on a terminal after two seconds, unless the results go there too."""
    hidden = quiet or (not output and sys.stdout.isatty())
    return tqdm(total=lines, unit=" lines", disable=hidden or None, delay=2, dynamic_ncols=True)


MEDIA_ENDINGS = tuple(
    f".{ending}"
    for ending in "wav flac mp3 ogg oga opus m4a m4b aac wma amr awb 3gp 3ga aif aiff aifc au caf sph w64 mp2 mka ac3 "
    "ape wv spx weba webm mp4 m4v mov mkv avi wmv flv mpg mpeg mts m2ts ogv".split()
)

#: The names of what a run of ours or of Sockeye's writes into its folder, whatever its task
RUN_FILES = (
    r"config|args\.yaml|launches\.jsonl|version|data\.info|best\.json|params\.(\d{5}|best|average|base)"
    r"|metrics|metrics\.csv|training\.png|tensorboard|log|timings\.csv|profile\.json\.gz|secondary_worker_logs"
    r"|decode\.(source|target)\.\d|decode\.output\.\d\.\d{5}|(optimizer|lr_scheduler)_best\.pkl"
    rf"|{STATE_FOLDER_NAME}|{re.escape(CHECKSUMS_NAME)}"
)
_HF_WEIGHTS = r"(adapter_)?model.*\.safetensors|pytorch_model.*\.bin"
_WEIGHTS = re.compile(rf"params\.(\d{{5}}|best)|{STATE_FOLDER_NAME}|{re.escape(CTRANSLATE2_WEIGHTS)}|{_HF_WEIGHTS}")
_MODEL_FILES = re.compile(
    rf"{RUN_FILES}|{_WEIGHTS.pattern}|{RECORD_FOLDER}|(params\.best|config)\.b?float\d\d"
    r"|pretrained|labels\.npz|vocab\.(src|trg)\.\d+\.json|.*\.(model|spm|tiktoken|index\.json)"
    r"|((\w+_)?config|tokenizer|special_tokens_map|added_tokens|normalizer)\.json"
    r"|(\w+_)?vocab(ulary)?\.(json|txt)|merges\.txt|chat_template\.(json|jinja)"
)

#: A path, or standard input
Input = str | Path | TextIO


def is_recording(path: str) -> bool:
    """Whether the file at `path` holds audio or video, by its name or by its first bytes."""
    import filetype

    if any(name.lower().endswith(MEDIA_ENDINGS) for name in (path, os.path.realpath(path))):
        return True
    return os.access(path, os.R_OK) and (filetype.is_audio(path) or filetype.is_video(path))


def files_of_model(folder: Path) -> Iterator[Path]:
    """The files of the model in `folder`, without what users keep beside them. A folder without weights has none."""
    names = os.listdir(folder) if os.access(folder, os.R_OK) and folder.is_dir() else []
    if not any(map(_WEIGHTS.fullmatch, names)):
        return
    for name in filter(_MODEL_FILES.fullmatch, names):
        yield from (folder / name).rglob("*") if (folder / name).is_dir() else [folder / name]
    # Loading the model explains a damaged list.
    with contextlib.suppress(UserError):
        yield from (folder / name for name in listed_checksums(folder))


class OutputGuard:
    """Creating it checks the output files that the settings name against the files and models that they name."""

    def __init__(self, settings: CommandSettings, inputs: Iterable[Input] = (), replaces: Collection[str] = ()) -> None:
        """The command also reads the `inputs`, and is meant to replace the model files that `replaces` names.

        It must replace those by renaming, which leaves the target of a link alone.
        """
        outputs = named_paths(settings, lambda kind: kind.is_output)
        self._outputs = {flag(name): path for name, path in outputs}
        self._replaces = replaces
        self._inputs: set[tuple[int, int]] = set()
        self._folders: set[Path] = set()
        folders = (path for _, path in named_paths(settings, lambda kind: kind.is_input_folder))
        self.add_inputs([*input_paths(settings), *settings.argument_files, *folders, *inputs])

    def add_inputs(self, inputs: Iterable[Input]) -> None:
        """Checks the outputs against further inputs, such as the files that a manifest lists."""
        for path in inputs:
            if identity := _identity(path):
                self._inputs.add(identity)
            elif isinstance(path, str | Path) and os.path.isdir(path):
                self._folders.add(Path(path))
        for option, path in self._outputs.items():
            if reason := self._objection(path):
                raise UserError(f"{option} {path} {reason}, which would be lost. Choose another.")
        if "--output" not in self._outputs and _identity(sys.stdout) in self._inputs:
            raise UserError("Standard output goes to a file that is also an input. Choose another.")

    def is_input(self, path: str | Path) -> bool:
        return _identity(path) in self._inputs

    def check_new(self, paths: Iterable[str], remedy: str) -> None:
        """Refuses to replace files whose names the command makes up, since the user has not agreed to that."""
        outputs = set(map(os.path.realpath, self._outputs.values()))
        if taken := [path for path in paths if os.path.lexists(path) or os.path.realpath(path) in outputs]:
            more = f", and so would {len(taken) - 1:,} more" if taken[1:] else ""
            raise UserError(f"{taken[0]} would be replaced{more}. {remedy}")

    def _objection(self, path: str) -> str | None:
        is_replaceable = os.path.basename(path) in self._replaces
        if not (identity := _identity(path)) or (is_replaceable and os.path.islink(path)):
            return None
        if identity in self._inputs:
            return "is also an input"
        if is_recording(path):
            return "is a recording"
        # The folders around it cover models that no setting names by their path, such as those in the hub's cache.
        around = {*Path(path).absolute().parents[:3], *Path(path).resolve().parents[:3]}
        for folder in () if is_replaceable else sorted(self._folders | around):
            if identity in map(_identity, files_of_model(folder)):
                return f"is a file of the model in {folder}"
        return None


def check_log(log: Path, inputs: Iterable[str]) -> None:
    """A command that fills a folder appends to whatever `log` it finds there, so that must be no input."""
    if (identity := _identity(log)) and (identity in map(_identity, inputs) or is_recording(str(log))):
        raise UserError(
            f"The log would be appended to {log}, which is an input or a recording. Choose another --output."
        )


def _identity(path: Input) -> tuple[int, int] | None:
    """The device and inode of a regular file, or else None. Writing to a pipe or a terminal destroys nothing."""
    try:
        status = os.stat(path if isinstance(path, str | Path) else path.fileno())
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
