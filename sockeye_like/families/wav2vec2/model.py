"""wav2vec2 and its relatives, which take samples and give CTC's posteriors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn

from sockeye_like.core.errors import UserError
from sockeye_like.families.hf.assets import place_of, read_tokenizer
from sockeye_like.families.hf.module import HfModule
from sockeye_like.families.hf.quirks import quirks_of
from sockeye_like.families.hf.speech import HfSpeechAssets, read_config_and_extractor
from sockeye_like.storage.model_dir import ModelDir

#: The ids of the special symbols in native vocabularies
SYMBOL_IDS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
#: A logit or a log-probability that is never chosen
NEVER = -30.0
_MASK_EMBEDDING = "masked_spec_embed"


class CtcModel(HfModule):
    def __init__(self, network: Any) -> None:
        # The convolutions are never tuned: that costs a third of the time and gains nothing.
        network.freeze_feature_encoder()
        super().__init__(network, network.lm_head)
        config, self._encoder = network.config, network.base_model_prefix
        #: The samples from one frame to the next, and those that one frame sees
        self.stride: int = math.prod(config.conv_stride)
        widths = ((size - 1) * math.prod(config.conv_stride[:layer]) for layer, size in enumerate(config.conv_kernel))
        self._width: int = 1 + sum(widths)
        self.least_samples_to_mask: int = self.samples_for(config.mask_time_length + 1)
        # A batch may also go without masks, and so without their embedding.
        self.drops_layers = True
        self.eval()

    def forward(self, samples: Tensor, is_real: Tensor | None = None) -> tuple[Tensor]:
        with self._computing(samples):
            hidden = self.get_submodule(self._encoder)(samples, attention_mask=is_real).last_hidden_state
        return (self.get_submodule("dropout")(hidden),)

    def logits(self, hidden: Tensor) -> Tensor:
        return torch.as_tensor(self.output(hidden.to(self.output.weight.dtype)))

    def steps_in(self, samples: int) -> int:
        return max(0, (samples - self._width) // self.stride + 1)

    def samples_for(self, steps: Any) -> Any:
        return (steps - 1) * self.stride + self._width


@torch.no_grad()
def replace_output_layer(network: Any, rows: Mapping[str, int], tokens: Sequence[str]) -> None:
    """Gives the output layer a row for each of `tokens`, of which the first is the blank. `rows` tells the old ones.

    A new letter starts as its other case if there is one, and else as the mean. Without old rows, all start at zero.
    """
    old = torch.cat((network.lm_head.weight, network.lm_head.bias[:, None]), 1).float()
    new = old.new_zeros(len(tokens), old.size(1))
    letters = [row for token, row in rows.items() if len(token) == 1]
    for place, token in enumerate(tokens if letters else ()):
        if (row := rows.get(token, rows.get(token.swapcase()))) is not None:
            new[place] = old[row]
        elif len(token) == 1:
            new[place] = old[letters].mean(0)
        else:
            new[place, -1] = NEVER
    network.lm_head.weight, network.lm_head.bias = nn.Parameter(new[:, :-1].clone()), nn.Parameter(new[:, -1].clone())
    network.lm_head.out_features = len(tokens)
    network.config.update({"vocab_size": len(tokens), **SYMBOL_IDS})


@dataclass(frozen=True)
class Wav2Vec2Assets(HfSpeechAssets):
    """`generation` is None. So is `tokenizer`, unless it is a published model that has an alphabet."""

    @classmethod
    def read(cls, source: ModelDir) -> "Wav2Vec2Assets":
        folder, name = place_of(source)
        config, extractor = read_config_and_extractor(folder, name)
        if getattr(config, "add_adapter", False) or getattr(config, "adapter_attn_dim", None):
            raise UserError(f"{name} has adapter layers, as MMS has for each language, and these are not supported.")
        has_alphabet = source.is_published and (config.architectures or [""])[0].endswith("ForCTC")
        tokenizer = read_tokenizer(folder, name) if has_alphabet else None
        if tokenizer is not None and type(tokenizer) is not transformers.Wav2Vec2CTCTokenizer:
            raise UserError(f"{name} has a {type(tokenizer).__name__}. Only an alphabet of characters is supported.")
        return cls(name, config, None, tokenizer, extractor)

    @property
    def takes_mask(self) -> bool:
        """Whether it takes an attention mask. Models whose first layer is normalized over time do not."""
        return bool(self.extractor.return_attention_mask)

    @property
    def ignores_padding(self) -> bool:
        """Whether padding leaves its output unchanged. The mask does not reach a group norm."""
        has_group_norm = getattr(self.config, "feat_extract_norm", None) == "group"
        return self.takes_mask and not has_group_norm and not quirks_of(self.config).sees_padding

    def normalized_samples(self, sounds: Sequence[NDArray[Any]], least: int) -> tuple[Tensor, Tensor]:
        """Returns (rows, samples) that are at least `least` wide, and which of them are not padding."""
        batch = self._extract(sounds, max(least, *map(len, sounds)), return_attention_mask=True)
        return batch["input_values"], batch["attention_mask"].bool()

    def _complete(self, network: Any, missing: Sequence[str]) -> list[str]:
        """Many published models lack the embedding of a masked frame, and those without an alphabet its layer."""
        for name in missing:
            if name.endswith(_MASK_EMBEDDING):
                network.get_parameter(name).detach().zero_()
        has_alphabet = self.tokenizer is not None
        needed = (name for name in missing if has_alphabet or not name.startswith("lm_head."))
        return [name for name in needed if not name.endswith(_MASK_EMBEDDING)]

    def _save(self, folder: Path) -> None:
        self.extractor.save_pretrained(folder)
        self.config.save_pretrained(folder)

    def _classes(self) -> tuple[Any, Any]:
        return transformers.AutoModelForCTC, transformers.MODEL_FOR_CTC_MAPPING
