"""Writing a transformers network in CTranslate2's format, through that library's own converters."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from sockeye_like.core.errors import UserError
from sockeye_like.core.extras import import_ctranslate2
from sockeye_like.families.hf.quirks import quirks_of


def write_pretrained_ctranslate2(
    network: Any, tokenizer: Any, tokens: Sequence[Sequence[str]], start: int, end: int, folder: Path, dtype: str
) -> None:
    """`tokens` are those of each side, and `start` and `end` are the decoder's. `folder` must exist."""
    converters, config = import_ctranslate2().converters.transformers, network.config
    if not (default_loader := converters._MODEL_LOADERS.get(type(config).__name__)):
        raise UserError(f"CTranslate2 does not have the architecture {config.model_type}. Use the torch engine.")
    # The converters still read these settings, which transformers has dropped.
    config.normalize_before = quirks_of(config).is_pre_norm
    config.normalize_embedding = quirks_of(config).has_embedding_norm
    loader = converters.BartLoader() if quirks_of(config).converts_as_bart else default_loader
    try:
        with torch.no_grad():
            spec = loader.get_model_spec(network)
    except (NotImplementedError, ValueError, KeyError, AttributeError) as error:
        raise UserError(f"CTranslate2 cannot convert this model: {error}. Use the torch engine.") from error
    loader.set_config(spec.config, network, tokenizer)
    spec.config.bos_token = spec.config.bos_token or tokens[1][start]
    spec.config.eos_token = tokens[1][end]
    spec.config.unk_token = spec.config.unk_token or spec.config.eos_token
    if config.is_encoder_decoder:
        spec.config.decoder_start_token = tokens[1][start]
        spec.register_source_vocabulary(list(tokens[0]))
        spec.register_target_vocabulary(list(tokens[1]))
    else:
        spec.register_vocabulary(list(tokens[1]))
    _save(spec, folder, dtype)


def write_whisper_ctranslate2(network: Any, tokenizer: Any, folder: Path, dtype: str) -> None:
    loader = import_ctranslate2().converters.transformers.WhisperLoader()
    with torch.no_grad():
        spec = loader.get_model_spec(network)
    loader.set_config(spec.config, network, tokenizer)
    loader.set_vocabulary(spec, loader.get_vocabulary(network, tokenizer))
    _save(spec, folder, dtype)


def _save(spec: Any, folder: Path, dtype: str) -> None:
    spec.validate()
    spec.optimize(quantization=dtype)
    spec.save(str(folder))
