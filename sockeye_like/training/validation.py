"""Validation at a checkpoint: the loss on all that hold the model, then decoding and its metrics on rank zero."""

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from sockeye_like.core.protocols import CheckpointDecoder, Job, Loss, Metric, PlannedBatch, call_with
from sockeye_like.device.rng import reseed, restoring_buffers
from sockeye_like.storage.weights import on_cpu
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.memory import explaining_out_of_memory
from sockeye_like.training.progress import Meter
from sockeye_like.training.supervision.signals import Cancelled, StopSignal

logger = logging.getLogger(__name__)

_SAMPLES_SHOWN = 3

Scorer = Callable[[list[Any], list[Any]], float]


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
        self, job: Job, custom_metrics: Sequence[Metric], workers: Workers, stop: StopSignal, is_shared: bool
    ) -> None:
        """Unless the work `is_shared`, only rank zero runs the model."""
        self._job = job
        numbered = list(enumerate(job.validation))
        self._local_batches = numbered[workers.rank :: workers.count]
        if not is_shared:
            self._local_batches = numbered if workers.is_rank_zero else []
        self._may_differ_in_buffers = job.needs_checked_trace and is_shared and workers.count > 1
        self._custom_scorers = {metric.name: metric.function for metric in custom_metrics}
        #: The hypotheses and references of each of this worker's batches
        self._predicted: list[tuple[list[Any], list[Any]]] = []
        self._workers = workers
        self._stop = stop

    def loss(self) -> Meter | None:
        workers, local = self._workers, self._local_batches
        self._predicted = []
        with self._with_rank_zero_buffers() if self._may_differ_in_buffers else contextlib.nullcontext():
            losses = [self._loss_of(number, batch) for number, batch in local if not self._stop.number]
        is_cut_short = workers.gather_numbers([len(losses) < len(local)]).any()
        return None if is_cut_short else Meter.of(losses).summed_over(workers)

    def decode(self) -> Decoded | None:
        """Call it after `loss`. Without a decoder, custom metrics score what that pass has predicted."""
        workers, decoder = self._workers, self._job.decoder
        if decoder:
            return workers.broadcast_from_rank_zero(lambda: self._decode(decoder))
        if not self._job.predictions:
            return Decoded()
        shares, self._predicted = workers.gather(self._predicted), []
        batches = [batch for turn in itertools.zip_longest(*shares) for batch in turn if batch]
        hypotheses, references = ([prediction for batch in batches for prediction in batch[side]] for side in (0, 1))
        return workers.broadcast_from_rank_zero(
            lambda: self._score(Decoded(), self._custom_scorers, hypotheses, references)
        )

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

    @torch.no_grad()
    def _loss_of(self, number: int, planned: PlannedBatch) -> Loss:
        # A user's model may draw random numbers in evaluation too.
        reseed(self._workers.device, 0, f"validation {number}")
        task, batch = self._job.task, planned.load().to(self._workers.device)
        inputs = task.inputs(batch, False)
        with explaining_out_of_memory(inputs, self._job.batch_size_setting):
            outputs = call_with(task.model, inputs)
            if self._job.predictions:
                self._predicted.append(self._job.predictions(outputs, batch))
            return task.loss(outputs, batch)

    def _decode(self, decoder: CheckpointDecoder) -> Decoded | None:
        scorers = {**decoder.scorers, **self._custom_scorers}
        decoded = Decoded(scores=dict.fromkeys(scorers))
        start = time.perf_counter()
        try:
            decoded.outputs = decoder.decode(self._stop.cancel_if_received)
        except Cancelled:
            return None
        except Exception as error:
            _report(decoded, "The checkpoint decoder", error)
            return decoded
        seconds = time.perf_counter() - start
        decoded.scores |= {"decode-walltime": seconds, "avg-sec-per-sent": seconds / len(decoded.outputs)}
        hypotheses = [decoder.whole_words(line) for line in decoded.outputs]
        references = [decoder.whole_words(line) for line in decoder.references]
        if not self._score(decoded, scorers, hypotheses, references):
            return None
        for sample in list(zip(decoder.inputs, references, hypotheses, strict=True))[:_SAMPLES_SHOWN]:
            logger.info("  input:     %s\n  reference: %s\n  output:    %s", *sample)
        return decoded

    def _score(
        self, decoded: Decoded, scorers: Mapping[str, Scorer], hypotheses: list[Any], references: list[Any]
    ) -> Decoded | None:
        for name, scorer in scorers.items():
            if self._stop.number:
                return None
            try:
                decoded.scores[name] = _finite_score(scorer, hypotheses, references)
            except Exception as error:
                decoded.scores[name] = None
                _report(decoded, f"The metric {name}", error)
        return decoded


def _finite_score(scorer: Scorer, hypotheses: list[Any], references: list[Any]) -> float:
    score = float(scorer(list(hypotheses), list(references)))
    if not math.isfinite(score):
        raise ValueError(f"it returned {score}")
    return score


def _report(decoded: Decoded, culprit: str, error: Exception) -> None:
    decoded.failures.append(f"{culprit} failed with {type(error).__name__}: {error}")
    logger.error("%s failed, so this checkpoint lacks its score.", culprit, exc_info=error)
