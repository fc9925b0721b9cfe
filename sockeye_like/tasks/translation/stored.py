"""A model folder, ours or Sockeye's, in memory. The folder is only read."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import torch

from sockeye_like.data.codec import Codec
from sockeye_like.errors import UserError
from sockeye_like.models.encoder_decoder import EncoderDecoder
from sockeye_like.models.sockeye_weights import in_our_layout
from sockeye_like.tasks.translation.model_config import ModelConfig
from sockeye_like.weight_files import BEST_NAME, Weights, belonging_to_the_config, load_weights, params_name


@dataclass(frozen=True)
class StoredModel:
    #: In float32, on the CPU, in evaluation mode
    model: EncoderDecoder
    config: ModelConfig
    codec: Codec
    #: The number type of the weight file
    saved_as: str

    @classmethod
    def read(cls, folder: Path, checkpoint: int | None = None, clamp: bool = False) -> "StoredModel":
        config = ModelConfig.read(folder)
        codec, shape = config.read_codec(folder), config.shape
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
        return cls(model, config, codec, str(weights["output.weight"].dtype).removeprefix("torch."))


def _check_ties(model: EncoderDecoder, weights: Weights, path: Path) -> None:
    """Loading lets the last of several tied tensors win without a word."""
    for name in weights.keys() & {"source_embedding.weight", "target_embedding.weight"}:
        if not torch.allclose(model.get_parameter(name), weights[name].float(), rtol=0, atol=0, equal_nan=True):
            raise UserError(f"The config ties {name} to another matrix, but in {path} the two differ.")
