"""Filterbanks of samples that come in parts. How they are cut makes no difference."""

import numpy as np

from sockeye_like.data.speech.audio import Samples, resampler
from sockeye_like.data.speech.filterbank import Features, filterbank, hop_of


class FeatureStream:
    def __init__(self, rate: int, new_rate: int, bins: int) -> None:
        self._resampled = resampler(rate, new_rate)
        self._rate, self._bins, self._held = new_rate, bins, np.zeros(0, np.float32)

    def after(self, samples: Samples, is_last: bool = False) -> Features:
        held = np.concatenate((self._held, self._resampled(samples, is_last)))
        features = filterbank(held, self._rate, self._bins)
        self._held = held[len(features) * hop_of(self._rate) :]
        return features
