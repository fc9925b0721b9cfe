"""The ``config`` file of a text model: all that decoding needs beside the weights and the vocabularies."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from sockeye_like.config.model import ModelOptions
from sockeye_like.config.model_file import config_bytes, reading_config
from sockeye_like.config.options import plain_values
from sockeye_like.config.reading import config_from
from sockeye_like.data.codec import Codec
from sockeye_like.errors import UserError
from sockeye_like.models.encoder_decoder import ModelShape
from sockeye_like.nn.embedding import Factor


@dataclass(frozen=True)
class ModelConfig:
    shape: ModelShape
    #: Whether a subword model lies in the folder
    raw_text: bool
    #: Mean and standard deviation of target length over source length in the training data
    length_ratio: tuple[float, float]
    #: The side whose lines began with a tag in training
    language_tag: str | None = None

    def to_yaml(self) -> bytes:
        content = {
            "raw_text": self.raw_text,
            "vocabulary_sizes": list(self.shape.vocabulary_sizes),
            "max_seq_len": list(self.shape.max_lengths),
            "length_ratio": {"mean": self.length_ratio[0], "std": self.length_ratio[1]},
            "factors": [list(map(dataclasses.asdict, side)) for side in self.shape.factors],
            "language_tag": self.language_tag,
            "tags": list(self.shape.tags),
            "model": plain_values(self.shape.options, ModelOptions),
        }
        return config_bytes("translation" if self.shape.has_source else "lm", content)

    @classmethod
    def read(cls, folder: Path) -> "ModelConfig":
        with reading_config(folder, "translate") as (content, path):
            source_size, target_size = map(int, content["vocabulary_sizes"])
            source_length, target_length = map(int, content["max_seq_len"])
            shape = ModelShape(
                config_from(ModelOptions, content["model"], str(path)),
                (source_size, target_size),
                (source_length, target_length),
                [[Factor(**one) for one in side] for side in content.get("factors", ((), ()))],
                list(map(str, content.get("tags", ()))),
            )
            ratio = float(content["length_ratio"]["mean"]), float(content["length_ratio"]["std"])
            return cls(shape, bool(content["raw_text"]), ratio, content.get("language_tag"))

    def read_codec(self, folder: Path) -> Codec:
        shape = self.shape
        codec = Codec.read(folder, self.raw_text, list(map(len, shape.factors)))
        sides = zip(shape.vocabulary_sizes, shape.factors, strict=True)
        sizes = [[words, *(one.vocabulary_size for one in factors)] for words, factors in sides]
        if [list(map(len, side)) for side in codec.vocabularies] != sizes:
            raise UserError(f"The vocabularies in {folder} do not have the sizes that its config states.")
        return codec
