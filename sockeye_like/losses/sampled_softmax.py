"""The classes of a sampled softmax (Jean et al., 2015): a batch's labels, and others that stand for all the rest."""

import torch
from torch import Tensor

#: Added to each class's frequency, since one that never occurs must still be pushed down
_PSEUDO_COUNT = 0.3


class ClassSampler:
    def __init__(self, frequencies: Tensor, samples: int) -> None:
        """A class's square of probability grows with its frequency, so drawing by the root of that varies least."""
        self._weights, self._samples = (frequencies.float() + _PSEUDO_COUNT).sqrt(), samples

    def draw(self, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The classes, the labels' places among them, and how many classes each stands for.

        This is priority sampling (Duffield et al., 2007), which draws without replacement.
        """
        weights = self._weights = self._weights.to(labels.device)
        present, places = labels.unique(return_inverse=True)
        others = len(weights) - len(present)
        priorities = (weights / (1 - torch.rand_like(weights))).index_fill_(0, present, 0)
        highest, drawn = priorities.topk(min(self._samples, others) + 1)
        counts = (highest[-1] / weights[drawn[:-1]]).clamp(min=1)
        # Label smoothing needs them to add up to the vocabulary.
        counts = torch.cat((weights.new_ones(len(present)), counts * (others / counts.sum())))
        return torch.cat((present, drawn[:-1])), places, counts
