"""A built-in task's job, with a user's ``losses=`` and the consequences of their ``modify_model=``."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

from torch import Tensor

from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Batch, DataModule, Inputs, Job, Loss, LossFunction, LossStep, Task
from sockeye_like.storage.model_dir import CONFIG_NAME, with_modification


@dataclasses.dataclass(frozen=True)
class CustomizedData:
    """A `DataModule`. The model's family has applied ``modify_model``, between its own steps."""

    data: DataModule
    losses: Mapping[str, LossFunction]
    modifies_model: bool

    @property
    def paths(self) -> Sequence[str]:
        return self.data.paths

    def identify(self) -> dict[str, str]:
        """Code cannot be compared. But a resume without it, as from the command line, must not go on in silence."""
        given = {"losses": ", ".join(sorted(self.losses)), "modify_model": "a function" * self.modifies_model}
        return self.data.identify() | {f"{name}= of train in Python": text for name, text in given.items() if text}

    def prepare(self, scratch: Path) -> None:
        self.data.prepare(scratch)

    @contextlib.contextmanager
    def open(self, scratch: Path) -> Iterator[Job]:
        with self.data.open(scratch) as job:
            if self.modifies_model:
                job = _modified(job)
            if self.losses:
                if not hasattr(job.task, "hidden_states"):
                    raise UserError("This kind of model takes no losses.")
                task = WithCustomLosses(cast(TaskWithStates, job.task), self.losses)
                summary = [*job.summary, f"Further losses: {', '.join(self.losses)}"]
                job = dataclasses.replace(job, task=task, summary=summary, loss_reads_layers=True)
            yield job


def _modified(job: Job) -> Job:
    if not (record := job.start.modification):
        raise UserError("This kind of model takes no modify_model.")
    need = "so load needs that function too" if record.is_needed else "which has only set or frozen weights"
    return dataclasses.replace(
        job,
        files={**job.files, CONFIG_NAME: with_modification(job.files[CONFIG_NAME], record)},
        summary=[*job.summary, f"Modified: by {record.function}, {need}"],
        needs_checked_trace=record.is_needed,
        may_skip_parameters=job.may_skip_parameters or record.is_needed,
    )


class TaskWithStates(Task, Protocol):
    def hidden_states(self, outputs: Any, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The `hidden` and the `labels` of a `LossStep`."""


class WithCustomLosses:
    """Validation leaves them out, so that its scores can be compared between runs with other losses."""

    def __init__(self, task: TaskWithStates, losses: Mapping[str, LossFunction]) -> None:
        self.model, self._task, self._losses = task.model, task, losses

    def inputs(self, batch: Batch, training: bool) -> Inputs:
        return self._task.inputs(batch, training)

    def loss(self, outputs: Any, batch: Batch) -> Loss:
        loss = self._task.loss(outputs, batch)
        if not self.model.training:
            return loss
        hidden, labels = self._task.hidden_states(outputs, batch)
        step = LossStep(model=self.model, batch=batch, hidden=hidden, labels=labels, count=loss.count)
        terms = {name: _checked(name, function(step)) for name, function in self._losses.items()}
        parts = {**(loss.parts or {}), **{name: term.detach() for name, term in terms.items()}}
        return dataclasses.replace(loss, total=sum(terms.values(), loss.total), parts=parts)


def _checked(name: str, term: Any) -> Tensor:
    if not isinstance(term, Tensor) or term.ndim:
        found = f"a tensor of shape {tuple(term.shape)}" if isinstance(term, Tensor) else repr(term)
        raise UserError(f"The loss {name} must return a tensor of one number, its sum over the batch, not {found}.")
    return term.float()
