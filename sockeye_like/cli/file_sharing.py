"""Working through a file, a line out for each line in. Under torchrun the workers share it, and a stopped job goes on.

In each round every worker takes its part of the next lines. Rank zero appends the results, and then records how far
the output is whole in a file beside it.
"""

import contextlib
import hashlib
import itertools
import json
import logging
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch

from sockeye_like.cli import Invocation
from sockeye_like.cli.options import ScoreSettings, TranslateSettings
from sockeye_like.config.command import LogOptions
from sockeye_like.config.options import options_of, plain_values
from sockeye_like.config.reading import input_paths
from sockeye_like.core.errors import RunFailed, UserError
from sockeye_like.device.devices import choose_device, using_device
from sockeye_like.device.options import DeviceOptions
from sockeye_like.inference.options import EngineOptions
from sockeye_like.inference.text.documents import document_reader
from sockeye_like.storage.files import sync, write_file
from sockeye_like.storage.lines import as_they_come, explaining_unreadable, in_chunks, open_bytes
from sockeye_like.storage.migrations import PROGRESS_FORMAT, migrate_progress
from sockeye_like.storage.model_dir import BEST_NAME, CTRANSLATE2_WEIGHTS, params_name
from sockeye_like.storage.outputs import compressed_opener, is_compressed, is_regular_file, progress_bar, writing_lines

if TYPE_CHECKING:
    from sockeye_like.training.distributed.workers import Workers

logger = logging.getLogger(__name__)

#: The settings that may change when a stopped job goes on
_FREE = {"batch_size", "chunk_size", *options_of(DeviceOptions), *options_of(LogOptions)}

Row = TypeVar("Row")
Settings = TranslateSettings | ScoreSettings
#: It takes rows, the line number of the first, and a function that is told how many of them are done.
#: It returns a line for each row, and numbers to add up.
Work = Callable[[Sequence[Row], int, Callable[[int], object]], tuple[list[str], Sequence[float]]]


@dataclass
class FileProgress:
    lines: int = 0
    sums: list[float] = field(default_factory=list)
    #: The length of the output that holds those lines, and the CRC-32 of their text if it is known
    size: int = 0
    crc32: int | None = 0

    def add(self, lines: int, numbers: Sequence[float]) -> None:
        self.lines += lines
        self.sums = [total + other for total, other in itertools.zip_longest(self.sums, numbers, fillvalue=0)]


class FileJob:
    """The job of a process that works alone."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.device, self._settings = device, settings

    def run(self, rows: Iterator[Row], total: int | None, size: int, work: Work[Row], can_pause: bool) -> FileProgress:
        """`work` gets `size` rows at a time, or fewer if the input `can_pause`. `total` is for the progress bar."""
        output, done = self._settings.output, FileProgress()
        with writing_lines(output) as write, progress_bar(total, self._settings.log.quiet, output) as bar:
            if output and _read_record(output):
                _record_of(output).unlink()
            for chunk in as_they_come(rows, size) if can_pause else in_chunks(rows, size):
                lines, numbers = work(chunk, done.lines + 1, lambda count: bar.update(done.lines + count - bar.n))
                write(lines)
                done.add(len(lines), numbers)
                bar.update(done.lines - bar.n)
        return done


class SharedFileJob(FileJob):
    """The job of one of torchrun's workers."""

    def __init__(self, settings: Settings, engine: EngineOptions, workers: "Workers") -> None:
        super().__init__(settings, workers.device)
        self._engine, self._workers, self._output = engine, workers, str(settings.output)

    def run(self, rows: Iterator[Row], total: int | None, size: int, work: Work[Row], can_pause: bool) -> FileProgress:
        workers, self._identity = self._workers, _identity(self._settings, self._engine)
        done = workers.broadcast_from_rank_zero(self._begin)
        with progress_bar(total, self._settings.log.quiet or not workers.is_rank_zero, self._output) as bar:
            for chunk in in_chunks(itertools.islice(rows, done.lines, None), workers.count * size):
                self._round(chunk, work, done)
                bar.update(done.lines - bar.n)
        workers.rank_zero_only(_record_of(self._output).unlink)
        return done

    def _round(self, rows: Sequence[Row], work: Work[Row], done: FileProgress) -> None:
        workers = self._workers
        start, end = (len(rows) * rank // workers.count for rank in (workers.rank, workers.rank + 1))
        share, first = rows[start:end], done.lines + start + 1
        parts = workers.gather(workers.on_all_ranks(lambda: work(share, first, lambda _: None) if share else ([], [])))
        for lines, numbers in parts:
            done.add(len(lines), numbers)
        workers.rank_zero_only(lambda: self._append([line for lines, _ in parts for line in lines], done))

    def _begin(self) -> FileProgress:
        output, record, done = self._output, _record_of(self._output), FileProgress()
        if os.path.lexists(record):
            again = f"To start again, delete {record}."
            if not (stored := _read_record(output)):
                raise UserError(f"{record} is damaged, or is not this program's. Move it, or choose another --output.")
            job, done = stored
            if job != self._identity:
                raise UserError(f"{output} was begun with other flags, input files or weights. {again}")
            if not os.path.exists(output) or os.path.getsize(output) < done.size:
                raise UserError(f"{output} has lost lines since the job was stopped. {again}")
            if (crc32 := _checksum_if_unchanged(output, done)) is None:
                raise UserError(f"{output} was edited since the job was stopped. {again}")
            done.crc32 = crc32
            logger.info("Going on after line %s of %s.", f"{done.lines:,}", output)
        self._append([], done)
        return done

    def _append(self, lines: Sequence[str], done: FileProgress) -> None:
        """First cut off what a stop has left after the last whole round. Compressed streams may be joined."""
        opener, text = compressed_opener(self._output), "".join(f"{line}\n" for line in lines).encode()
        try:
            with open(self._output, "ab") as file:
                file.truncate(done.size)
                with opener(file, "wb") if opener else contextlib.nullcontext(file) as stream:
                    stream.write(text)
                sync(file)
            done.size, done.crc32 = os.path.getsize(self._output), zlib.crc32(text, done.crc32 or 0)
            content = {"format": PROGRESS_FORMAT, "job": self._identity, "done": asdict(done)}
            write_file(_record_of(self._output), json.dumps(content).encode())
        except OSError as error:
            raise RunFailed(f"Could not write {self._output}: {error.strerror}. Fix that, and run again.") from error


@contextlib.contextmanager
def file_job(
    settings: Settings, engine: EngineOptions, invocation: Invocation, inputs: Sequence[str | None]
) -> Iterator[FileJob]:
    """Set up the device, and under torchrun the workers. `inputs` are the files whose lines are read."""
    if settings.output and invocation.guard.is_input(path := _record_of(settings.output)):
        raise UserError(f"{path} is an input, but the job keeps its progress under that name. Choose another --output.")
    if not invocation.is_shared:
        device = choose_device(settings.device)
        with using_device(device, settings.device.tf32, settings.device.threads):
            yield FileJob(settings, device)
    elif is_regular_file(settings.output) and all(name and os.path.isfile(name) for name in inputs):
        from sockeye_like.training.distributed.process_group import decoding_group

        with decoding_group(settings.device) as workers:
            yield SharedFileJob(settings, engine, workers)
    else:
        raise UserError("Under torchrun, the input and --output must be files. A pipe cannot be shared out.")


def _record_of(output: str) -> Path:
    return Path(f"{output}.progress")


def _read_record(output: str) -> tuple[str, FileProgress] | None:
    """The identity and the progress of a stopped job. None where no file is, or one that is not such a record."""
    with explaining_unreadable(str(path := _record_of(output))):
        text = path.read_bytes() if path.is_file() else b""
    try:
        stored = json.loads(text)
        if (number := stored["format"]) > PROGRESS_FORMAT and "job" in stored:
            raise UserError(f"{path} has format {number}, but this release reads up to {PROGRESS_FORMAT}. Upgrade.")
        return stored["job"], FileProgress(**migrate_progress(stored)["done"])
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


def _checksum_if_unchanged(output: str, done: FileProgress) -> int | None:
    """The CRC-32 of the output's whole lines, or None if they are no longer those that `done` records."""
    crc32 = size = count = 0
    with explaining_unreadable(output), open_bytes(output) as file:
        for line in itertools.islice(file, done.lines):
            crc32, size, count = zlib.crc32(line, crc32), size + len(line), count + line.endswith(b"\n")
    is_whole = count == done.lines and (size == done.size or is_compressed(output))
    return crc32 if is_whole and done.crc32 in (None, crc32) else None


def _identity(settings: Settings, engine: EngineOptions) -> str:
    """A digest of the job. Files count by their size and time, since reading a large model twice would be slow."""
    files = [*map(Path, [*input_paths(settings), *engine.lexicons.values()])]
    for folder, number in itertools.zip_longest([*engine.models, *filter(None, [engine.lm])], engine.checkpoints):
        files += [Path(folder, BEST_NAME if number is None else params_name(number))]
        files += sorted(Path(folder).glob("*.safetensors")) + [Path(folder, CTRANSLATE2_WEIGHTS)]
    stamps = [(path.stat().st_size, path.stat().st_mtime_ns) for path in files if path.is_file()]
    # Without the defaults, a job goes on in a release that has more flags.
    values = {
        name: value for name, value in plain_values(settings).items() if name not in _FREE and settings.changed(name)
    }
    if isinstance(settings, TranslateSettings) and document_reader(settings.input):
        # A job that has counted this file's lines would go on at the wrong one of its blocks.
        values["is_document"] = True
    return hashlib.sha256(json.dumps([values, stamps], sort_keys=True).encode()).hexdigest()[:16]
