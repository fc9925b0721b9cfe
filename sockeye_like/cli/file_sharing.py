"""Working through a file, a line out for each line in. Under torchrun the workers share it, and a stopped job goes on.

In each round every worker takes its part of the next lines. The primary appends the results, and then records how far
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
from typing import TYPE_CHECKING

import torch

from sockeye_like.cli.options import ScoreSettings, TranslateSettings
from sockeye_like.config.command import LogOptions
from sockeye_like.config.options import options_of, plain_values
from sockeye_like.config.reading import input_paths
from sockeye_like.core.errors import RunFailed, UserError
from sockeye_like.data.text.parallel_text import Row
from sockeye_like.device.devices import choose_device, using_device
from sockeye_like.device.options import DeviceOptions
from sockeye_like.inference.options import EngineOptions
from sockeye_like.process.logs import Logs
from sockeye_like.process.torchrun import is_run_by_all_workers
from sockeye_like.storage.files import sync, write_file
from sockeye_like.storage.lines import as_they_come, explaining_unreadable, in_chunks, open_bytes
from sockeye_like.storage.model_dir import BEST_NAME, CTRANSLATE2_WEIGHTS, params_name
from sockeye_like.storage.output_guard import OutputGuard
from sockeye_like.storage.outputs import compressed_opener, is_a_file, is_compressed, progress_bar, writing_lines

if TYPE_CHECKING:
    from sockeye_like.training.distributed.workers import Workers

logger = logging.getLogger(__name__)

FORMAT = 2
#: These may change when a job goes on.
_FREE = {"batch_size", "chunk_size", *options_of(DeviceOptions), *options_of(LogOptions)}

Settings = TranslateSettings | ScoreSettings
#: Takes rows, the line number of the first, and a function to tell how many of them are done.
#: Gives a line for each, and numbers to add up.
Work = Callable[[Sequence[Row], int, Callable[[int], object]], tuple[list[str], Sequence[float]]]


@dataclass
class FileProgress:
    lines: int = 0
    sums: list[float] = field(default_factory=list)
    #: The length of the output that holds those lines, and the CRC-32 of their text
    size: int = 0
    crc32: int | None = 0

    def add(self, lines: int, numbers: Sequence[float]) -> None:
        self.lines += lines
        self.sums = [one + other for one, other in itertools.zip_longest(self.sums, numbers, fillvalue=0)]


class FileJob:
    """Of a process that works alone."""

    is_primary = True

    def __init__(self, settings: Settings, logs: Logs, device: torch.device) -> None:
        self.logs, self.device, self._settings = logs, device, settings

    def run(
        self,
        rows: Iterator[Row],
        total: int | None,
        size: int,
        work: Work,
        engine: EngineOptions,
        can_pause: bool = False,
    ) -> FileProgress:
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
    def __init__(self, settings: Settings, logs: Logs, workers: "Workers") -> None:
        super().__init__(settings, logs, workers.device)
        self.is_primary, self._workers, self._output = workers.is_primary, workers, str(settings.output)

    def run(
        self,
        rows: Iterator[Row],
        total: int | None,
        size: int,
        work: Work,
        engine: EngineOptions,
        can_pause: bool = False,
    ) -> FileProgress:
        workers, self._identity = self._workers, _identity(self._settings, engine)
        done = workers.broadcast_from_rank_zero(self._begin)
        with progress_bar(total, self._settings.log.quiet or not self.is_primary, self._output) as bar:
            for chunk in in_chunks(itertools.islice(rows, done.lines, None), workers.count * size):
                self._round(chunk, work, done)
                bar.update(done.lines - bar.n)
        workers.rank_zero_only(_record_of(self._output).unlink)
        return done

    def _round(self, rows: Sequence[Row], work: Work, done: FileProgress) -> None:
        workers = self._workers
        start, end = (len(rows) * rank // workers.count for rank in (workers.rank, workers.rank + 1))
        own, first = rows[start:end], done.lines + start + 1
        parts = workers.gather(workers.on_all_ranks(lambda: work(own, first, lambda _: None) if own else ([], [])))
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
        """What a stop has left after the last whole round is cut off. Compressed streams may follow each other."""
        opener, text = compressed_opener(self._output), "".join(f"{line}\n" for line in lines).encode()
        try:
            with open(self._output, "ab") as file:
                file.truncate(done.size)
                with opener(file, "wb") if opener else contextlib.nullcontext(file) as stream:
                    stream.write(text)
                sync(file)
            done.size, done.crc32 = os.path.getsize(self._output), zlib.crc32(text, done.crc32 or 0)
            content = {"format": FORMAT, "job": self._identity, "done": asdict(done)}
            write_file(_record_of(self._output), json.dumps(content).encode())
        except OSError as error:
            raise RunFailed(f"Could not write {self._output}: {error.strerror}. Fix that, and run again.") from error


@contextlib.contextmanager
def file_job(
    settings: Settings, words: Sequence[str], guard: OutputGuard, inputs: Sequence[str | None]
) -> Iterator[FileJob]:
    """With the command's log and device. `words` are its arguments, and `inputs` the files whose lines are read."""
    if settings.output and guard.is_input(record := _record_of(settings.output)):
        raise UserError(
            f"{record} is an input, but the job keeps its progress under that name. Choose another --output."
        )
    shares = is_run_by_all_workers(words)
    with contextlib.ExitStack() as stack:
        logs = stack.enter_context(Logs(settings, int(os.environ["RANK"]) if shares else 0, has_own_input=True))
        if not shares:
            job = FileJob(settings, logs, choose_device(settings.device))
            stack.enter_context(using_device(job.device, settings.device.tf32, settings.device.threads))
        elif is_a_file(settings.output) and all(path and os.path.isfile(path) for path in inputs):
            from sockeye_like.training.distributed.process_group import decoding_group

            job = SharedFileJob(settings, logs, stack.enter_context(decoding_group(settings.device)))
        else:
            raise UserError("Under torchrun, the input and --output must be files. A pipe cannot be shared out.")
        yield job


def _record_of(output: str) -> Path:
    return Path(f"{output}.progress")


def _read_record(output: str) -> tuple[str, FileProgress] | None:
    """The identity and the progress of a stopped job. None where no file is, or one that is not such a record."""
    with explaining_unreadable(str(path := _record_of(output))):
        text = path.read_bytes() if path.is_file() else b""
    try:
        stored = json.loads(text)
        if stored["format"] > FORMAT and "job" in stored:
            raise UserError(f"{path} has format {stored['format']}, but this release reads up to {FORMAT}. Upgrade.")
        # Format 1 has no checksum.
        return stored["job"], FileProgress(**(stored["done"] | {"crc32": stored["done"].get("crc32")}))
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


def _checksum_if_unchanged(output: str, done: FileProgress) -> int | None:
    """That of the output's whole lines, if they are still those that `done` records."""
    crc32 = size = count = 0
    with explaining_unreadable(output), open_bytes(output) as file:
        for line in itertools.islice(file, done.lines):
            crc32, size, count = zlib.crc32(line, crc32), size + len(line), count + line.endswith(b"\n")
    is_whole = count == done.lines and (size == done.size or is_compressed(output))
    return crc32 if is_whole and done.crc32 in (None, crc32) else None


def _identity(settings: Settings, engine: EngineOptions) -> str:
    """Files count by their size and time, since reading a large model twice would be slow."""
    files = [*map(Path, [*input_paths(settings), *engine.lexicons.values()])]
    for folder, number in itertools.zip_longest([*engine.models, *filter(None, [engine.lm])], engine.checkpoints):
        files += [Path(folder, BEST_NAME if number is None else params_name(number))]
        files += sorted(Path(folder).glob("*.safetensors")) + [Path(folder, CTRANSLATE2_WEIGHTS)]
    stamps = [(path.stat().st_size, path.stat().st_mtime_ns) for path in files if path.is_file()]
    # Without the defaults, a job goes on in a release that has more flags.
    values = {
        name: value for name, value in plain_values(settings).items() if name not in _FREE and settings.changed(name)
    }
    return hashlib.sha256(json.dumps([values, stamps], sort_keys=True).encode()).hexdigest()[:16]
