"""From filterbanks to an encoder's input. Features are (rows, frames, bins), and each row has its own length."""

import torch
from torch import Tensor, nn

from sockeye_like.device import cuda

#: A channel that hardly varies, such as one above a recording's bandwidth, must not have its noise blown up.
_LEAST_DEVIATION = 0.5
_DELTA_WINDOW = 2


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

    def normalized(self, features: Tensor, lengths: Tensor) -> Tensor:
        mean = self.mean
        if self._normalization == "utterance":
            real = is_real(lengths, features.size(1))[:, :, None]
            mean = (features * real).sum(1, keepdim=True) / lengths[:, None, None]
        elif self._normalization == "level":
            # The mean energy is that of the speech, however much silence or noise lies around it.
            energies = features.logsumexp(2).masked_fill(~is_real(lengths, features.size(1)), -torch.inf)
            usual = (self.mean + self.deviation).logsumexp(0)
            mean = mean + (energies.logsumexp(1) - lengths.log() - usual)[:, None, None]
        return (features - mean) / self.deviation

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
        return self.projection(image.flatten(2)), lengths
