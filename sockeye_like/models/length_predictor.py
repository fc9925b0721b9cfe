"""From the encoder's states, how long the output will be."""

from torch import Tensor, nn


class LengthPredictor(nn.Module):
    def __init__(self, size: int, layers: int) -> None:
        super().__init__()
        hidden = [module for _ in range(layers - 1) for module in (nn.Linear(size, size), nn.Tanh())]
        self.layers = nn.Sequential(*hidden, nn.Linear(size, 1), nn.Softplus())

    def forward(self, states: Tensor, padding_bias: Tensor) -> Tensor:
        """For each row, the ratio of the target's length to the source's. Both count their end symbols."""
        is_real = padding_bias[:, 0, 0, :, None] == 0
        ratios: Tensor = self.layers((states * is_real).sum(1) / is_real.sum(1))
        return ratios[:, 0]
