"""transformers' wav2vec2 and its relatives, which take samples and have one output layer for CTC."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sockeye_like.models.pretrained.module import PretrainedModule

#: As our vocabularies have them
SYMBOL_IDS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
#: A logit or a log-probability that is never chosen
NEVER = -30.0


class CtcModel(PretrainedModule):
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
