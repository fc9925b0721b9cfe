"""Neural vocabulary selection (Domhan et al., 2022): from the encoder's states, which tokens the output will have."""

import torch
from torch import Tensor, nn


class VocabularySelection(nn.Module):
    def __init__(self, kind: str, size: int, vocabulary_size: int) -> None:
        """`kind` is logit_max, for each token's largest logit over the source, or eos, for its logit at the end."""
        super().__init__()
        self.kind = kind
        self.trains_encoder = True
        self.projection = nn.Linear(size, vocabulary_size)

    def forward(self, states: Tensor, padding_bias: Tensor) -> Tensor:
        """Logits, (rows, vocabulary)."""
        states, is_real = states if self.trains_encoder else states.detach(), padding_bias[:, 0, 0, :, None] == 0
        if self.kind == "eos":
            is_last = is_real.cumsum(1) == is_real.sum(1, keepdim=True)
            logits: Tensor = self.projection((states * (is_last & is_real)).sum(1))
            return logits
        # Padding repeats the first position, which leaves each maximum as it is.
        return torch.max(self.projection(states.where(is_real, states[:, :1])), 1).values
