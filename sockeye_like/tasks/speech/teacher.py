"""The frozen whole-utterance model that a chunked one learns to match."""

from pathlib import Path

import torch
from torch import Tensor

from sockeye_like.core.errors import UserError
from sockeye_like.models.recognizers import upper_half
from sockeye_like.runtime.weight_files import digest_of_weights
from sockeye_like.tasks.speech.model_folder import SpeechConfig, SpeechModel


class Teacher:
    def __init__(self, folder: str) -> None:
        self._folder, self._model = folder, SpeechModel.read(Path(folder))

    @property
    def digest(self) -> str:
        return digest_of_weights(self._model.network.state_dict())

    def check_fits(self, student: SpeechConfig) -> None:
        theirs, ours = _what_must_match(self._model.config), _what_must_match(student)
        problems = [
            f"{name} is {theirs[name]} there and {own} here" for name, own in ours.items() if theirs[name] != own
        ]
        if self._model.config.shape.options.chunk_frames:
            problems.append("it was trained on chunks itself")
        if problems:
            raise UserError(f"--teacher-model {self._folder} does not fit: {'; '.join(problems)}.")

    @torch.no_grad()
    def upper_layers(self, features: Tensor, lengths: Tensor, kept: Tensor) -> list[Tensor]:
        """`features` are not normalized yet, and `kept` is 0 where SpecAugment hides them."""
        network = self._model.network.to(features.device)
        seen = network.front_end.normalized(features, lengths) * kept
        return upper_half(network.encode_layers(*network.arranged(seen, lengths))[0])


def _what_must_match(config: SpeechConfig) -> dict[str, int | None]:
    options = config.shape.options
    return {
        "the sample rate": config.sample_rate,
        "the size of a frame": config.shape.bins,
        "--subsampling times --stack-frames": options.frames_in_one,
        "the encoder's depth": options.model.num_layers[0],
        "the encoder's width": options.model.transformer_model_size[0],
    }
