"""The ``config`` file of a model folder: all that decoding needs beside the weights and the vocabularies."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from sockeye_like.config.model import ModelOptions
from sockeye_like.config.options import plain_values
from sockeye_like.config.reading import config_from
from sockeye_like.errors import UserError
from sockeye_like.models.encoder_decoder import ModelShape
from sockeye_like.tasks.translation.sockeye_config import is_sockeyes, read_sockeye_config

FORMAT = 1
CONFIG_NAME = "config"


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
            "format": FORMAT,
            "task": "translation",
            "raw_text": self.raw_text,
            "vocabulary_sizes": list(self.shape.vocabulary_sizes),
            "max_seq_len": list(self.shape.max_lengths),
            "length_ratio": {"mean": self.length_ratio[0], "std": self.length_ratio[1]},
            "model": plain_values(self.shape.options, ModelOptions),
        }
        return yaml.safe_dump(content, sort_keys=False, default_flow_style=None).encode()

    @classmethod
    def read(cls, folder: Path) -> "ModelConfig":
        path = folder / CONFIG_NAME
        if not path.is_file():
            raise UserError(f"{folder} is not a model folder: it has no file '{CONFIG_NAME}'. Give train's --output.")
        try:
            if is_sockeyes(path.read_bytes()):
                shape, length_ratio = read_sockeye_config(path)
                return cls(shape, False, length_ratio, by_sockeye=True)
            content = yaml.safe_load(path.read_bytes())
            if content["format"] > FORMAT:
                raise UserError(
                    f"{path} has format {content['format']}, but this release reads up to {FORMAT}. Upgrade."
                )
            source_size, target_size = map(int, content["vocabulary_sizes"])
            source_length, target_length = map(int, content["max_seq_len"])
            options = config_from(ModelOptions, content["model"], str(path))
            shape = ModelShape(options, (source_size, target_size), (source_length, target_length))
            ratio = content["length_ratio"]
            return cls(shape, bool(content["raw_text"]), (float(ratio["mean"]), float(ratio["std"])))
        except (yaml.YAMLError, KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(f"{path} is damaged ({type(error).__name__}: {error}). Copy it again.") from error
