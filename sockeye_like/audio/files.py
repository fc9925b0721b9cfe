"""Opening an audio file. libsndfile reads those whose every sample it can find at once, and FFmpeg all others."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from sockeye_like.audio import ffmpeg
from sockeye_like.audio.recording import Recording, Unreadable
from sockeye_like.audio.sound import BLOCK, Sound, mixed
from sockeye_like.core.extras import import_extra
from sockeye_like.process.pipes import copies_of_pipes

soundfile = import_extra("soundfile", "speech", "Speech")

#: How far a segment may end past its file. It is what Kaldi allows.
_SLACK_SECONDS = 0.5
#: How WAV, FLAC, AIFF, SPHERE and AU files begin
_PLAIN_FORMATS = (b"RIFF", b"RIFX", b"RF64", b"riff", b"fLaC", b"FORM", b"NIST", b".snd")
#: More than this past a WAV file's stated end is sound, unless it begins as a tag does.
_MOST_TRAILING_BYTES, _TAGS = 1024, (b"ID3", b"id3 ", b"LIST", b"APETAGEX")
_UNKNOWN_LENGTH = 2**62
_RATES = range(1000, 10**6 + 1)


@contextlib.contextmanager
def open_recording(recording: Recording) -> Iterator[Sound]:
    """Opens a recording. A pipe is first copied to a file, since many formats have their index at the end."""
    name, warnings = recording.path, list[str]()
    with _explaining(name), contextlib.ExitStack() as stack:
        is_pipe = os.path.exists(name) and stat.S_ISFIFO(os.stat(name).st_mode)
        path = stack.enter_context(copies_of_pipes([name]))[name] if is_pipe else _regular_file(name)
        if file := _open_plain(path):
            rate, start = stack.enter_context(file).samplerate, min(recording.start, file.frames / file.samplerate)
            # Telephone codecs such as GSM can only be read from the beginning.
            first = round(start * rate) if file.seekable() else 0
            blocks = _plain_blocks(file, first)
        else:
            decoder = stack.enter_context(ffmpeg.decoding(path, recording.start, warnings))
            rate, first, blocks = decoder.rate, decoder.first, decoder.blocks()
        if rate not in _RATES:
            raise Unreadable(f"{name} is damaged, or holds no audio (its sample rate is {rate} Hz)")
        segment = _segment(blocks, first, rate, recording)
        yield Sound(rate, recording.start, mixed(segment, recording.channel, name, warnings), warnings)


def measure(recording: Recording) -> tuple[float, int]:
    """A recording's seconds as its header states them, which may be far off, and its sample rate.

    libsndfile is asked first for any format. It reads a header several times as fast as FFmpeg, and it gives the
    rate that an Opus file was recorded at, where FFmpeg says 48 kHz. A resume identifies recordings by these numbers.
    """
    with _explaining(recording.path):
        path = _regular_file(recording.path)
        try:
            with soundfile.SoundFile(os.fsencode(path)) as file:
                rate, frames = file.samplerate, file.frames
        except (soundfile.LibsndfileError, TypeError):
            with ffmpeg.decoding(path, 0, []) as decoder:
                rate, frames = decoder.rate, round(decoder.stated_seconds * decoder.rate)
                # A browser's recording states no length.
                frames = frames or sum(map(len, decoder.blocks()))
    times = recording.start, recording.end
    first, end = (frames if time is None else min(frames, round(time * rate)) for time in times)
    return (end - first) / rate, rate


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except (soundfile.LibsndfileError, ffmpeg.Undecodable) as error:
        cause = getattr(error, "error_string", str(error)).rstrip(".")
        raise Unreadable(f"{name} is damaged, or holds no audio ({cause})") from error
    except OSError as error:
        raise Unreadable(f"cannot read {name}: {error.strerror}") from error


def _regular_file(path: str) -> str:
    if not os.path.isfile(path):
        raise Unreadable(f"{path} is not a regular file" if os.path.exists(path) else f"there is no file {path}")
    return path


def _open_plain(path: str) -> Any:
    """Opens a file with libsndfile. Returns None for another format, or if the header lacks the true length."""
    with open(path, "rb") as raw:
        if not (head := raw.read(8)).startswith(_PLAIN_FORMATS):
            return None
        if head.startswith(b"RIFF"):
            raw.seek(8 + int.from_bytes(head[4:], "little"))
            if len(rest := raw.read(_MOST_TRAILING_BYTES + 1)) > _MOST_TRAILING_BYTES and not rest.startswith(_TAGS):
                return None
    try:
        file = soundfile.SoundFile(os.fsencode(path))
    except (soundfile.LibsndfileError, TypeError):
        return None
    if 0 < file.frames < _UNKNOWN_LENGTH and not file.subtype.startswith("MPEG"):
        return file
    file.close()
    return None


def _plain_blocks(file: Any, first: int) -> Iterator[NDArray[Any]]:
    if first:
        file.seek(first)
    # A short segment should not cost a whole block.
    size = BLOCK // 16
    while len(block := file.read(size, "float32", always_2d=True)):
        size = min(BLOCK, 2 * size)
        yield block


def _segment(blocks: Iterator[NDArray[Any]], place: int, rate: int, recording: Recording) -> Iterator[NDArray[Any]]:
    """Cuts the recording out of blocks that begin at sample `place` of their file."""
    first, end = round(recording.start * rate), None if recording.end is None else round(recording.end * rate)
    for block in blocks:
        yield block[max(0, first - place) : None if end is None else max(0, end - place)]
        place += len(block)
        if end is not None and place >= end:
            return
    if (last := recording.end or recording.start) > place / rate + _SLACK_SECONDS:
        raise Unreadable(f"{recording.path} lasts {place / rate:.2f} seconds, so it has nothing at {last:g}")
