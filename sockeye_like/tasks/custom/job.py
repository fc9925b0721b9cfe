"""From a user's task, loaders and optimizer to a job."""

import contextlib
import dataclasses
import hashlib
import io
import math
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Batch, Inputs, Job, Loss, OwnOptimizer, Start, Task
from sockeye_like.tasks.custom.data import Loader, LoaderFeed, validation_batches
from sockeye_like.tasks.custom.options import CustomSettings

_FIELD_OF_METRIC = {"perplexity": "nll", "accuracy": "correct"}


class _CheckedTask:
    """A model may take and return one tensor in place of a tuple. A dictionary of inputs holds keyword arguments."""

    def __init__(self, task: Task, metric: str) -> None:
        self.model, self._task, self._metric = task.model, task, metric

    def inputs(self, batch: Batch, training: bool) -> Inputs:
        inputs: Any = self._task.inputs(batch, training)
        if inputs is None:
            raise UserError("A task's inputs must return the model's arguments: a tensor, a tuple or a dictionary.")
        return dict(inputs) if isinstance(inputs, Mapping) else _as_tuple(inputs)

    def loss(self, outputs: Any, batch: Batch) -> Loss:
        loss = self._task.loss(_as_given_to_the_task(outputs), batch)
        if not isinstance(loss, Loss) or loss.total.ndim:
            raise UserError("A task's loss must return Loss(total, count): a sum over the batch, and what it counted.")
        field = _FIELD_OF_METRIC.get(self._metric)
        if field and getattr(loss, field) is None and not self.model.training:
            raise UserError(f'optimized_metric="{self._metric}" needs a Loss with {field}=.')
        return Loss(loss.total, int(loss.count), loss.nll, loss.correct)


def _as_given_to_the_task(outputs: Any) -> Any:
    has_names = isinstance(outputs, Mapping) or hasattr(outputs, "_fields") or dataclasses.is_dataclass(outputs)
    return outputs if has_names else _as_tuple(outputs)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


class CustomJobSource:
    paths = ()

    def __init__(
        self, task: Task, training: Loader, validation: Loader, own: OwnOptimizer | None, settings: CustomSettings
    ) -> None:
        self._task, self._training, self._validation, self._own, self._settings = (
            task,
            training,
            validation,
            own,
            settings,
        )

    def identify(self) -> dict[str, str]:
        """A user's data is known only by its size."""
        shapes = [(name, tuple(tensor.shape)) for name, tensor in self._task.model.state_dict().items()]
        digest = hashlib.sha256(repr(shapes).encode()).hexdigest()[:8]
        facts = {
            "model": f"{len(shapes)} tensors, whose names and shapes have the digest {digest}",
            "training data": _size(self._training),
            "validation examples": str(len(self._validation.dataset)),  # type: ignore[arg-type]
        }
        if own := self._own:
            _check(own, self._task)
            facts["optimizer"] = f"{type(own.optimizer).__name__} with {len(own.optimizer.param_groups)} groups"
            facts["scheduler"] = type(own.scheduler).__name__
        return facts

    def prepare(self, scratch: Path) -> None:
        """The user's datasets are ready as they are."""

    @contextlib.contextmanager
    def open(self, scratch: Path) -> Iterator[Job]:
        parameters = list(self._task.model.parameters())
        total = sum(one.numel() for one in parameters)
        frozen = sum(one.numel() for one in parameters if not one.requires_grad)
        with contextlib.closing(LoaderFeed(self._training, self._settings.seed)) as feed:
            yield Job(
                task=_CheckedTask(self._task, self._settings.stopping.optimized_metric),
                feed=feed,
                validation=validation_batches(self._validation),
                decoder=None,
                chance_perplexity=math.inf,
                files={},
                summary=[
                    f"Training data: {_size(self._training)}",
                    f"Validation data: {_size(self._validation)}",
                    f"Parameters: {total:,} total, {frozen:,} frozen",
                ],
                batch_size=self._training.batch_size,
                unit="items",
                start=Start(is_seeded=False),
                own_optimizer=self._own,
                may_skip_parameters=True,
                needs_checked_trace=True,
            )


def _size(loader: Loader) -> str:
    return f"{len(loader.dataset):,} examples in {len(loader):,} batches"  # type: ignore[arg-type]


def _check(own: OwnOptimizer, task: Task) -> None:
    known = set(task.model.parameters())
    if not all(parameter in known for group in own.optimizer.param_groups for parameter in group["params"]):
        raise UserError("The optimizer holds parameters that are not in task.model, and they would not be saved.")
    saved = io.BytesIO()
    try:
        torch.save([own.optimizer.state_dict()["param_groups"], own.scheduler and own.scheduler.state_dict()], saved)
        torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise UserError(
            "The state of the optimizer or scheduler holds more than tensors, numbers, strings and containers of them, "
            "so the run could not be resumed. Make its state_dict return only those."
        ) from error
