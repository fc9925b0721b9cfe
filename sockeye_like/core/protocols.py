"""All that a task and the trainer know of each other."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray
    from torch import Tensor, nn
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

    #: Places in a batch, in rising order
    Rows = Sequence[int] | NDArray[np.integer]


#: Whatever a task's data loads. The trainer calls its ``to(device)``, for a GPU after ``pin_memory()``, and never
#: looks inside.
Batch = Any
#: A model's arguments: by position, or by name
Inputs = tuple[Any, ...] | dict[str, Any]


def call_with(model: Callable[..., Any], inputs: Inputs) -> Any:
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


@dataclass(frozen=True)
class Loss:
    """Sums over one batch. The trainer divides them by the count of a whole update or validation set."""

    total: Tensor
    count: int
    #: The negative log-likelihood without smoothing, reported as perplexity.
    nll: Tensor | None = None
    #: How many of the counted items the model ranks first, reported as accuracy.
    correct: Tensor | None = None
    #: Further sums, such as the terms of `total`. Each is reported under its name, divided by the count.
    parts: Mapping[str, Tensor] | None = None


class Task(Protocol):
    """A model, and the eager code on both sides of it."""

    @property
    def model(self) -> nn.Module:
        """What is traced, wrapped, optimized and saved."""

    def inputs(self, batch: Batch, training: bool) -> Inputs:
        """The model's arguments. In training, random numbers are seeded by the batch's number in the run."""

    def loss(self, outputs: Any, batch: Batch) -> Loss:
        """Returns a sum over the batch, and what it has counted."""


class FixedShapes(Protocol):
    """How a task's batches come to a few shapes, for compiled code and CUDA graphs. No loss changes by it."""

    def padded(self, batch: Batch) -> Batch:
        """The same examples for the model in one of those shapes. The task takes it like any batch."""

    def masked(self, batch: Batch) -> tuple[TensorBatch, int]:
        """From a padded batch to one whose labels have a fixed shape too, and the count of its real ones."""

    @property
    def masked_loss(self) -> Callable[[Any, Batch], Loss]:
        """The loss of such a batch, which is compiled. It must not read a tensor's value, and its count is ignored."""


_expected_gradient: ContextVar[float] = ContextVar("expected_gradient", default=1.0)


def expected_gradient() -> float:
    """The gradient that the backward pass will bring to ``Loss.total``, float16 loss scale included.

    A loss that makes its gradients in the forward pass applies it early, so that they stay in float16's range.
    """
    return _expected_gradient.get()


@contextmanager
def expecting_gradient(gradient: float) -> Iterator[None]:
    token = _expected_gradient.set(gradient)
    try:
        yield
    finally:
        _expected_gradient.reset(token)


# A plain variable, because on a GPU the backward pass runs in another thread. A process is only ever one worker.
_is_dummy_batch = False


def is_dummy_batch() -> bool:
    """Whether this worker is short of a batch, and runs this one only to take part in the others' collectives.

    A layer that sums statistics over the workers must then add nothing. It sets ``synchronizes_buffers = True``, or
    the trainer undoes what the pass has done to its buffers. In a traced model, ask from inside a custom operator.
    """
    return _is_dummy_batch


@contextmanager
def running_dummy_batch() -> Iterator[None]:
    global _is_dummy_batch
    _is_dummy_batch = True
    try:
        yield
    finally:
        _is_dummy_batch = False


@dataclass(frozen=True)
class PlannedBatch:
    """What every worker knows of a batch without loading it."""

    examples: int
    #: What its loss will count, such as target tokens. The trainer corrects a guess once the losses are known.
    count: int
    #: The length of each row, or 1 where that is unknown. The trainer may run any of the rows apart from the others.
    widths: NDArray[np.integer]
    load_rows: Callable[[Rows], Batch]
    #: A checksum of its content, where each worker reads it from a stream and so might have got another batch
    checksum: int | None = None

    def load(self) -> Batch:
        return self.load_rows(range(len(self.widths)))


class BatchLoader(Protocol):
    """The training batches of a run, in an order that does not depend on the workers."""

    @property
    def epoch(self) -> int:
        """How many epochs are complete."""

    @property
    def epochs_done(self) -> float:
        """The complete epochs, plus the share of the present epoch's batches that is taken."""

    @property
    def batches_in_epoch(self) -> int:
        """It is 0 for a stream of unknown length. For a large corpus it is an estimate."""

    def peek(self, count: int) -> list[PlannedBatch]:
        """What `take` would return."""

    def take(self, count: int) -> list[PlannedBatch]:
        """The next `count` batches, or fewer where the epoch ends."""

    def largest(self) -> list[PlannedBatch]:
        """The batches that need the most memory. With none, a batch is cut only once memory has run out."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


@dataclass(frozen=True)
class Metric:
    """A validation score, logged as ``NAME-val``: ``function(hypotheses, references)``.

    The lists hold decoded text or, with `Trainer`, whatever the task's ``predictions`` has returned. A function with a
    parameter ``sources`` also gets the model's inputs.
    """

    name: str
    function: Callable[..., float]
    higher_is_better: bool = True

    @property
    def needs_sources(self) -> bool:
        return "sources" in self._parameters()

    def score(self, hypotheses: Sequence[Any], references: Sequence[Any], sources: Sequence[Any] = ()) -> float:
        """The function gets copies, which it may change."""
        lists, parameters = [list(hypotheses), list(references)], self._parameters()
        if "sources" in parameters[:2]:
            lists.insert(parameters.index("sources"), list(sources))
        return float(self.function(*lists, **({"sources": list(sources)} if "sources" in parameters[2:] else {})))

    def _parameters(self) -> list[str]:
        try:
            return list(inspect.signature(self.function).parameters)
        except ValueError:
            # A function that is written in C may have no signature.
            return []


@dataclass(frozen=True, kw_only=True)
class LossStep:
    """What a function of ``losses=`` gets, after the forward pass over some rows of a batch."""

    model: nn.Module
    batch: Batch
    #: (tokens, size): the decoder's states of the real target tokens, row after row. CTC has those of the real frames.
    hidden: Tensor
    #: (tokens,): the id that follows each of those states. CTC has none.
    labels: Tensor | None
    #: What these rows add to the count by which the update's summed loss is divided
    count: int


LossFunction = Callable[[LossStep], "Tensor"]


class CheckpointDecoder(Protocol):
    """Decodes a fixed sample of the validation data with the task's model as it is now."""

    @property
    def inputs(self) -> Sequence[str]: ...

    @property
    def sources(self) -> Sequence[str]:
        """The inputs as a metric gets them."""

    @property
    def references(self) -> Sequence[str]: ...

    @property
    def scorers(self) -> Mapping[str, Callable[..., float] | None]:
        """Functions as a `Metric` has them, for the ``metrics`` file. One that is None only keeps its key there."""

    @property
    def shown(self) -> Sequence[str]:
        """Those that the log, the plot, callbacks and trackers report too."""

    def decode(self, at_each_step: Callable[[], None]) -> list[str]:
        """One output an input. `at_each_step` is called often, and raises to cut decoding short."""

    def rehearse(self) -> tuple[dict[int, str], float]:
        """The outputs for a few inputs by index, and the seconds that all would take with a model that has learned."""

    def whole_words(self, line: str) -> str:
        """An output or a reference as it is scored."""


@dataclass(frozen=True)
class CustomOptimizer:
    """What a user has built in place of the optimizer and schedule settings."""

    optimizer: Optimizer
    scheduler: LRScheduler | None
    steps_by_epoch: bool


ModifyModel = Callable[[Any], "nn.Module"]


class Modification(NamedTuple):
    """What a model's ``config`` records of the ``modify_model`` that it was trained with."""

    #: Only its name, for messages. No code is stored.
    function: str
    #: Of the random numbers that it draws
    seed: int
    #: A digest of the names and shapes of the result's tensors, and of which of them train
    tensors: str
    #: False if it has only set or frozen weights, so that the model is an ordinary one
    is_needed: bool


@dataclass(frozen=True)
class Start:
    """Where a model's first weights come from."""

    #: Whether the weights come from the run's seed, and so are the same on every worker
    is_seeded: bool = True
    #: Whether the weights make the first checkpoint, so that the run never ends with worse ones
    is_validated_first: bool = False
    #: The folder of a run whose optimizer to go on from
    optimizer_from: Path | None = None
    #: The learning rate that suits the weights, unless a flag or a preset sets one
    learning_rate: float | None = None
    #: Frozen tensors, by name, that are stored once. Checkpoints and states leave them out.
    base_weights: Mapping[str, Tensor] = field(default_factory=dict)
    modification: Modification | None = None


@dataclass(frozen=True)
class Job:
    """Everything that the trainer is given."""

    task: Task
    batch_loader: BatchLoader
    #: Without validation batches, the latest checkpoint counts as the best.
    validation: Sequence[PlannedBatch]
    decoder: CheckpointDecoder | None
    #: The perplexity of blind guessing, by which divergence is judged.
    chance_perplexity: float
    #: What the model folder needs beside the weights, by file name.
    files: Mapping[str, bytes]
    #: Lines about the data and the model, for the log and for a dry run.
    summary: Sequence[str]
    #: The lines of ``data.info``, for a model card. Unlike `summary`, they name no file.
    data_sizes: Sequence[str] = ()
    #: The size of the loader's batches, and what that counts
    batch_size: int | None = None
    batch_unit: str = "examples"
    #: The rows x width past which a pass is slower on a few cores of a CPU, since its tensors leave the cache
    largest_cpu_pass: int | None = None
    #: The user's limit on that size, for a global batch
    largest_pass: int | None = None
    #: For a loader that reads ahead: gets this worker's passes as a function of a batch's rows, and its batches' stride
    foresee: Callable[[Callable[[int], Sequence[Rows]], int], None] | None = None
    #: What the losses count
    unit: str = "tokens"
    warnings: Sequence[str] = ()
    start: Start = Start()
    #: The token of each row of the embeddings, by their names among the weights
    embeddings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    custom_optimizer: CustomOptimizer | None = None
    #: The setting that leaves out examples which are too long for the memory
    length_setting: str | None = None
    #: The linear layers that Muon leaves to AdamW. With None, the trainer finds them by a forward pass.
    output_layers: Sequence[nn.Module] | None = None
    #: Why the model cannot be traced. It then runs eagerly, or is refused if the user has asked for a trace.
    untraceable: str | None = None
    #: Whether a batch may leave trainable parameters without a gradient, as dropping layers at random does
    may_skip_parameters: bool = False
    #: Whether the model's activations pass float16's range, as T5's do
    overflows_float16: bool = False
    #: Whether the model is written by someone else. Otherwise it takes tensors, and tests vouch for its trace.
    needs_checked_trace: bool = False
    #: From a validation batch's outputs to hypotheses, references and sources, for metrics where there is no decoder
    predictions: Callable[[Any, Batch], Sequence[list[Any]]] | None = None
    #: Whether the caller holds the model, and so must get it back whole
    returns_model: bool = False
    #: Whether the loss may read any of the model's weights. Otherwise it reads only those outside its layers.
    loss_reads_layers: bool = False
    #: Only for a task whose passes all do the same, whatever their random numbers, and have no effect in Python
    fixed_shapes: FixedShapes | None = None


class DataModule(Protocol):
    """Makes a job in three stages, so that a run is refused before the slow ones and workers share their result."""

    @property
    def paths(self) -> Sequence[str]:
        """The user's files and folders that it reads, which must never be wiped."""

    def identify(self) -> dict[str, str]:
        """Describe each input by its content, to tell whether another worker or a resume has the same."""

    def prepare(self, scratch: Path) -> None:
        """Write what the workers will share. One worker calls this; an earlier result may still lie there."""

    def open(self, scratch: Path) -> AbstractContextManager[Job]: ...


@dataclass(frozen=True)
class TensorBatch:
    """Every field of a subclass is a tensor."""

    def to(self, device: torch.device) -> Self:
        return type(self)(*(tensor.to(device, non_blocking=True) for tensor in vars(self).values()))

    def pin_memory(self) -> Self:
        return type(self)(*(tensor.pin_memory() for tensor in vars(self).values()))


#: It stands in place of an input's identity, where that input is gone and the resumed run no longer needs it
AS_RECORDED = "as the run has recorded it"
