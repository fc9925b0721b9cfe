"""transformers' Whisper, with an encoder that takes any number of frames up to its window."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from sockeye_like.core.errors import UserError
from sockeye_like.families.hf.assets import place_of, read_generation, read_tokenizer
from sockeye_like.families.hf.module import AfterEncoder, HfModule
from sockeye_like.families.hf.speech import HfSpeechAssets, read_config_and_extractor
from sockeye_like.families.text.model import beside_steps
from sockeye_like.nn.fast_paths import copy_for_decoding
from sockeye_like.storage.model_dir import ModelDir


class WhisperModel(HfModule):
    model: Any

    def __init__(self, network: Any) -> None:
        super().__init__(network, network.proj_out)
        self.model.encoder.embed_positions.requires_grad_(False)
        self.eval()

    def forward(self, features: Tensor, ids: Tensor) -> tuple[Tensor]:
        return (self.decode(ids, encoder_hidden_states=self.encode(features))[0],)

    def encode(self, features: Tensor) -> Tensor:
        """Encodes (rows, bins, frames) of any length. transformers' forward pass insists on a full window."""
        encoder, gelu = self.model.encoder, nn.functional.gelu
        with self._computing(features):
            states = gelu(encoder.conv2(gelu(encoder.conv1(features)))).mT
            states = states + encoder.embed_positions.weight[: states.size(1)]
            states = nn.functional.dropout(states, encoder.dropout, self.training)
            for layer in encoder.layers:
                if not (self.training and encoder.layerdrop and torch.rand(()) < encoder.layerdrop):
                    states = layer(states, None)
            return torch.as_tensor(encoder.layer_norm(states))

    def decode(self, ids: Tensor, use_cache: bool = False, **inputs: Any) -> tuple[Tensor, Any]:
        with self._computing(ids):
            outputs = self.model.decoder(input_ids=ids, use_cache=use_cache, **inputs)
        return self._for_output(outputs.last_hidden_state), outputs.get("cache")

    def start_decoding(self, memory: Tensor) -> AfterEncoder:
        return AfterEncoder(self, memory, None)

    def trained_and_decoded_states(self) -> list[tuple[Tensor, Tensor]]:
        """An example in both ways, to check a modified model by."""
        features, ids = torch.randn(2, self.model.config.num_mel_bins, 32), torch.randint(3, 9, (2, 4))
        copy = copy_for_decoding(self)
        return [beside_steps(self(features, ids)[0], copy.start_decoding(copy.encode(features)), ids)]

    def attend(self, ids: Tensor, memory: Tensor, frames: int, heads: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """For one row: its hidden states, and the (heads, tokens, frames) attention to the memory's first frames.

        `heads` are pairs of a layer and a head. The fused kernel keeps no weights, so they are worked out again.
        """
        copy, seen = copy_for_decoding(self), dict[tuple[int, str], Tensor]()

        def recording(key: tuple[int, str], projection: Any, size: int) -> Any:
            def project(states: Tensor) -> Tensor:
                projected: Tensor = projection(states)
                seen[key] = projected[0].unflatten(1, (-1, size))
                return projected

            return project

        for number, layer in enumerate(copy.model.decoder.layers):
            attention = layer.encoder_attn
            for name in ("q_proj", "k_proj"):
                vars(attention)[name] = recording((number, name), getattr(attention, name), attention.head_dim)
        hidden, _ = copy.decode(ids[None], encoder_hidden_states=memory[None])
        scores = [seen[number, "q_proj"][:, head] @ seen[number, "k_proj"][:frames, head].T for number, head in heads]
        return hidden[0], (torch.stack(scores) * attention.scaling).softmax(2)


@dataclass(frozen=True)
class WhisperAssets(HfSpeechAssets):
    @classmethod
    def read(cls, source: ModelDir) -> "WhisperAssets":
        folder, name = place_of(source)
        config, extractor = read_config_and_extractor(folder, name)
        return cls(name, config, read_generation(folder, name, config), read_tokenizer(folder, name), extractor)

    @property
    def stated_languages(self) -> list[str]:
        """The one that its generation settings name, if any. They spell it as de, <|de|> or german."""
        name = str(getattr(self.generation, "language", None) or "").strip("<|>").lower()
        return [TO_LANGUAGE_CODE.get(name, name)] if name else []

    @property
    def stated_target(self) -> str | None:
        return "en" if getattr(self.generation, "task", None) == "translate" else None

    def check_translates(self, spoken: Sequence[str], target: str) -> None:
        """For a model that has not been tuned to translate."""
        if list(spoken) == [target]:
            return
        if target != "en":
            raise UserError(f"Whisper translates only into English. Tune it with --target-lang {target}.")
        if self.config.decoder_layers < self.config.encoder_layers:
            raise UserError(
                f"{self.name} has a pruned decoder, as the turbo and the distilled models do. They were not trained to "
                "translate, and would write the spoken language. Use a whole Whisper, or tune it with --target-lang en."
            )

    @property
    def alignment_heads(self) -> Sequence[Sequence[int]]:
        """The attention heads that follow the sound. Where they are unknown, all those of the decoder's upper half."""
        layers, heads = self.config.decoder_layers, self.config.decoder_attention_heads
        stated = getattr(self.generation, "alignment_heads", None) or ()
        named = [pair for pair in stated if pair[0] < layers and pair[1] < heads]
        return named or list(itertools.product(range(layers // 2, layers), range(heads)))

    def log_mel(self, sounds: Sequence[NDArray[Any]], samples: int) -> Tensor:
        """The (rows, bins, frames) features, with each sound padded to so many `samples`."""
        with torch.autocast("cpu", enabled=False):
            return torch.as_tensor(self._extract(sounds, samples, truncation=True)["input_features"])

    def _save(self, folder: Path) -> None:
        self.extractor.save_pretrained(folder)
        super()._save(folder)

    def _classes(self) -> tuple[Any, Any]:
        return transformers.AutoModelForSpeechSeq2Seq, transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
