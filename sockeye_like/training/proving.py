"""Before compiled code trains, it is compared with the eager model, on the run's own device and data."""

import logging

import torch
from torch import Tensor

from sockeye_like.device.rng import restoring_buffers
from sockeye_like.training.cut import Pass
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.passes import PassRunner
from sockeye_like.training.precision.modes import Precision
from sockeye_like.training.tracing.checked import relative_error
from sockeye_like.training.tracing.compiled import Compiled, Mode

logger = logging.getLogger(__name__)

#: How far rounding may part the loss and the gradient. Compiled code skips roundings between the operations it fuses.
_IN_FLOAT32, _IN_TF32, _IN_HALF = (1e-4, 5e-3), (5e-3, 0.05), (0.02, 0.2)
#: The size of each gradient's sample. Keeping whole gradients would take as much memory as the weights.
_ELEMENTS_KEPT = 2**16
#: float16's loss scale starts so high that the first gradients overflow.
_SAFE_SCALE = 256


def switch_on(compiled: Compiled, runner: PassRunner, trial: Pass, precision: Precision, workers: Workers) -> None:
    """Leaves `compiled` in the fastest mode that has given the right results on every worker."""

    def results(mode: Mode) -> list[Tensor] | str:
        """The loss and a sample of each gradient, or why there are none."""
        compiled.mode, weight = mode, min(1, _SAFE_SCALE / precision.scale) / max(1, trial.batch.count)
        with restoring_buffers(compiled.runnable):
            attempt = runner.run([trial], weight, may_fail=True)
        if attempt.shortage:
            return workers.gather(runner.last_failure)[attempt.shortage.rank]
        gradients = (master.grad.to_dense().flatten() for master in precision.masters if master.grad is not None)
        samples = [gradient[:: len(gradient) // _ELEMENTS_KEPT + 1].clone() for gradient in gradients]
        precision.abandon_update()
        return [attempt.losses[0].total, *samples]

    def fault(mode: Mode, expected: list[Tensor] | str) -> str | None:
        if isinstance(expected, str) or isinstance(found := results(mode), str):
            return expected if isinstance(expected, str) else str(found)
        errors = relative_error(found[:1], expected[:1]), relative_error(found[1:], expected[1:])
        errors = tuple(workers.gather_numbers(errors).nan_to_num(torch.inf).amax(0).tolist())
        is_half = type(precision) is not Precision or any(
            parameter.element_size() == 2 for parameter in compiled.parameters()
        )
        limits = _IN_HALF if is_half else _IN_FLOAT32 if workers.device.type == "cpu" else _IN_TF32
        if errors[0] <= limits[0] and errors[1] <= limits[1]:
            return None
        return f"its loss is off by {errors[0]:.2%} and its gradient by {errors[1]:.2%}"

    logger.info("Compiling the model, and comparing it with the eager one. That may take a few minutes.")
    ungraphed = fault(Mode.COMPARABLE, results(Mode.EAGER)) or results(Mode.COMPILED)
    if isinstance(ungraphed, str):
        logger.warning("The compiled model is not used, so the model runs eagerly: %s", ungraphed)
        compiled.mode, compiled.shapes = Mode.EAGER, None
    elif compiled.can_graph and (reason := fault(Mode.GRAPHED, ungraphed)):
        compiled.give_up_graphs(reason)
    runner.record_collectives()
