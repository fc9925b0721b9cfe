"""Comparing systems' output files with references."""

import logging
import statistics
from collections.abc import Iterator, Sequence

from sockeye_like.config.commands import EvaluateSettings
from sockeye_like.core.errors import UserError
from sockeye_like.data.lines import is_blank, read_lines
from sockeye_like.metrics.scores import corpus_metrics, paired_p_value

logger = logging.getLogger(__name__)


def report(settings: EvaluateSettings) -> Iterator[str]:
    """Sockeye's line of means and deviations, and for several systems a table that compares each with the first."""
    names = [*settings.references, *(settings.hypotheses or [None])]
    files = _aligned(names, [list(read_lines(name, settings.encoding)) for name in names], settings.not_strict)
    references, systems = files[: len(settings.references)], files[len(settings.references) :]
    known = corpus_metrics(settings.tokenize, settings.offset)
    metrics = [known[name] for name in settings.metrics]
    counts = [[metric.counts(system, references) for metric in metrics] for system in systems]
    for name, metric in zip(settings.metrics, metrics, strict=True):
        if metric.signature:
            logger.info("%s signature: %s", name, metric.signature())
    logger.info("%s", "\t".join(f"{name}\t(deviation)" for name in settings.metrics))
    if settings.sentence:
        for system in counts:
            for line in zip(*system, strict=True):
                yield _columns([[metric.score(own.tolist()) for metric, own in zip(metrics, line, strict=True)]])
        return
    scores = [[metric.score(own.sum(0).tolist()) for metric, own in zip(metrics, one, strict=True)] for one in counts]
    yield _columns(scores)
    if len(systems) > 1:
        yield "\nsystem\t" + "\t".join(f"{name}\tp" for name in settings.metrics)
        for path, own_scores, own in zip(settings.hypotheses, scores, counts, strict=True):
            tests = zip(metrics, counts[0], own, strict=True)
            p_values = ["-" if own is counts[0] else f"{paired_p_value(*test):.4f}" for test in tests]
            yield "\t".join([path, *(f"{score:.3f}\t{p}" for score, p in zip(own_scores, p_values, strict=True))])


def _columns(systems: Sequence[Sequence[float]]) -> str:
    return "\t".join(
        f"{statistics.fmean(scores):.3f}\t{f'{statistics.stdev(scores):.3f}' if len(scores) > 1 else '(-)'}"
        for scores in zip(*systems, strict=True)
    )


def _aligned(names: Sequence[str | None], files: list[list[str]], not_strict: bool) -> list[list[str]]:
    """Blank lines at the end of a longer file are no reason to refuse it."""
    shortest = min(map(len, files))
    counts = ", ".join(f"{name or 'standard input'} has {len(lines)}" for name, lines in zip(names, files, strict=True))
    if not shortest:
        raise UserError(f"There are no lines to score: {counts}.")
    if not all(is_blank(line) for lines in files for line in lines[shortest:]):
        if not not_strict:
            raise UserError(f"The files must match line for line, but {counts}. --not-strict scores what they share.")
        logger.warning("Only the first %d lines are scored: %s.", shortest, counts)
    return [lines[:shortest] for lines in files]
