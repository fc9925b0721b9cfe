"""A native speech model: its ``config`` file, and the whole model in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sockeye_like.audio.features import FRAMES_A_SECOND, WINDOW_MILLISECONDS, hop_of
from sockeye_like.config.options import plain_values
from sockeye_like.config.reading import settings_from
from sockeye_like.core.errors import UserError
from sockeye_like.families.asr.model import Recognizer, RecognizerShape, build_recognizer
from sockeye_like.families.family import stored_weights
from sockeye_like.families.speech.label_ngram import LabelNgram
from sockeye_like.families.speech.options import RecognizerOptions
from sockeye_like.storage.model_dir import CONFIG_NAME, ModelDir, config_bytes
from sockeye_like.storage.weights import belonging_to_the_config
from sockeye_like.tokenizers.units import Units


@dataclass(frozen=True)
class AsrConfig:
    shape: RecognizerShape
    #: None for a model of stored features
    sample_rate: int | None
    unit_kind: str
    #: The longest training recording
    longest_seconds: float
    #: The spoken languages, where they were named, and the one that it translates into
    source_lang: Sequence[str] = ()
    target_lang: str | None = None

    @property
    def seconds_a_step(self) -> float:
        """The seconds from one encoder frame to the next."""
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
            "source_lang": list(self.source_lang),
            "target_lang": self.target_lang,
            "model": plain_values(self.shape.options),
        }
        return config_bytes("speech", content)

    @classmethod
    def read(cls, source: ModelDir) -> "AsrConfig":
        content, path = source.config, source.folder / CONFIG_NAME
        with source.using_config():
            frames, labels = map(int, content["positions"])
            options = settings_from(RecognizerOptions, content["model"], str(path))
            shape = RecognizerShape(options, int(content["num_mel_bins"]), int(content["classes"]), (frames, labels))
            if content["units"] not in ("char", "word", "subword"):
                raise ValueError(content["units"])
            rate = None if content["sample_rate"] is None else int(content["sample_rate"])
            languages = content["source_lang"], content["target_lang"]
            return cls(shape, rate, content["units"], float(content["longest_seconds"]), *languages)


@dataclass(frozen=True)
class AsrModel:
    config: AsrConfig
    units: Units
    network: Recognizer
    #: Only a CTC-CRF model has one.
    label_ngram: LabelNgram | None

    @classmethod
    def read(cls, source: ModelDir, checkpoint: int | None = None, with_weights: bool = True) -> "AsrModel":
        config = AsrConfig.read(source)
        units = Units.read(source.folder, config.unit_kind)
        if len(units.vocabulary) != config.shape.classes:
            raise UserError(f"The vocabulary in {source.name} does not have the size that its config states.")
        # Building a model draws its first weights; the caller's random stream is left alone.
        with torch.random.fork_rng(devices=[]):
            network = build_recognizer(config.shape).eval()
        if with_weights:
            weights, path = stored_weights(source, checkpoint)
            with belonging_to_the_config(path):
                network.load_state_dict(weights)
        return cls(config, units, network, LabelNgram.read(source.folder) if config.shape.options.is_crf else None)
