"""From model folders and settings to a translator."""

from pathlib import Path

import torch

from sockeye_like.config.decoding import EngineOptions
from sockeye_like.errors import UserError
from sockeye_like.models.number_types import in_number_type
from sockeye_like.tasks.language_model import read_language_model
from sockeye_like.tasks.translation.ctranslate2_engine import CTranslate2Engine
from sockeye_like.tasks.translation.engine import Engine
from sockeye_like.tasks.translation.stored import StoredModel
from sockeye_like.tasks.translation.torch_engine import TorchEngine
from sockeye_like.tasks.translation.translator import Translator


def open_translator(options: EngineOptions, device: torch.device) -> Translator:
    checkpoints = options.checkpoints or [None] * len(options.models)
    members = [
        StoredModel.read(Path(folder), checkpoint, options.clamp_to_dtype)
        for folder, checkpoint in zip(options.models, checkpoints, strict=True)
    ]
    first = members[0]
    for folder, member in zip(options.models[1:], members[1:], strict=True):
        if member.codec.files() != first.codec.files():
            raise UserError(
                f"{folder} and {options.models[0]} have different vocabularies or subwords, so they form no ensemble. "
                "Train its members on the same prepared data."
            )

        if _kind(member) != _kind(first):
            raise UserError(
                f"{folder} and {options.models[0]} differ in task or language tags, so they form no ensemble."
            )

    def dtype(member: StoredModel) -> str:
        # Most CPUs only emulate half precision.
        return options.dtype or (member.saved_as if device.type == "cuda" else "float32")

    engine: Engine
    if options.engine == "ctranslate2":
        engine = CTranslate2Engine(first, dtype(first), device)
    else:
        models = [in_number_type(one.model, dtype(one), device) for one in members]
        fused = None
        if options.lm:
            if first.config.shape.tags:
                raise UserError("--lm cannot join a model whose decoder starts from language tags.")
            fused = (
                in_number_type(read_language_model(options.lm, first.codec.target), dtype(first), device),
                options.lm_weight,
            )
        engine = TorchEngine(models, options.ensemble_mode, fused)
    return Translator(engine, first.codec, [member.config for member in members])


def _kind(member: StoredModel) -> tuple[bool, set[str]]:
    return member.config.shape.has_source, set(member.config.shape.tags)
