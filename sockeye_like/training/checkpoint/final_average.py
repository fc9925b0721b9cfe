"""``--average-best``: the mean of the best checkpoints, tried at the end. The training state never learns of it."""

import logging

from sockeye_like.core.errors import UserError
from sockeye_like.training.checkpoint.averaging import average_weights, top_files
from sockeye_like.training.checkpoint.checkpoints import Checkpoints
from sockeye_like.training.checkpoint.history import Row
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.run_state import RunState
from sockeye_like.training.signals import Cancelled
from sockeye_like.training.validation import Validator

logger = logging.getLogger(__name__)


def try_average(
    count: int, run: RunState, validator: Validator, checkpoints: Checkpoints, workers: Workers
) -> float | None:
    """Returns the average's score if it beats the best checkpoint, and so has become ``params.best``."""
    rows, criterion = run.history.all_rows, run.criterion
    try:
        paths = workers.on_primary(lambda: top_files(checkpoints.folder, rows, criterion, count, "best"))
        weights = workers.on_primary(lambda: average_weights(paths))
    except UserError as error:
        logger.warning("There is no average. %s", error)
        return None
    current = run.learner.weights()
    with run.learner.evaluating() as model:
        try:
            model.load_state_dict(weights)
            tally = validator.loss()
            decoded = validator.decode() if tally else None
        finally:
            model.load_state_dict(current)
    if tally is None or decoded is None:
        raise Cancelled
    row: Row = {f"{name}-val": value for name, value in (run.means(tally) | decoded.scores).items()}
    is_better = criterion.best([*rows, row]) > len(rows)
    workers.on_primary(lambda: checkpoints.keep_average(weights, is_better))
    logger.info(
        "The average of %s has %s %s, so %s.",
        *(", ".join(path.name for path in paths), criterion.name, criterion.value(row)),
        "it is now params.best" if is_better else "params.best stays the best checkpoint",
    )
    return criterion.value(row) if is_better else None
