"""Random changes to (rows, frames, bins) features. They take a row of uniform draws for each recording.

Lengths, tempos and draws stay on the CPU, wherever the features are, so that the host never waits for a GPU.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from sockeye_like.audio.features import FRAMES_A_SECOND, emphasis, filterbank, mel, mel_centers, mel_edges
from sockeye_like.audio.sound import Samples
from sockeye_like.data.audio.conditions import Conditions, excerpt
from sockeye_like.data.audio.options import ConditionOptions
from sockeye_like.device import cuda
from sockeye_like.nn.front_end import frames_at, is_real


class FeatureConditions:
    """Acoustic conditions, worked out on the energies of log mel filterbanks.

    Energies add up and are scaled much as the sound's would be, so the audio need not be read again.
    """

    def __init__(self, options: ConditionOptions, noises: Sequence[Samples], rate: int, bins: int) -> None:
        self._options, self._hertz = options, mel_centers(rate, bins)
        #: From a frame's energies to that of its samples
        self._weights = torch.from_numpy(1 / emphasis(rate, bins)).float()
        self._noises = [np.exp(filterbank(clip, rate, bins), dtype=np.float32) for clip in noises]

    def __call__(self, features: Tensor, lengths: Tensor, draws: Tensor) -> Tensor:
        return self.applied(features, lengths, [Conditions.draw(self._options, row) for row in draws.tolist()])

    def applied(self, features: Tensor, lengths: Tensor, drawn: Sequence[Conditions]) -> Tensor:
        def sent(rows: Sequence[object]) -> Tensor:
            return cuda.send(torch.from_numpy(np.array(rows, np.float32)), features.device)

        energies = features.exp()
        if any(conditions.echo_ratio for conditions in drawn):
            rooms = sent([conditions.room(FRAMES_A_SECOND)[::-1] for conditions in drawn])
            earlier = nn.functional.pad(energies.permute(2, 0, 1), (rooms.size(1) - 1, 0))
            energies = nn.functional.conv1d(earlier, rooms[:, None], groups=len(drawn)).permute(1, 2, 0)
        if any(conditions.noise_ratio for conditions in drawn):
            noise = sent([excerpt(self._noises, conditions.noise_place, features.size(1)) for conditions in drawn])
            weights = cuda.send(is_real(lengths, features.size(1))[:, :, None] * self._weights, features.device)
            speech, added = ((part * weights).sum((1, 2)) for part in (energies, noise))
            energies = (
                energies
                + noise * (sent([conditions.noise_ratio for conditions in drawn]) * speech / added)[:, None, None]
            )
        energies = energies * sent([conditions.line(self._hertz) for conditions in drawn])[:, None]
        return energies.clamp(min=torch.finfo(torch.float32).eps).log().contiguous()


def at_tempos(features: Tensor, lengths: Tensor, tempos: Tensor) -> tuple[Tensor, Tensor]:
    """Each recording spoken so many times as fast. Frames are interpolated, so that no audio is read again."""
    new_lengths = (lengths / tempos).round().long().clamp(min=1)
    return _between(features, torch.arange(int(new_lengths.max())) * tempos[:, None], lengths), new_lengths


def at_pitches(features: Tensor, pitches: Tensor, sample_rate: int) -> Tensor:
    """Each recording with all its frequencies so many times as high, as a shorter vocal tract makes them."""
    bins = features.size(2)
    first, second = mel_edges(sample_rate, bins)[1:3]
    mels = mel(mel_centers(sample_rate, bins) / pitches.numpy()[:, None])
    places = torch.from_numpy((mels - first) / (second - first)).to(features.dtype)
    return _between(features.mT, places, torch.full((len(features),), bins)).mT


def _between(values: Tensor, places: Tensor, lengths: Tensor) -> Tensor:
    places, lengths = cuda.send(places, values.device), cuda.send(lengths, values.device)
    below = places.floor().long()
    return frames_at(values, below, lengths).lerp(frames_at(values, below + 1, lengths), (places - below)[:, :, None])


def masked(features: Tensor, axis: int, extents: Tensor, draws: Tensor, share: float) -> Tensor:
    """SpecAugment: zeros in a span for every two `draws` of a row, each up to a `share` of its extent along `axis`."""
    width_draws, start_draws = draws[:, 0::2, None], draws[:, 1::2, None]
    extents = extents[:, None, None]
    widths = (width_draws * ((extents * share).floor() + 1)).floor()
    starts = (start_draws * (extents - widths + 1)).floor()
    places = torch.arange(features.size(axis))
    hidden = ((places >= starts) & (places < starts + widths)).any(1)
    return features.masked_fill(cuda.send(hidden, features.device).unsqueeze(3 - axis), 0)
