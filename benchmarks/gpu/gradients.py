"""The loss and the gradients of each task, precision and execution mode, against the eager model's on the CPU."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmarks.gpu.bench import Bench, require_at_most
from benchmarks.gpu.tasks import Settings, Task, precision_settings, precisions_on, tasks_of, usual_half
from sockeye_like import UpdateEvent
from sockeye_like.training.optim.optimizers import parameters_of

#: The relative errors that rounding may cause, in the loss and in the gradient of any one parameter
LIMITS = {
    "float32": (1e-4, 5e-3),
    "tf32": (5e-3, 0.1),
    "float16": (5e-3, 0.1),
    "Apex": (5e-3, 0.1),
    "bfloat16": (0.03, 0.3),
}
#: The loss scale starts so high that float16's first updates may overflow.
_UPDATES, _UPDATES_IN_FLOAT16 = 2, 8


class Update(NamedTuple):
    loss: float
    gradients: list[Tensor]


def check(bench: Bench, group: str) -> None:
    """A rehearsal takes each precision once, where a GPU takes every combination."""
    tasks, precisions = tasks_of(group, bench), precisions_on(bench)
    cases = [(task, one, mode) for one in precisions for task in tasks for mode in task.executions]
    if bench.is_rehearsal:
        pairs = zip(itertools.cycle(tasks), (one for one in precisions if one != "tf32"))
        cases = [(task, one, task.executions[at % len(task.executions)]) for at, (task, one) in enumerate(pairs)]
    _compare(bench, cases)


def check_compiled(bench: Bench, group: str, half: str) -> None:
    """Each case takes a compilation. So each task has one precision, and a part has one `half` of a group's tasks."""
    amp = usual_half(bench)
    precisions = itertools.cycle([amp, amp.replace("O1", "O2"), "float32"])
    cases = [(task, next(precisions), "compile") for task in tasks_of(group, bench)][int(half) - 1 :: 2]
    with bench.compiling():
        _compare(bench, cases[:1] if bench.is_rehearsal else cases)


def relative_error(ours: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """That of the worst tensor. One that is next to zero is measured against a twentieth of the whole."""
    norms = torch.stack([tensor.norm() for tensor in exact])
    errors = torch.stack([(one - other).norm() for one, other in zip(ours, exact, strict=True)])
    return float((errors / norms.clamp(min=norms.norm() / 20)).max())


def _compare(bench: Bench, cases: Sequence[tuple[Task, str, str]]) -> None:
    on_cpu: dict[str, list[Update]] = {}
    for task, precision, execution in cases:
        with bench.case(f"{task.name}, {precision}, {execution}") as figures:
            settings = precision_settings(precision, bench, task) | {"execution": execution}
            count = _UPDATES_IN_FLOAT16 if precision.startswith(("float16", "Apex")) else _UPDATES
            if len(on_cpu.get(task.name, ())) < count:
                on_cpu[task.name] = _updates(bench, task, count, {"use_cpu": True, "execution": "eager"})
            # Or the layers of earlier cases would use up the number of compilations that torch allows.
            torch.compiler.reset()
            ours, exact = _updates(bench, task, count, settings)[-1], on_cpu[task.name][count - 1]
            if not ours.gradients:
                raise AssertionError(f"Update {count} was skipped, since its gradient was not finite.")
            for_loss, for_gradient = LIMITS[precision.split()[0]]
            figures["gradient_error"] = error = relative_error(ours.gradients, exact.gradients)
            require_at_most(figures, "loss_error", abs(ours.loss / exact.loss - 1), for_loss)
            require_at_most(figures, "gradient_error", error, for_gradient)


def _updates(bench: Bench, task: Task, count: int, settings: Settings) -> list[Update]:
    """Of two batches each, at a rate so low that the weights stay as they began."""
    updates, latest = list[Update](), list[Tensor]()

    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        own = [torch.zeros_like(one) if one.grad is None else one.grad for one in parameters_of(optimizer)]
        latest[:] = [gradient.to("cpu", copy=True) for gradient in own]

    def after_update(event: UpdateEvent) -> None:
        updates.append(Update(event.metrics["loss"], latest.copy()))
        latest.clear()

    with register_optimizer_step_pre_hook(before_step):
        task.train(
            output=bench.new_folder(), max_updates=count, update_interval=2, optimizer="sgd", checkpoint_interval=count,
            initial_learning_rate=1e-9, log_interval=1, update_callbacks=[after_update], **settings,
        )  # fmt: skip
    return updates
