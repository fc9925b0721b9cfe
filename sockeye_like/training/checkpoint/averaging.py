"""Checkpoint averaging, for the average command and for ``--average-best``."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from sockeye_like.core.errors import UserError
from sockeye_like.storage.model_dir import params_name
from sockeye_like.storage.weights import Weights, load_weights, on_cpu
from sockeye_like.training.checkpoint.history import MonitoredMetric, Row
from sockeye_like.training.supervision.signals import Cancelled

# The average command should not have to load the trainer.
if TYPE_CHECKING:
    from sockeye_like.training.checkpoint.checkpointer import Checkpointer
    from sockeye_like.training.distributed.workers import Workers
    from sockeye_like.training.run_state import RunState
    from sockeye_like.training.validation import Validator

logger = logging.getLogger(__name__)


def top_files(folder: Path, rows: Sequence[Row], criterion: MonitoredMetric, count: int, strategy: str) -> list[Path]:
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
    first = load_weights(paths[0])
    shapes = {name: tensor.shape for name, tensor in first.items()}
    # Tied weights are summed once, under their last name.
    distinct = {(one.data_ptr(), one.shape): name for name, one in first.items() if one.is_floating_point()}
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


def try_average(
    count: int, run: RunState, validator: Validator, checkpointer: Checkpointer, workers: Workers
) -> float | None:
    """Average and validate the best checkpoints at the end of a run. The training state is not affected.

    Returns the average's score if it beats the best checkpoint, and so has become ``params.best``.
    """
    rows, criterion = run.history.all_rows, run.criterion
    # A short run is no reason for a warning, since a preset may have asked for the average.
    count = len(criterion.top(rows, count, "best"))
    if count == 1:
        return None
    try:
        checkpointer.check_average_is_free()
        paths = workers.broadcast_from_rank_zero(
            lambda: top_files(checkpointer.folder.path, rows, criterion, count, "best")
        )
        weights = workers.rank_zero_only(lambda: average_weights(paths)) or {}
    except UserError as error:
        logger.warning("There is no average. %s", error)
        return None
    with run.step.evaluating(weights):
        meter = validator.loss()
        decoded = validator.decode() if meter else None
    if meter is None or decoded is None:
        raise Cancelled
    row: Row = {f"{name}-val": value for name, value in (run.means(meter) | decoded.scores).items()}
    is_better = criterion.best([*rows, row]) > len(rows)
    checkpointer.save_average(weights, is_better)
    logger.info(
        "The average of %s has %s %s, so %s.",
        *(", ".join(path.name for path in paths), criterion.name, criterion.value(row)),
        "it is now params.best" if is_better else "params.best stays the best checkpoint",
    )
    return criterion.value(row) if is_better else None
