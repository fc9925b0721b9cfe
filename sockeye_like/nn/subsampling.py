"""Convolutions that each halve the frames, rounding up, and a projection to the encoder's width."""

import torch
from torch import Tensor, nn

from sockeye_like.nn.front_end import is_real
from sockeye_like.nn.products import linear


class Subsampling(nn.Module):
    def __init__(self, input_size: int, factor: int, channels: int, size: int) -> None:
        super().__init__()
        self.convolutions, depth = nn.Sequential(), 1
        for _ in range(factor.bit_length() - 1):
            self.convolutions.append(nn.Conv2d(depth, channels, 3, stride=2, padding=1))
            depth, input_size = channels, (input_size + 1) // 2
        self.projection = nn.Linear(depth * input_size, size)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Padding must be zeros. It is zeroed again after each layer, so that a row ends as it would alone."""
        # Channels come last in memory, which is the layout of the fast kernels and of the projection.
        image = features.unsqueeze(3)
        for convolution in self.convolutions:
            image = convolution(image.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            lengths = torch.div(lengths + 1, 2, rounding_mode="floor")
            image = (image * is_real(lengths, image.size(1))[:, :, None, None].to(image.dtype)).relu_()
        return linear(self.projection, image.flatten(2)), lengths
