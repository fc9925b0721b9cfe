"""Validation at a checkpoint: the loss on all that hold the model, then decoding and its metrics on rank zero."""

import contextlib
import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from sockeye_like.core.metric_names import DECODING_TIMES
from sockeye_like.core.protocols import CheckpointDecoder, Job, Loss, Metric, call_with
from sockeye_like.device.memory import is_out_of_memory
from sockeye_like.device.rng import reseed, restoring_buffers
from sockeye_like.process.lifecycle import release_freed_memory
from sockeye_like.process.logs import FILE_ONLY
from sockeye_like.storage.weights import on_cpu
from sockeye_like.training.cut import Pass
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.memory import too_large
from sockeye_like.training.progress import Meter
from sockeye_like.training.step import TrainingStep
from sockeye_like.training.supervision.signals import Cancelled, StopSignal

logger = logging.getLogger(__name__)

_SAMPLES_SHOWN = 3

#: Hypotheses, references and sources
_Lists = Sequence[list[Any]]


@dataclass
class Decoded:
    outputs: list[str] | None = None
    #: None for a score that could not be computed
    scores: dict[str, float | None] = field(default_factory=dict)
    #: What went wrong, in a line each
    failures: list[str] = field(default_factory=list)


class Validator:
    """Its methods need the model in evaluation mode, and return None where a signal has cut them short."""

    def __init__(
        self, job: Job, step: TrainingStep, custom_metrics: Sequence[Metric], workers: Workers, stop: StopSignal
    ) -> None:
        self._job, self._step = job, step
        #: Whether the workers share the passes. Otherwise only rank zero runs the model.
        self._is_shared = is_shared = step.parallelism.is_replicated
        self._may_differ_in_buffers = job.needs_checked_trace and is_shared and workers.count > 1
        scorers = job.decoder.scorers if job.decoder else {}
        self._metrics = [*(Metric(name, scorer) for name, scorer in scorers.items() if scorer), *custom_metrics]
        #: What each of this worker's passes has predicted
        self._predicted: list[_Lists] = []
        self._workers = workers
        self._stop = stop

    def local_passes(self) -> list[Pass]:
        """The validation batches are cut as those of training are."""
        workers, cut = self._workers, self._step.sizer.cut
        parts = [(batch, rows) for batch in self._job.validation for turn in cut.rounds(batch.widths) for rows in turn]
        passes = [Pass(batch, rows, f"validation {number}") for number, (batch, rows) in enumerate(parts)]
        return passes[workers.rank :: workers.count] if self._is_shared else passes if workers.is_rank_zero else []

    def loss(self, local: Sequence[Pass] | None = None) -> Meter | None:
        """Sums the losses of all validation data, or of each worker's `local` passes."""
        workers, local = self._workers, self.local_passes() if local is None else local
        self._predicted = []
        with self._with_rank_zero_buffers() if self._may_differ_in_buffers else contextlib.nullcontext():
            losses = [self._losses_of(each) for each in local if not self._stop.number]
        is_cut_short = workers.gather_numbers([len(losses) < len(local)]).any()
        return None if is_cut_short else Meter.of(list(itertools.chain(*losses))).summed_over(workers)

    def decode(self) -> Decoded | None:
        """Call it after `loss`. Without a decoder, custom metrics score what that pass has predicted."""
        workers, decoder = self._workers, self._job.decoder
        if decoder:
            with _releasing_freed_memory():
                return workers.broadcast_from_rank_zero(lambda: self._decode(decoder))
        if not self._job.predictions:
            return Decoded()
        shares, self._predicted = workers.gather(self._predicted), []
        batches = [batch for turn in itertools.zip_longest(*shares) for batch in turn if batch]
        lists = [[prediction for batch in batches for prediction in batch[side]] for side in range(3)]
        return workers.broadcast_from_rank_zero(lambda: self._score(Decoded(), lists))

    def rehearse_decoding(self) -> tuple[Decoded, float]:
        """Decodes a few inputs and calls every metric once. Also returns the seconds that `decode` would take."""

        def rehearse(decoder: CheckpointDecoder) -> tuple[Decoded, float]:
            outputs, seconds = decoder.rehearse()
            start = time.perf_counter()
            self._score(decoded := Decoded(), _texts(decoder, outputs))
            return decoded, seconds + (time.perf_counter() - start) * len(decoder.inputs) / len(outputs)

        if decoder := self._job.decoder:
            with _releasing_freed_memory():
                return self._workers.broadcast_from_rank_zero(lambda: rehearse(decoder))
        return self.decode() or Decoded(), 0.0

    @contextlib.contextmanager
    def _with_rank_zero_buffers(self) -> Iterator[None]:
        """A user's batch normalization has other statistics on each worker, and only rank zero's are saved."""
        model = self._job.task.model
        saved = model.state_dict().keys()
        buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
        with restoring_buffers(model):
            for name, values in self._workers.broadcast(on_cpu(buffers)).items():
                if name in buffers and buffers[name].shape == values.shape:
                    buffers[name].data.copy_(values)
            yield

    def _losses_of(self, whole: Pass) -> list[Loss]:
        """Evaluation has no collectives, so a worker that runs out of memory halves its pass by itself."""
        pending, losses, predicted = [whole], [], [list[Any]() for _ in range(3)]
        while pending:
            each = pending.pop(0)
            try:
                losses.append(self._loss_of(each, predicted))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if len(each.rows) == 1:
                    raise too_large(1, each.width, self._job) from error
                pending[:0] = [dataclasses.replace(each, rows=half) for half in np.array_split(each.rows, 2)]
        self._predicted.append(predicted)
        return losses

    @torch.no_grad()
    def _loss_of(self, each: Pass, predicted: _Lists) -> Loss:
        # A user's model may draw random numbers in evaluation too.
        task, device = self._job.task, self._workers.device
        reseed(device, 0, each.seed)
        batch = each.load().to(device)
        with self._step.runner.below_ceiling(each):
            outputs = call_with(task.model, task.inputs(batch, False))
            found = self._job.predictions(outputs, batch) if self._job.predictions else ([], [], [])
            loss = task.loss(outputs, batch)
        for side, new in zip(predicted, found, strict=True):
            side.extend(new)
        return loss

    def _decode(self, decoder: CheckpointDecoder) -> Decoded | None:
        decoded = Decoded(scores=dict.fromkeys([*decoder.scorers, *(metric.name for metric in self._metrics)]))
        start = time.perf_counter()
        try:
            decoded.outputs = decoder.decode(self._stop.cancel_if_received)
        except Cancelled:
            return None
        except Exception as error:
            _report(decoded, "The checkpoint decoder", error)
            return decoded
        seconds = time.perf_counter() - start
        decoded.scores |= zip(DECODING_TIMES, (seconds, seconds / len(decoded.outputs)), strict=True)
        hypotheses, references, _ = texts = _texts(decoder, dict(enumerate(decoded.outputs)))
        if not self._score(decoded, texts):
            return None
        for sample in list(zip(decoder.inputs, references, hypotheses, strict=True))[:_SAMPLES_SHOWN]:
            logger.info("  input:     %s\n  reference: %s\n  output:    %s", *sample, extra=FILE_ONLY)
        return decoded

    def _score(self, decoded: Decoded, lists: _Lists) -> Decoded | None:
        for metric in self._metrics:
            if self._stop.number:
                return None
            try:
                decoded.scores[metric.name] = _finite(metric.score(*lists))
            except Exception as error:
                decoded.scores[metric.name] = None
                _report(decoded, f"The metric {metric.name}", error)
        return decoded


def _texts(decoder: CheckpointDecoder, outputs: dict[int, str]) -> _Lists:
    """`outputs` are by their index in the decoder's sample."""
    sides = outputs.values(), [decoder.references[index] for index in outputs]
    return [*(list(map(decoder.whole_words, lines)) for lines in sides), [decoder.sources[index] for index in outputs]]


@contextlib.contextmanager
def _releasing_freed_memory() -> Iterator[None]:
    """Decoding's threads have heaps of their own, so the memory that training keeps and theirs would add up."""
    release_freed_memory()
    yield
    release_freed_memory()


def _finite(score: float) -> float:
    if not math.isfinite(score):
        raise ValueError(f"it returned {score}")
    return score


def _report(decoded: Decoded, culprit: str, error: Exception) -> None:
    decoded.failures.append(f"{culprit} failed with {type(error).__name__}: {error}")
    logger.error("%s failed, so this checkpoint lacks its score.", culprit, exc_info=error)
