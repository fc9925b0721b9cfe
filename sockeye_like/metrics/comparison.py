"""Comparing systems' output files with references."""

import functools
import logging
import statistics
from collections.abc import Iterator, Sequence

from sockeye_like.core.errors import UserError, shown_as_text
from sockeye_like.core.metric_names import CORPUS_METRICS
from sockeye_like.data.audio.corpora import is_manifest, read_manifest
from sockeye_like.data.tables.formats import read_plain_lines
from sockeye_like.metrics.bleu import bleu
from sockeye_like.metrics.checks import FaultCounts, faults_of, usual_ratio_of
from sockeye_like.metrics.error_rates import WordErrors, normalized
from sockeye_like.metrics.options import EvaluateSettings
from sockeye_like.metrics.scores import MOST_CHARACTERS, choose_tokenizer, paired_p_value
from sockeye_like.metrics.table import corpus_metric
from sockeye_like.storage.lines import is_blank
from sockeye_like.tokenizers.splitters import join_marked_subwords

logger = logging.getLogger(__name__)


class Comparison:
    def __init__(self, settings: EvaluateSettings) -> None:
        paths = [*settings.references, *(settings.hypotheses or [None]), *filter(None, [settings.source])]
        listed = {path: _transcripts(path, settings.encoding, settings.target_lang) for path in settings.references}
        files = [listed.get(path or "") or list(read_plain_lines(path, settings.encoding)) for path in paths]
        files = _aligned(paths, files, settings.not_strict)
        self.sources = files.pop() if settings.source else []
        self.reference_names, self.names = settings.references, settings.hypotheses or ("standard input",)
        #: For each system, the checks that each of its lines fails. It is empty without sources.
        self.faults = [
            _faults(name, self.sources, lines, files[0])
            for name, lines in zip(self.names, files[len(settings.references) :], strict=True)
            if self.sources
        ]
        if settings.normalize:
            files = [list(map(normalized, lines)) for lines in files]
        self.references, self.systems = files[: len(settings.references)], files[len(settings.references) :]
        self.tokenizer = settings.tokenize
        if not settings.given("tokenize"):
            self.tokenizer = choose_tokenizer(self.references[0], settings.target_lang)
            logger.info("The tokenizer %s suits these references. --tokenize chooses another.", self.tokenizer)
        self._columns = ("wer", "cer") if any(listed.values()) and not settings.given("metrics") else settings.metrics
        self.metrics = {name: corpus_metric(name, self.tokenizer) for name in self._columns}
        if "bleu" in self.metrics:
            self.metrics["bleu"] = bleu(self.tokenizer, settings.offset)
        for name, metric in self.metrics.items():
            if metric.needs_sources and not settings.source:
                raise UserError(f"The metric {name} needs --source, the text that was translated.")
        if quadratic := [name for name in self.metrics if CORPUS_METRICS[name].is_quadratic]:
            _check_lengths([*self.reference_names, *self.names], files, quadratic)
        #: For each system and metric, the numbers of each line
        self.counts = [
            {name: metric.counts(system, self.references, self.sources) for name, metric in self.metrics.items()}
            for system in self.systems
        ]
        for name, metric in self.metrics.items():
            if metric.signature:
                logger.info("%s signature: %s", name, metric.signature())
        #: The errors of each system, or none unless the word error rate is among the metrics
        self.word_errors: list[WordErrors] = []
        for name, system in zip(self.names, self.systems, strict=True) if "wer" in self.metrics else ():
            self.word_errors.append(WordErrors.of(system, self.references, self.metrics["wer"].split))
            logger.info("Word errors of %s: %s.", name, self.word_errors[-1])

    def score(self, system: int, name: str) -> float:
        return self.metrics[name].score(self.counts[system][name].sum(0).tolist())

    @functools.cached_property
    def p_values(self) -> dict[int, dict[str, float]]:
        """The p-value of each later system against the first, by metric."""
        baseline = self.counts[0]
        return {
            system: {key: paired_p_value(metric, baseline[key], counts[key]) for key, metric in self.metrics.items()}
            for system, counts in enumerate(self.counts[1:], 1)
        }

    def for_programs(self, by_sentence: bool) -> Iterator[str]:
        """Sockeye's line of means and deviations, and for several systems the table."""
        logger.info("%s", "\t".join(f"{name}\t(deviation)" for name in self._columns))
        if by_sentence:
            yield from (_columns([scores]) for _, _, scores in self._sentences())
            return
        for name, *scores in self._table()[1:] if len(self.systems) > 1 else ():
            logger.info("%s: %s", name, ", ".join(map(" ".join, zip(self._columns, scores[::2], strict=True))))
        yield _columns([[self.score(system, name) for name in self._columns] for system in range(len(self.systems))])
        if len(self.systems) > 1:
            yield from ["", *map("\t".join, self._table())]

    def for_people(self, by_sentence: bool) -> Iterator[str]:
        rows = self._table()
        if by_sentence:
            rows = [["system", "line", *self._columns]]
            rows += [[name, str(line), *(f"{score:.3f}" for score in row)] for name, line, row in self._sentences()]
        rows = [list(map(shown_as_text, row)) for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for first, *rest in rows:
            yield "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])

    def _table(self) -> list[list[str]]:
        has_tests = len(self.systems) > 1
        rows = [["system"], *([name] for name in self.names)]
        for name in self._columns:
            rows[0] += [name, "p"] if has_tests else [name]
            for system, row in enumerate(rows[1:]):
                row.append(f"{self.score(system, name):.3f}")
                if has_tests:
                    row.append(f"{self.p_values[system][name]:.4f}" if system else "-")
        return rows

    def _sentences(self) -> Iterator[tuple[str, int, list[float]]]:
        for name, counts in zip(self.names, self.counts, strict=True):
            for line in range(len(self.references[0])):
                yield name, line + 1, [self.metrics[key].score(counts[key][line].tolist()) for key in self._columns]


def _faults(
    name: str, sources: Sequence[str], outputs: Sequence[str], references: Sequence[str]
) -> list[tuple[str, ...]]:
    """The references tell how long a translation is, and which lines are rightly copied."""
    ratio, counts, faults = usual_ratio_of(sources, references), FaultCounts(), list[tuple[str, ...]]()
    for number, (source, output, reference) in enumerate(zip(sources, outputs, references, strict=True), 1):
        given, written = map(join_marked_subwords, (source, output))
        faults.append(faults_of(given, written, usual_ratio=ratio, may_copy=source == reference))
        counts.add(number, faults[-1])
    found = f": {counts}" if counts.lines else ""
    logger.info("%s: %s of %s lines fail a check%s.", name, f"{counts.lines:,}", f"{len(sources):,}", found)
    return faults


def _transcripts(path: str, encoding: str, language: str | None) -> list[str]:
    """The texts of a speech manifest, or none if the file is plain text."""
    if not is_manifest(path, encoding):
        return []
    return [recording.text for recording in read_manifest(path, encoding, True, direction=(None, language))]


def _check_lengths(names: Sequence[str], files: Sequence[Sequence[str]], metrics: Sequence[str]) -> None:
    for name, lines in zip(names, files, strict=True):
        for number, line in enumerate(lines, 1):
            if len(line) > MOST_CHARACTERS:
                raise UserError(
                    f"{name}, line {number} has {len(line):,} characters, and the limit for {' and '.join(metrics)} "
                    f"is {MOST_CHARACTERS:,}. Split the line, or choose other --metrics."
                )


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
