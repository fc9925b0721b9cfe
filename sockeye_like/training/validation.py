"""Validation at a checkpoint: the loss on all workers, then decoding and its metrics on the primary."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from sockeye_like.core.protocols import CheckpointDecoder, Job, Loss, Metric, PlannedBatch, call_with
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.memory import explaining_out_of_memory
from sockeye_like.training.progress import Tally
from sockeye_like.training.signals import Cancelled, StopSignal

logger = logging.getLogger(__name__)

_SAMPLES_SHOWN = 3


@dataclass
class Decoded:
    outputs: list[str] | None = None
    #: None for a score that could not be computed
    scores: dict[str, float | None] = field(default_factory=dict)
    #: What went wrong, in a line each
    failures: list[str] = field(default_factory=list)


class Validator:
    """Its methods need the model in evaluation mode, and return None where a signal has cut them short."""

    def __init__(self, job: Job, custom_metrics: Sequence[Metric], workers: Workers, stop: StopSignal) -> None:
        self._job = job
        self._custom_metrics = custom_metrics
        self._workers = workers
        self._stop = stop

    def loss(self) -> Tally | None:
        workers = self._workers
        own = self._job.validation[workers.rank :: workers.count]
        losses = [self._loss_of(batch) for batch in own if not self._stop.number]
        cut_short, *numbers = (
            workers.gather_numbers([len(losses) < len(own), *Tally.of(losses).numbers]).sum(0).tolist()
        )
        return None if cut_short else Tally(*numbers)

    def decode(self) -> Decoded | None:
        decoder = self._job.decoder
        return self._workers.on_primary(lambda: self._decode(decoder)) if decoder else Decoded()

    @torch.no_grad()
    def _loss_of(self, planned: PlannedBatch) -> Loss:
        task, batch = self._job.task, planned.load().to(self._workers.device)
        inputs = task.inputs(batch, False)
        with explaining_out_of_memory(inputs, self._job.batch_size_setting):
            return task.loss(call_with(task.model, inputs), batch)

    def _decode(self, decoder: CheckpointDecoder) -> Decoded | None:
        scorers = {**decoder.scorers, **{metric.name: metric.function for metric in self._custom_metrics}}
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
        for name, scorer in scorers.items():
            if self._stop.number:
                return None
            try:
                decoded.scores[name] = _finite_score(scorer, hypotheses, references)
            except Exception as error:
                _report(decoded, f"The metric {name}", error)
        for sample in list(zip(decoder.inputs, references, hypotheses, strict=True))[:_SAMPLES_SHOWN]:
            logger.info("  input:     %s\n  reference: %s\n  output:    %s", *sample)
        return decoded


def _finite_score(
    scorer: Callable[[list[str], list[str]], float], hypotheses: list[str], references: list[str]
) -> float:
    score = float(scorer(list(hypotheses), list(references)))
    if not math.isfinite(score):
        raise ValueError(f"it returned {score}")
    return score


def _report(decoded: Decoded, culprit: str, error: Exception) -> None:
    decoded.failures.append(f"{culprit} failed with {type(error).__name__}: {error}")
    logger.error("%s failed, so this checkpoint lacks its score.", culprit, exc_info=error)
