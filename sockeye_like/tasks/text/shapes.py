"""Padding batches of text to a few fixed shapes, so that each shape needs only one CUDA graph."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sockeye_like.core.protocols import Loss
from sockeye_like.families.text.collators import PackedBatch, Padding, PairBatch, widened

#: Sizes in each doubling. Packed batches hardly differ, so for them fine steps still make few shapes.
_STEPS, _STEPS_IF_PACKED = 4, 16
_LEAST_WIDTH = 8
#: A side that has this share of the other's width gets the same, which halves the number of shapes.
_NEARLY = 0.7


@dataclasses.dataclass(frozen=True)
class TextShapes:
    """The `FixedShapes` of text. A batch's shape depends on nothing but the batch, so a resume gets the same."""

    padding: Padding
    masked_loss: Callable[[Any, Any], Loss]

    def padded(self, batch: PairBatch) -> PairBatch:
        """An added row repeats the first and has no labels. An empty one would leave attention nothing to see."""
        count, width = batch.target.shape[:2]
        # torch.compile takes a size of 1 for a case of its own.
        rows = torch.arange(_rounded_up(max(2, count), _STEPS_IF_PACKED if isinstance(batch, PackedBatch) else _STEPS))
        rows[count:] = 0
        by_row = {name: tensor[rows] for name, tensor in vars(batch).items() if name not in ("places", "labels")}
        if isinstance(batch, PackedBatch):
            return dataclasses.replace(batch, **by_row)
        source_width, target_width = self._widths(batch.source.size(1), width)
        source = widened(by_row["source"], source_width, self.padding.source_id)
        places = batch.places // width * target_width + batch.places % width
        return PairBatch(source, widened(by_row["target"], target_width, 0), places, batch.labels)

    def masked(self, batch: PairBatch) -> tuple[PairBatch, int]:
        count, slots = len(batch.places), batch.target.size(0) * batch.target.size(1)
        # A prompt has no labels.
        while slots >= 2 * count and slots % 16 == 0:
            slots //= 2
        places = nn.functional.pad(batch.places, (0, slots - count))
        labels = nn.functional.pad(batch.labels, (0, slots - count), value=-1)
        return dataclasses.replace(batch, places=places, labels=labels), count

    def _widths(self, *widths: int) -> list[int]:
        """A language model's source has no text, and stays as it is."""
        needed = [max(widths) if width >= _NEARLY * max(widths) else width for width in widths]
        rounded = [_rounded_up(max(_LEAST_WIDTH, width), _STEPS) for width in needed]
        source, target = (
            max(width, min(wider, self.padding.most or wider)) for width, wider in zip(widths, rounded, strict=True)
        )
        return [source if widths[0] > 1 else widths[0], target]


def _rounded_up(size: int, steps: int) -> int:
    step = max(1, 2 ** (size - 1).bit_length() // (2 * steps))
    return int(-(-size // step) * step)
