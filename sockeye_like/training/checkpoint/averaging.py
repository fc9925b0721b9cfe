"""The mean of several weight files."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from sockeye_like.core.errors import UserError
from sockeye_like.runtime.weight_files import Weights, copy_to_cpu, load_weights, params_name
from sockeye_like.training.checkpoint.history import Criterion, Row

logger = logging.getLogger(__name__)


def top_files(folder: Path, rows: Sequence[Row], criterion: Criterion, count: int, strategy: str) -> list[Path]:
    paths = [folder / params_name(number) for number in sorted(criterion.top(rows, count, strategy))]
    if not paths:
        raise UserError(f"No checkpoint in {folder} has a score for {criterion.name}.")
    if missing := [path.name for path in paths if not path.exists()]:
        raise UserError(
            f"Of the top {len(paths)} checkpoints in {folder}, these are missing: {', '.join(missing)}. Average fewer "
            "or name the files. In training, --average-best or --cache-last-best-params keeps them from pruning."
        )
    if len(paths) < count:
        logger.warning("Only %d checkpoints qualify for averaging, not %d.", len(paths), count)
    return paths


def average_weights(paths: Sequence[Path]) -> Weights:
    """One file is in memory at a time, beside the sums. Number types and ties are the first file's."""
    mean = copy_to_cpu(load_weights(paths[0]))
    shapes = {name: tensor.shape for name, tensor in mean.items()}
    sums = {name: tensor.to(torch.float64, copy=True) for name, tensor in mean.items() if tensor.is_floating_point()}
    for path in paths[1:]:
        weights = load_weights(path)
        for name in {**weights, **mean}:
            if name not in weights or weights[name].shape != shapes.get(name):
                raise UserError(f"{path} and {paths[0]} belong to different models: they differ in {name}.")
            if name in sums:
                sums[name] += weights[name]
    for name, total in sums.items():
        mean[name].copy_(total / len(paths))
    return mean
