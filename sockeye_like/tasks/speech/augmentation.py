"""Random changes to (rows, frames, bins) features. They draw from torch's CPU generator, which the trainer seeds.

Lengths, speeds and draws stay on the CPU, wherever the features are, so that the host never waits for a GPU.
"""

import torch
from torch import Tensor

from sockeye_like.data.audio.filterbank import mel, mel_edges
from sockeye_like.nn.front_end import frames_at
from sockeye_like.runtime import cuda


def at_speeds(features: Tensor, lengths: Tensor, speeds: Tensor, sample_rate: int | None) -> tuple[Tensor, Tensor]:
    """The filterbanks of each recording played at its speed, which shortens time and raises every frequency.

    They are interpolated from the stored ones, so that the audio need not be read again. Features of an unknown
    kind, which have no `sample_rate`, change only in time.
    """
    new_lengths = (lengths / speeds).round().long().clamp(min=1)
    places = torch.arange(int(new_lengths.max())) * speeds[:, None]
    features = _between(features, places, lengths)
    if sample_rate is None:
        return features, new_lengths
    centres = mel_edges(sample_rate, features.size(2))[1:-1]
    hertz = 700 * torch.from_numpy(centres / 1127).expm1().numpy()
    places = torch.from_numpy((mel(hertz / speeds.numpy()[:, None]) - centres[0]) / (centres[1] - centres[0]))
    places = places.to(features.dtype)
    return _between(features.mT, places, torch.full_like(lengths, features.size(2))).mT, new_lengths


def _between(values: Tensor, places: Tensor, lengths: Tensor) -> Tensor:
    places, lengths = cuda.send(places, values.device), cuda.send(lengths, values.device)
    below = places.floor().long()
    return frames_at(values, below, lengths).lerp(frames_at(values, below + 1, lengths), (places - below)[:, :, None])


def masked(features: Tensor, axis: int, extents: Tensor, count: int, share: float) -> Tensor:
    """SpecAugment: zeros in `count` spans of each row, each up to a `share` of the row's extent along `axis`."""
    width_draws, start_draws = torch.rand(2, len(features), count, 1)
    extents = extents[:, None, None]
    widths = (width_draws * ((extents * share).floor() + 1)).floor()
    starts = (start_draws * (extents - widths + 1)).floor()
    places = torch.arange(features.size(axis))
    hidden = ((places >= starts) & (places < starts + widths)).any(1)
    return features.masked_fill(cuda.send(hidden, features.device).unsqueeze(3 - axis), 0)
