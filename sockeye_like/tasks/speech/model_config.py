"""The ``config`` file of a speech model."""

from dataclasses import dataclass
from pathlib import Path

from sockeye_like.config.model_file import config_bytes, reading_config
from sockeye_like.config.options import plain_values
from sockeye_like.config.reading import config_from
from sockeye_like.config.speech import RecognizerOptions
from sockeye_like.data.speech.filterbank import FRAMES_A_SECOND, WINDOW_MILLISECONDS, hop_of
from sockeye_like.models.recognizers import RecognizerShape


@dataclass(frozen=True)
class SpeechConfig:
    shape: RecognizerShape
    #: None for a model of stored features
    sample_rate: int | None
    unit_kind: str
    #: Of the training recordings
    longest_seconds: float

    @property
    def seconds_a_step(self) -> float:
        """From one encoder frame to the next."""
        rate = self.sample_rate or FRAMES_A_SECOND
        return self.shape.options.frames_in_one * hop_of(rate) / rate

    @property
    def latency(self) -> float:
        """The seconds of audio that a chunk's first sample waits for."""
        options = self.shape.options
        frames = options.chunk_frames + options.chunk_right_context - 1
        return frames * self.seconds_a_step / options.frames_in_one + WINDOW_MILLISECONDS / 1000

    def to_yaml(self) -> bytes:
        content = {
            "sample_rate": self.sample_rate,
            "num_mel_bins": self.shape.bins,
            "units": self.unit_kind,
            "classes": self.shape.classes,
            "positions": list(self.shape.positions),
            "longest_seconds": self.longest_seconds,
            "model": plain_values(self.shape.options, RecognizerOptions),
        }
        return config_bytes("speech", content)

    @classmethod
    def read(cls, folder: Path) -> "SpeechConfig":
        with reading_config(folder, "transcribe") as (content, path):
            frames, labels = map(int, content["positions"])
            options = config_from(RecognizerOptions, content["model"], str(path))
            shape = RecognizerShape(options, int(content["num_mel_bins"]), int(content["classes"]), (frames, labels))
            if content["units"] not in ("char", "word", "subword"):
                raise ValueError(content["units"])
            rate = None if content["sample_rate"] is None else int(content["sample_rate"])
            return cls(shape, rate, content["units"], float(content["longest_seconds"]))
