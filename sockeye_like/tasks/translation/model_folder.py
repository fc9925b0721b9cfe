"""The folder of a text model, ours or Sockeye's: its ``config`` file, and the whole model in memory."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import torch

from sockeye_like.config.model import ModelOptions
from sockeye_like.config.model_file import config_bytes, reading_config
from sockeye_like.config.options import plain_values
from sockeye_like.config.reading import settings_from
from sockeye_like.core.errors import UserError
from sockeye_like.data.text.tokenizers import Tokenizers
from sockeye_like.models.convert.sockeye import in_our_layout
from sockeye_like.models.encoder_decoder import EncoderDecoder, ModelShape
from sockeye_like.nn.embedding import Factor
from sockeye_like.runtime.weight_files import BEST_NAME, Weights, belonging_to_the_config, load_weights, params_name
from sockeye_like.tasks.table import task_of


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
            "model": plain_values(self.shape.options),
        }
        return config_bytes("translation" if self.shape.has_source else "lm", content)

    @classmethod
    def read(cls, folder: Path) -> "ModelConfig":
        task_of(folder, "translate")
        with reading_config(folder) as (content, path):
            source_size, target_size = map(int, content["vocabulary_sizes"])
            source_length, target_length = map(int, content["max_seq_len"])
            shape = ModelShape(
                settings_from(ModelOptions, content["model"], str(path)),
                (source_size, target_size),
                (source_length, target_length),
                [[Factor(**one) for one in side] for side in content.get("factors", ((), ()))],
                list(map(str, content.get("tags", ()))),
            )
            ratio = float(content["length_ratio"]["mean"]), float(content["length_ratio"]["std"])
            return cls(shape, bool(content["raw_text"]), ratio, content.get("language_tag"))

    def read_tokenizers(self, folder: Path) -> Tokenizers:
        shape = self.shape
        tokenizers = Tokenizers.read(folder, self.raw_text, list(map(len, shape.factors)))
        sides = zip(shape.vocabulary_sizes, shape.factors, strict=True)
        sizes = [[words, *(one.vocabulary_size for one in factors)] for words, factors in sides]
        if [list(map(len, side)) for side in tokenizers.vocabularies] != sizes:
            raise UserError(f"The vocabularies in {folder} do not have the sizes that its config states.")
        return tokenizers


@dataclass(frozen=True)
class StoredModel:
    #: In float32, on the CPU, in evaluation mode
    model: EncoderDecoder
    config: ModelConfig
    tokenizers: Tokenizers
    #: The number type of the weight file
    saved_as: str

    @classmethod
    def read(cls, folder: Path, checkpoint: int | None = None, clamp: bool = False) -> "StoredModel":
        config = ModelConfig.read(folder)
        tokenizers = config.read_tokenizers(folder)
        shape = dataclasses.replace(config.shape, pad_id=tokenizers.source.special.pad)
        if clamp:
            shape = dataclasses.replace(shape, options=dataclasses.replace(shape.options, clamp_to_dtype=True))
        # Building a model draws its first weights; the caller's random stream is left alone.
        with torch.random.fork_rng(devices=[]):
            model = EncoderDecoder(shape).eval()
        path = folder / (BEST_NAME if checkpoint is None else params_name(checkpoint))
        weights = in_our_layout(load_weights(path), shape.options, model.state_dict().keys(), path)
        with belonging_to_the_config(path):
            model.load_state_dict(weights)
        _check_ties(model, weights, path)
        return cls(model, config, tokenizers, str(weights["output.weight"].dtype).removeprefix("torch."))


def _check_ties(model: EncoderDecoder, weights: Weights, path: Path) -> None:
    """Loading lets the last of several tied tensors win without a word."""
    for name in weights.keys() & {"source_embedding.weight", "target_embedding.weight"}:
        if not torch.allclose(model.get_parameter(name), weights[name].float(), rtol=0, atol=0, equal_nan=True):
            raise UserError(f"The config ties {name} to another matrix, but in {path} the two differ.")
