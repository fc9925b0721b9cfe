"""Checkpoint averaging, for the average command and for ``--average-best``."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from sockeye_like.core.errors import UserError
from sockeye_like.storage.model_dir import params_name
from sockeye_like.storage.weights import Weights, load_weights, on_cpu
from sockeye_like.training.checkpoint.history import MonitoredMetric, Row

logger = logging.getLogger(__name__)


def top_files(folder: Path, rows: Sequence[Row], monitored: MonitoredMetric, count: int, strategy: str) -> list[Path]:
    paths = [folder / params_name(number) for number in sorted(monitored.top(rows, count, strategy))]
    if not paths:
        raise UserError(f"No checkpoint in {folder} has a score for {monitored.name}.")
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
    first = load_weights(paths[0])
    shapes = {name: tensor.shape for name, tensor in first.items()}
    # Tied weights are summed once, under their last name.
    distinct = {(tensor.data_ptr(), tensor.shape): name for name, tensor in first.items() if tensor.is_floating_point()}
    sums = {name: first[name].to(torch.float64, copy=True) for name in distinct.values()}
    del first
    for path in paths[1:]:
        _add(sums, shapes, path, paths[0])
    mean = on_cpu(load_weights(paths[0]))
    for name, total in sums.items():
        mean[name].copy_(total.div_(len(paths)))
    return mean


def _add(sums: Weights, shapes: dict[str, torch.Size], path: Path, first: Path) -> None:
    weights = load_weights(path)
    for name in {**weights, **shapes}:
        if name not in weights or weights[name].shape != shapes.get(name):
            raise UserError(f"{path} and {first} belong to different models: they differ in {name}.")
    for name, total in sums.items():
        total += weights[name]
