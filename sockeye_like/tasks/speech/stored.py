"""Reading a speech model's folder."""

from dataclasses import dataclass
from pathlib import Path

import torch

from sockeye_like.data.speech.label_ngram import LabelNgram
from sockeye_like.data.speech.units import Units
from sockeye_like.errors import UserError
from sockeye_like.models.recognizers import Recognizer, build_recognizer
from sockeye_like.tasks.speech.model_config import SpeechConfig
from sockeye_like.weight_files import BEST_NAME, belonging_to_the_config, load_weights, params_name


@dataclass(frozen=True)
class SpeechModel:
    config: SpeechConfig
    units: Units
    network: Recognizer
    #: Of a CTC-CRF model
    label_ngram: LabelNgram | None

    @classmethod
    def read(cls, folder: Path, checkpoint: int | None = None) -> "SpeechModel":
        config = SpeechConfig.read(folder)
        units = Units.read(folder, config.unit_kind)
        if len(units.vocabulary) != config.shape.classes:
            raise UserError(f"The vocabulary in {folder} does not have the size that its config states.")
        # Building a model draws its first weights; the caller's random stream is left alone.
        with torch.random.fork_rng(devices=[]):
            network = build_recognizer(config.shape).eval()
        path = folder / (BEST_NAME if checkpoint is None else params_name(checkpoint))
        with belonging_to_the_config(path):
            network.load_state_dict(load_weights(path))
        return cls(config, units, network, LabelNgram.read(folder) if config.shape.options.is_crf else None)
