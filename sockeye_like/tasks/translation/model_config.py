"""The ``config`` file of a model folder: all that decoding needs beside the weights and the vocabularies."""

from dataclasses import dataclass
from pathlib import Path

from sockeye_like.config.model import ModelOptions
from sockeye_like.config.options import plain_values
from sockeye_like.config.reading import config_from
from sockeye_like.models.encoder_decoder import ModelShape
from sockeye_like.tasks.config_file import config_bytes, reading_config
from sockeye_like.tasks.translation.sockeye_config import read_sockeye_config


@dataclass(frozen=True)
class ModelConfig:
    shape: ModelShape
    #: Whether a subword model lies in the folder
    raw_text: bool
    #: Mean and standard deviation of target length over source length in the training data
    length_ratio: tuple[float, float]
    #: Whether the folder, and so the layout of its weight files, is Sockeye's
    by_sockeye: bool = False

    def to_yaml(self) -> bytes:
        content = {
            "raw_text": self.raw_text,
            "vocabulary_sizes": list(self.shape.vocabulary_sizes),
            "max_seq_len": list(self.shape.max_lengths),
            "length_ratio": {"mean": self.length_ratio[0], "std": self.length_ratio[1]},
            "model": plain_values(self.shape.options, ModelOptions),
        }
        return config_bytes("translation", content)

    @classmethod
    def read(cls, folder: Path) -> "ModelConfig":
        with reading_config(folder, "translation") as (content, path):
            if content.get("by_sockeye"):
                shape, length_ratio = read_sockeye_config(path)
                return cls(shape, False, length_ratio, by_sockeye=True)
            source_size, target_size = map(int, content["vocabulary_sizes"])
            source_length, target_length = map(int, content["max_seq_len"])
            options = config_from(ModelOptions, content["model"], str(path))
            shape = ModelShape(options, (source_size, target_size), (source_length, target_length))
            ratio = content["length_ratio"]
            return cls(shape, bool(content["raw_text"]), (float(ratio["mean"]), float(ratio["std"])))
