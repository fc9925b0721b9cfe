"""Decoding the sound of any audio or video file, through PyAV."""

import contextlib
import io
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sockeye_like.audio.sound import BLOCK, SILENT_PEAK, Samples, resampler
from sockeye_like.core.extras import import_extra

av = import_extra("av", "speech", "Speech")

#: A playlist names other files and addresses. No protocol has this name, so none of them is opened.
_ONLY_THIS_FILE = {"protocol_whitelist": "none"}
#: Tags in another encoding than UTF-8 are common. From release 19 on, PyAV takes them unasked.
_WITH_ANY_TAGS = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
#: A lossy decoder needs what comes before a place to get it right.
_LEAD_IN_SECONDS = 2
#: A jump of the clock within these seconds is a gap in the recording. A shorter one is rounding; a longer, a new clock.
_GAPS = (0.1, 3600)
#: A gap of more seconds is warned of, since it may be a wrong time stamp that shifts all later times.
_LONG_GAP = 60
#: Of a file with several audio tracks, so many are considered. One counts as silent if it is for so many seconds.
_MOST_TRACKS, _SILENT_SECONDS = 16, 60


class Undecodable(Exception):
    pass


class _File(io.FileIO):
    def seek(self, offset: int, whence: int = 0, /) -> int:
        """A damaged file leads FFmpeg to places that do not exist. PyAV would print a traceback for each."""
        try:
            return super().seek(offset, whence)
        except OSError as error:
            return -(error.errno or 1)


@contextlib.contextmanager
def decoding(path: str, start: float, warnings: list[str]) -> Iterator["AudioDecoder | Channels"]:
    """Opens a decoder at `start` seconds, or a little before."""
    try:
        with contextlib.ExitStack() as stack:
            main, decoders = AudioDecoder(stack, path, warnings), []
            for track in _tracks_to_read(main, path, warnings):
                decoder = main if track == main.tracks[0].index else AudioDecoder(stack, path, warnings, track)
                if start > _LEAD_IN_SECONDS and not decoder.seek(start):
                    decoder = AudioDecoder(stack, path, warnings, track)
                decoders.append(decoder)
            yield Channels(decoders) if len(decoders) > 1 else decoders[0]
    except av.FFmpegError as error:
        raise Undecodable(error.strerror) from error


def _tracks_to_read(main: "AudioDecoder", path: str, warnings: list[str]) -> list[int]:
    """Cameras and call recorders give each microphone a mono track. Other tracks are versions, such as languages."""
    tracks = main.tracks[:_MOST_TRACKS]
    if len(tracks) == 1:
        return [tracks[0].index]
    kinds = {
        (track.language, (codec := track.codec_context) and (codec.channels, codec.sample_rate)) for track in tracks
    }
    if kinds == {(tracks[0].language, (1, main.rate))}:
        return sorted(track.index for track in tracks)
    chosen = next((track for track in tracks if _has_sound(path, track.index)), tracks[0])
    which = "the main one" if chosen is tracks[0] else "the first with any sound"
    warnings.append(f"has {len(main.tracks)} audio tracks, of which only {which} is used")
    return [chosen.index]


def _has_sound(path: str, track: int) -> bool:
    with contextlib.suppress(Undecodable), contextlib.ExitStack() as stack:
        decoder, count = AudioDecoder(stack, path, [], track), 0
        for block in decoder.blocks():
            if np.abs(block).max(initial=0) >= SILENT_PEAK:
                return True
            if (count := count + len(block)) > _SILENT_SECONDS * decoder.rate:
                break
    return False


class Channels:
    """Mono tracks of one rate, as the channels of one sound."""

    def __init__(self, decoders: Sequence["AudioDecoder"]) -> None:
        self._decoders, self.rate, self.stated_seconds = decoders, decoders[0].rate, decoders[0].stated_seconds
        self.first = min(decoder.first for decoder in decoders)

    def blocks(self) -> Iterator[Samples]:
        streams = [decoder.blocks() for decoder in self._decoders]
        held = [np.zeros(decoder.first - self.first, np.float32) for decoder in self._decoders]
        while True:
            for number, stream in enumerate(streams):
                while len(held[number]) < BLOCK // 4 and (block := next(stream, None)) is not None:
                    held[number] = np.concatenate((held[number], block.mean(1)))
            if not (count := min(BLOCK // 4, max(map(len, held)))):
                return
            # A track that has ended is silent.
            yield np.stack([np.pad(part[:count], (0, max(0, count - len(part)))) for part in held], 1)
            held = [part[count:] for part in held]


class AudioDecoder:
    """Times are those of a player, so that subtitles fit a video whose sound begins late or has gaps."""

    def __init__(self, stack: contextlib.ExitStack, path: str, warnings: list[str], track: int | None = None) -> None:
        file = stack.enter_context(_File(path))
        # libsndfile has read every WAV file whose stated length is true. For another format, PyAV would warn.
        options = _ONLY_THIS_FILE | ({"ignore_length": "1"} if os.pread(file.fileno(), 4, 8) == b"WAVE" else {})
        self._container = stack.enter_context(av.open(file, container_options=options, **_WITH_ANY_TAGS))
        streams, self._warnings, self._damaged = self._container.streams, warnings, 0
        if (main := streams.best("audio")) is None:
            raise Undecodable("it has no audio track")
        #: FFmpeg's choice comes first, and is decoded unless `track` has the index of another.
        self.tracks: list[Any] = sorted(streams.audio, key=lambda stream: stream.index != main.index)
        self._stream = main if track is None else streams[track]
        self._origin: float = (self._container.start_time or 0) / av.time_base
        self.stated_seconds: float = (self._container.duration or 0) / av.time_base
        #: The number of the sample that the blocks begin with
        self.first = 0
        head = self._begin()
        if head is None and self._damaged:
            raise Undecodable("none of it can be decoded")
        self.rate: int = head.sample_rate if head else getattr(self._stream.codec_context, "sample_rate", 0)
        if not self.rate:
            raise Undecodable("it has no sample rate")

    def seek(self, seconds: float) -> bool:
        """Returns whether it has come to a known place a little before `seconds`."""
        try:
            offset = (self._origin + seconds - _LEAD_IN_SECONDS) / self._stream.time_base
            self._container.seek(int(offset), stream=self._stream)
        except av.FFmpegError:
            return False
        head = self._begin()
        if head is None or head.time is None or not 0 <= head.time - self._origin <= seconds - _LEAD_IN_SECONDS / 2:
            return False
        self.first = round((head.time - self._origin) * self.rate)
        return True

    def blocks(self) -> Iterator[Samples]:
        """Yields (samples, channels) arrays. Files that were joined may change their rate and channels midway."""
        clock = self._origin + self.first / self.rate
        for (rate, channels), frames in itertools.groupby(self._frames, _form_of):
            resample, held, count = resampler(rate, self.rate, channels), [np.zeros((0, channels), np.float32)], 0
            for frame in frames:
                gap = 0.0 if frame.time is None else frame.time - clock
                clock += frame.samples / rate + (gap if abs(gap) > _GAPS[0] else 0)
                missing = round(gap * rate) if _GAPS[0] < gap < _GAPS[1] else 0
                if missing > _LONG_GAP * rate:
                    self._warn(f"has gaps of over {_LONG_GAP} seconds in its clock, which count as silence")
                for part in itertools.chain(_silence(missing, channels), [_samples_of(frame, channels)]):
                    held.append(part)
                    if (count := count + len(part)) >= BLOCK // 4:
                        yield resample(np.concatenate(held), False)
                        held, count = held[:1], 0
            yield resample(np.ascontiguousarray(np.concatenate(held)), True)

    def _begin(self) -> Any:
        frames = self._decoded()
        head = list(itertools.islice(frames, 1))
        self._frames = itertools.chain(head, frames)
        return head[0] if head else None

    def _decoded(self) -> Iterator[Any]:
        for packet in self._container.demux(self._stream):
            try:
                yield from packet.decode()
            except av.FFmpegError:
                # Not only InvalidDataError: the decoders of AAC and AC-3 have codes of their own for damage.
                self._damaged += 1
                self._warn("is damaged in places, which were skipped")

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.append(text)


def _form_of(frame: Any) -> tuple[int, int]:
    return frame.sample_rate, frame.layout.nb_channels


def _silence(count: int, channels: int) -> Iterator[Samples]:
    return (np.zeros((min(BLOCK, count - done), channels), np.float32) for done in range(0, count, BLOCK))


def _samples_of(frame: Any, channels: int) -> Samples:
    if frame.format.name.startswith("s64"):
        raise Undecodable("PyAV cannot convert its 64-bit integer samples")
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(-1, channels)
    samples: Samples = np.ascontiguousarray(values, np.float32)
    if values.dtype.kind == "f":
        return samples
    samples *= 2.0 ** (1 - 8 * values.itemsize)
    return samples - 1 if values.dtype.kind == "u" else samples
