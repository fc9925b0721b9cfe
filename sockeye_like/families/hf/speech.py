"""All of a pretrained speech model but its weights, and its way from samples to input."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from sockeye_like.core.errors import UserError
from sockeye_like.families.hf.assets import HfAssets, loading, read_config, read_generation, read_tokenizer
from sockeye_like.storage.model_dir import SPEECH_TYPES

_MASK_EMBEDDING = "masked_spec_embed"


@dataclass(frozen=True)
class HfSpeechAssets(HfAssets):
    """Of a CTC model, `generation` is None. So is `tokenizer` where it has no alphabet, or has ours."""

    extractor: Any

    @classmethod
    def read(cls, folder: Path, name: str, is_ours: bool = False) -> "HfSpeechAssets":
        config = read_config(folder, name)
        kind = (config.architectures or [config.model_type])[0]
        if config.model_type not in SPEECH_TYPES or "Classification" in kind or "XVector" in kind:
            raise UserError(
                f"{name} is a {kind}, which does not recognize speech here. These do: {', '.join(SPEECH_TYPES)}."
            )
        if getattr(config, "add_adapter", False) or getattr(config, "adapter_attn_dim", None):
            raise UserError(f"{name} has adapter layers, as MMS has for each language, and these are not supported.")
        if not any((folder / file).is_file() for file in ("preprocessor_config.json", "processor_config.json")):
            raise UserError(f"{name} has no feature extractor. Save it beside the model: processor.save_pretrained().")
        with loading(name):
            extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
        if config.is_encoder_decoder:
            return cls(name, config, read_generation(folder, name, config), read_tokenizer(folder, name), extractor)
        tokenizer = read_tokenizer(folder, name) if kind.endswith("ForCTC") and not is_ours else None
        if tokenizer is not None and type(tokenizer) is not transformers.Wav2Vec2CTCTokenizer:
            raise UserError(f"{name} has a {type(tokenizer).__name__}. Only an alphabet of characters is supported.")
        return cls(name, config, None, tokenizer, extractor)

    @property
    def takes_mask(self) -> bool:
        """The models whose first layer is normalized over time were trained without one."""
        return bool(self.extractor.return_attention_mask)

    @property
    def ignores_padding(self) -> bool:
        """Two architectures have convolutions that the mask does not reach, nor does it reach a group norm."""
        has_group_norm = getattr(self.config, "feat_extract_norm", None) == "group"
        return (
            self.takes_mask
            and not has_group_norm
            and self.config.model_type not in ("wav2vec2-conformer", "data2vec-audio")
        )

    @property
    def alignment_heads(self) -> Sequence[Sequence[int]]:
        """Whisper's that follow the sound. Where they are unknown, all those of the decoder's upper half."""
        layers, heads = self.config.decoder_layers, self.config.decoder_attention_heads
        named = [one for one in getattr(self.generation, "alignment_heads", None) or () if one[0] < layers]
        return named or list(itertools.product(range(layers // 2, layers), range(heads)))

    def log_mel(self, sounds: Sequence[NDArray[Any]], samples: int) -> Tensor:
        """Whisper's (rows, bins, frames), with each sound padded to so many samples."""
        with torch.autocast("cpu", enabled=False):
            return torch.as_tensor(self._extract(sounds, samples, truncation=True)["input_features"])

    def normalized_samples(self, sounds: Sequence[NDArray[Any]], least: int) -> tuple[Tensor, Tensor]:
        """wav2vec2's (rows, samples), at least so wide, and which of them are not padding."""
        batch = self._extract(sounds, max(least, *map(len, sounds)), return_attention_mask=True)
        return batch["input_values"], batch["attention_mask"].bool()

    def _extract(self, sounds: Sequence[NDArray[Any]], samples: int, **more: Any) -> Mapping[str, Tensor]:
        rate = self.extractor.sampling_rate
        return dict(
            self.extractor(
                list(sounds), sampling_rate=rate, padding="max_length", max_length=samples, return_tensors="pt", **more
            )
        )

    def _save(self, folder: Path) -> None:
        self.extractor.save_pretrained(folder)
        if self.config.is_encoder_decoder:
            super()._save(folder)
        else:
            self.config.save_pretrained(folder)

    def _classes(self) -> tuple[Any, Any]:
        if self.config.is_encoder_decoder:
            return transformers.AutoModelForSpeechSeq2Seq, transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
        return transformers.AutoModelForCTC, transformers.MODEL_FOR_CTC_MAPPING

    def _complete(self, network: Any, missing: Sequence[str]) -> list[str]:
        """Many published models lack the embedding of a masked frame, and those without an alphabet its layer."""
        for name in missing:
            if name.endswith(_MASK_EMBEDDING):
                network.get_parameter(name).detach().zero_()
        has_alphabet = self.tokenizer is not None
        needed = (name for name in missing if has_alphabet or not name.startswith("lm_head."))
        return [name for name in needed if not name.endswith(_MASK_EMBEDDING)]
