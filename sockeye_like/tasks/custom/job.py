"""From a user's task, loaders and optimizer to a job."""

import contextlib
import dataclasses
import functools
import hashlib
import io
import math
import numbers
import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sockeye_like.core.errors import UserError
from sockeye_like.core.metric_names import loss_name_errors
from sockeye_like.core.protocols import Batch, CustomOptimizer, Inputs, Job, Loss, Metric, PlannedBatch, Start, Task
from sockeye_like.device.torch_compat import map_leaves
from sockeye_like.families.hf.quirks import quirks_of
from sockeye_like.tasks.custom.data import Loader, MapBatchLoader, is_stream, validation_batches
from sockeye_like.tasks.custom.options import CustomSettings
from sockeye_like.tasks.custom.streams import IterableBatchLoader, read_whole

_FIELD_OF_METRIC = {"perplexity": "nll", "accuracy": "correct"}


class _CheckedTask:
    """A model may take and return one tensor in place of a tuple. A dictionary of inputs holds keyword arguments."""

    def __init__(self, task: Task, optimized_metric: str, metrics: Sequence[Metric]) -> None:
        self.model, self._metric = task.model, optimized_metric
        self._task: Any = task
        self._metrics = metrics

    def inputs(self, batch: Batch, training: bool) -> Inputs:
        inputs = self._task.inputs(batch, training)
        if inputs is None:
            raise UserError("A task's inputs must return the model's arguments: a tensor, a tuple or a dictionary.")
        return dict(inputs) if isinstance(inputs, Mapping) else _as_tuple(inputs)

    def loss(self, outputs: Any, batch: Batch) -> Loss:
        loss = self._task.loss(_as_given_to_the_task(outputs), batch)
        if not (isinstance(loss, Loss) and isinstance(loss.total, Tensor)) or loss.total.ndim:
            raise UserError("A task's loss must return Loss(total, count): a sum over the batch, and what it counted.")
        field = _FIELD_OF_METRIC.get(self._metric)
        if field and getattr(loss, field) is None and not self.model.training:
            raise UserError(f'optimized_metric="{self._metric}" needs a Loss with {field}=.')
        parts = {name: self._part(name, value, loss.total) for name, value in (loss.parts or {}).items()}
        nll, correct = (
            None if value is None else _as_sum(name, value, loss.total)
            for name, value in (("nll", loss.nll), ("correct", loss.correct))
        )
        return Loss(loss.total, int(loss.count), nll, correct, parts)

    def predictions(self, outputs: Any, batch: Batch) -> Sequence[list[Any]]:
        given = self._task.predictions(_as_given_to_the_task(outputs), batch)
        lists = map_leaves(lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else leaf, given)
        if not (
            isinstance(given, tuple | list)
            and len(given) in (2, 3)
            and all(isinstance(each, tuple | list) for each in lists)
        ):
            raise UserError("A task's predictions must return two lists or tensors: the hypotheses and the references.")
        if len(lists) == 2 and (names := [metric.name for metric in self._metrics if metric.needs_sources]):
            raise UserError(f"The metric {names[0]} takes sources, so predictions must return them as a third list.")
        return [*map(list, lists), []][:3]

    def _part(self, name: Any, value: Any, total: Tensor) -> Tensor:
        for error in loss_name_errors([name], self._metrics):
            raise UserError(error)
        return _as_sum(f"part {name!r}", value, total).detach().to(total.device, torch.float32)


def _as_sum(title: str, value: Any, total: Tensor) -> Tensor:
    if isinstance(value, numbers.Real):
        return total.new_full((), float(value), dtype=torch.float32)
    if not isinstance(value, Tensor) or value.ndim:
        raise UserError(f"The {title} of a Loss must be one number: a sum over the batch.")
    return value


def _as_given_to_the_task(outputs: Any) -> Any:
    has_names = isinstance(outputs, Mapping) or hasattr(outputs, "_fields") or dataclasses.is_dataclass(outputs)
    return outputs if has_names else _as_tuple(outputs)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


@dataclasses.dataclass
class CustomDataModule:
    task: Task
    training: Loader
    validation: Loader | None
    custom_optimizer: CustomOptimizer | None
    metrics: Sequence[Metric]
    settings: CustomSettings
    #: The most examples in one pass of a global batch
    largest_pass: int | None = None
    paths = ()

    def identify(self) -> dict[str, str]:
        """A user's data is known only by its size."""
        shapes = [(name, tuple(tensor.shape)) for name, tensor in self.task.model.state_dict().items()]
        digest = hashlib.sha256(repr(shapes).encode()).hexdigest()[:8]
        facts = {
            "model": f"{len(shapes)} tensors, whose names and shapes have the digest {digest}",
            "training data": _size(self.training),
            "validation examples": str(self._validation_examples),
        }
        if custom := self.custom_optimizer:
            _check_optimizer(custom, self.task)
            facts["optimizer"] = f"{type(custom.optimizer).__name__} with {len(custom.optimizer.param_groups)} groups"
            facts["scheduler"] = type(custom.scheduler).__name__
        return facts

    def prepare(self, scratch: Path) -> None:
        """The user's datasets are ready as they are."""

    @contextlib.contextmanager
    def open(self, scratch: Path) -> Iterator[Job]:
        parameters = list(self.task.model.parameters())
        total = sum(parameter.numel() for parameter in parameters)
        frozen = sum(parameter.numel() for parameter in parameters if not parameter.requires_grad)
        task = _CheckedTask(self.task, self.settings.stopping.optimized_metric, self.metrics)
        validation, seed = self._validation_batches, self.settings.seed
        held_out = f"{self._validation_examples:,} examples in {len(validation):,} batches" if validation else "none"
        given = self.training, seed, bool(self.settings.updates.global_batch_size)
        batch_loader = IterableBatchLoader(*given) if is_stream(self.training) else MapBatchLoader(*given)
        with contextlib.closing(batch_loader):
            yield Job(
                task=task,
                batch_loader=batch_loader,
                validation=validation,
                decoder=None,
                chance_perplexity=math.inf,
                files={},
                summary=[
                    f"Training data: {_size(self.training)}",
                    f"Validation data: {held_out}",
                    f"Parameters: {total:,} total, {frozen:,} frozen",
                ],
                batch_size=self.training.batch_size,
                largest_pass=self.largest_pass,
                foresee=batch_loader.foresee if isinstance(batch_loader, MapBatchLoader) else None,
                unit="items",
                start=Start(is_seeded=False),
                custom_optimizer=self.custom_optimizer,
                may_skip_parameters=True,
                overflows_float16=any(map(_overflows_float16, self.task.model.modules())),
                needs_checked_trace=True,
                returns_model=True,
                predictions=task.predictions if self.metrics else None,
            )

    @functools.cached_property
    def _validation_batches(self) -> list[PlannedBatch]:
        if self.validation is None:
            return []
        return read_whole(self.validation) if is_stream(self.validation) else validation_batches(self.validation)

    @property
    def _validation_examples(self) -> int:
        if self.validation is None or is_stream(self.validation):
            return sum(batch.examples for batch in self._validation_batches)
        return len(self.validation.dataset)  # type: ignore[arg-type]


def _overflows_float16(module: torch.nn.Module) -> bool:
    return quirks_of(getattr(module, "config", None)).overflows_float16


def _size(loader: Loader) -> str:
    if is_stream(loader):
        return f"a stream, in batches of {loader.batch_size:,}" if loader.batch_size else "a stream of batches"
    return f"{len(loader.dataset):,} examples in {len(loader):,} batches"  # type: ignore[arg-type]


def _check_optimizer(custom: CustomOptimizer, task: Task) -> None:
    known = set(task.model.parameters())
    if not all(parameter in known for group in custom.optimizer.param_groups for parameter in group["params"]):
        raise UserError("The optimizer holds parameters that are not in task.model, and they would not be saved.")
    saved = io.BytesIO()
    try:
        torch.save(
            [custom.optimizer.state_dict()["param_groups"], custom.scheduler and custom.scheduler.state_dict()], saved
        )
        torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise UserError(
            "The state of the optimizer or scheduler holds more than tensors, numbers, strings and containers of them, "
            "so the run could not be resumed. Make its state_dict return only those."
        ) from error
