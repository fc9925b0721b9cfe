"""From filterbanks to an encoder's input. Features are (rows, frames, bins), and each row has its own length."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from sockeye_like.device import cuda

#: A channel that hardly varies, such as one above a recording's bandwidth, must not have its noise blown up.
_LEAST_DEVIATION = 0.5
_DELTA_WINDOW = 2
#: With torch's first weights, the audio is faint beside what the layers add to it, and CTC takes many epochs to align.
_RELU_GAIN, _PROJECTION_GAIN = 6**0.5, 6

_Layer = TypeVar("_Layer", nn.Linear, nn.Conv2d)


def is_real(lengths: Tensor, frames: int) -> Tensor:
    """(rows, frames): False on padding."""
    return torch.arange(frames, device=lengths.device) < lengths[:, None]


def real_frames(states: Tensor, lengths: Tensor) -> Tensor:
    """(frames, size) from the first rows, without padding. `lengths` are on the CPU, so that no GPU is waited for."""
    places = is_real(lengths, states.size(1)).flatten().nonzero()[:, 0]
    return states.flatten(0, 1).index_select(0, cuda.send(places, states.device))


def frames_at(features: Tensor, places: Tensor, lengths: Tensor) -> Tensor:
    """`places` are (rows or 1, frames). Those outside a row take its nearest frame."""
    inside = torch.minimum(places.clamp(min=0), lengths[:, None] - 1)
    return features.gather(1, inside[:, :, None].expand(-1, -1, features.size(2)))


@torch.no_grad()
def scaled(layer: _Layer, gain: float) -> _Layer:
    """The new layer, with its first weights multiplied by `gain` and its bias at zero."""
    layer.weight.mul_(gain)
    if layer.bias is not None:
        layer.bias.zero_()
    return layer


class FrontEnd(nn.Module):
    """Normalizes features with the training data's statistics, before the forward pass and always in float32."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, bins: int, normalization: str, deltas: int, stack: int) -> None:
        super().__init__()
        self._normalization, self._deltas, self._stack = normalization, deltas, stack
        self.size = bins * (1 + deltas) * stack
        self.register_buffer("mean", torch.zeros(bins))
        self.register_buffer("deviation", torch.ones(bins))

    def adopt(self, mean: list[float], deviation: list[float], deviation_within: list[float]) -> None:
        if self._normalization != "none":
            spread = deviation if self._normalization == "global" else deviation_within
            self.mean.copy_(torch.tensor(mean))
            self.deviation.copy_(torch.tensor(spread).clamp(min=_LEAST_DEVIATION))

    def normalized(self, features: Tensor, real: Tensor) -> Tensor:
        """`real` is (rows, frames). The other frames count for nothing, and come out as zeros."""
        mean, real, counts = self.mean, real[:, :, None], real.sum(1)[:, None, None]
        if self._normalization == "utterance":
            mean = features.where(real, 0).sum(1, keepdim=True) / counts
        elif self._normalization == "level":
            # The mean energy is that of the speech, however much silence or noise lies around it.
            energy = features.where(real, -torch.inf).logsumexp((1, 2), keepdim=True) - counts.log()
            mean = mean + energy - (self.mean + self.deviation).logsumexp(0)
        return ((features - mean) / self.deviation).where(real, 0)

    def expanded(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Add deltas as Kaldi does, zero the padding, and stack the frames. Returns the new lengths too."""
        parts, taps = [features], torch.ones(1, 1, 1)
        slope = torch.arange(-_DELTA_WINDOW, _DELTA_WINDOW + 1.0)
        frames = torch.arange(features.size(1), device=features.device)[None]
        for order in range(1, self._deltas + 1):
            taps = nn.functional.conv_transpose1d(taps, (slope / slope.square().sum()).view(1, 1, -1))
            shifts = enumerate(taps.flatten().tolist(), -order * _DELTA_WINDOW)
            parts.append(torch.stack([tap * frames_at(features, frames + by, lengths) for by, tap in shifts]).sum(0))
        features = torch.cat(parts, 2) * is_real(lengths, features.size(1))[:, :, None]
        features = nn.functional.pad(features, (0, 0, 0, -features.size(1) % self._stack))
        return features.reshape(len(features), -1, self.size), (lengths + self._stack - 1) // self._stack


class Subsampling(nn.Module):
    """Convolutions that each halve the frames, rounding up, and a projection to the encoder's width."""

    def __init__(self, input_size: int, factor: int, channels: int, size: int) -> None:
        super().__init__()
        self.convolutions, depth = nn.Sequential(), 1
        for _ in range(factor.bit_length() - 1):
            self.convolutions.append(scaled(nn.Conv2d(depth, channels, 3, stride=2, padding=1), _RELU_GAIN))
            depth, input_size = channels, (input_size + 1) // 2
        self.projection = nn.Linear(depth * input_size, size)
        # The bias too, or padding would give states near zero, whose gradient in a layer norm is huge.
        for parameter in self.projection.parameters():
            parameter.data *= _PROJECTION_GAIN

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Padding must be zeros. It is zeroed again after each layer, so that a row ends as it would alone."""
        # Channels come last in memory, which is the layout of the fast kernels and of the projection.
        image = features.unsqueeze(3)
        for convolution in self.convolutions:
            image = convolution(image.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            lengths = torch.div(lengths + 1, 2, rounding_mode="floor")
            image = (image * is_real(lengths, image.size(1))[:, :, None, None].to(image.dtype)).relu_()
        return self.projection(image.flatten(2)), lengths
