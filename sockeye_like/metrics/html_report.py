"""One self-contained page that shows how systems score, and where they differ. html_report.html is its template."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jinja2
import numpy as np
from rapidfuzz.distance import LCSseq

from sockeye_like.core.errors import shown_as_text
from sockeye_like.core.languages import UNIT
from sockeye_like.core.metric_names import CORPUS_METRICS
from sockeye_like.metrics.checks import FAULTS
from sockeye_like.metrics.chrf import chrf
from sockeye_like.metrics.comparison import Comparison
from sockeye_like.metrics.error_rates import WordErrors
from sockeye_like.metrics.scores import composed, confidence_interval, word_count

_LINES_SHOWN, _LENGTH_GROUPS, _ERRORS_SHOWN, _CHARACTERS_SHOWN = 10, 5, 15, 3000
_FAULTS_SHOWN = 200

#: The parts of a text, each with the tag that marks it: del, ins or none
_Marked = list[tuple[str, str]]


class _Example(NamedTuple):
    line: int
    score: float
    #: The source, the reference and the outputs, each with its label
    texts: list[tuple[str, _Marked]]


def page(comparison: Comparison) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sockeye_like", "metrics"),
        autoescape=True,
        finalize=lambda value: shown_as_text(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["thousands"] = "{:,}".format
    environment.globals.update(zip=zip, interval=confidence_interval, commonest=_commonest, sections=_sections)
    template = environment.get_template("html_report.html")
    return template.render(comparison=comparison, specs=CORPUS_METRICS, length_groups=list(_length_groups(comparison)))


def _length_groups(comparison: Comparison) -> Iterator[tuple[str, np.ndarray]]:
    """The range of lengths of each group, and its lines."""
    lengths = np.array(list(map(word_count(comparison.tokenizer), comparison.references[0])))
    edges = np.unique(np.quantile(lengths, np.arange(1, _LENGTH_GROUPS) / _LENGTH_GROUPS, method="lower"))
    groups = np.searchsorted(edges, lengths)
    for group in np.unique(groups):
        lines = np.flatnonzero(groups == group)
        shortest, longest = lengths[lines].min(), lengths[lines].max()
        yield f"{shortest} to {longest}" if shortest < longest else str(shortest), lines


def _commonest(errors: WordErrors) -> Iterable[object]:
    """A row for each rank, with the words and the count of an error of each kind."""
    columns = (pairs.most_common(_ERRORS_SHOWN) for pairs in errors.kinds().values())
    return itertools.zip_longest(*columns, fillvalue=((), 0))


def _sections(comparison: Comparison, system: int) -> Iterator[tuple[str, str, list[_Example]]]:
    """The title, the name of the score and the examples of each list of a system's lines."""
    scores = _line_scores(comparison, system)
    order, shown = np.argsort(scores, kind="stable"), min(_LINES_SHOWN, (len(scores) + 1) // 2)
    for name, described in FAULTS.items() if comparison.faults else ():
        if lines := [line for line, faults in enumerate(comparison.faults[system]) if name in faults]:
            cut = f", of which the first {_FAULTS_SHOWN}" if len(lines) > _FAULTS_SHOWN else ""
            title = f"Lines {described}: {len(lines):,}{cut}"
            yield title, "chrF", [_example(comparison, line, [system], scores[line]) for line in lines[:_FAULTS_SHOWN]]
    for title, ranked in (("Worst lines", order), ("Best lines", order[::-1])):
        yield title, "chrF", [_example(comparison, line, [system], scores[line]) for line in ranked[:shown]]
    if system:
        gains, first = scores - _line_scores(comparison, 0), comparison.names[0]
        for title, sign in ((f"Largest gains over {first}", 1), (f"Largest losses against {first}", -1)):
            lines = [line for line in np.argsort(-sign * gains, kind="stable")[:_LINES_SHOWN] if sign * gains[line] > 0]
            if lines:
                yield title, "chrF change", [_example(comparison, line, [0, system], gains[line]) for line in lines]


def _line_scores(comparison: Comparison, system: int) -> np.ndarray:
    """Lines are ranked by chrF, since BLEU is 0 for many single sentences."""
    metric, counts = chrf(comparison.tokenizer), comparison.counts[system].get("chrf")
    counts = metric.counts(comparison.systems[system], comparison.references) if counts is None else counts
    return np.array([metric.score(line.tolist()) for line in counts])


def _example(comparison: Comparison, line: int, systems: Sequence[int], score: float) -> _Example:
    marked = [_marked(comparison.references[0][line], comparison.systems[system][line]) for system in systems]
    texts = [("source", [(_shortened(comparison.sources[line]), "")])] if comparison.sources else []
    texts.append(("reference", marked[-1][0]))
    for system, (_, output) in zip(systems, marked, strict=True):
        texts.append((comparison.names[system] if len(systems) > 1 else "output", output))
    return _Example(line + 1, score, texts)


def _marked(reference: str, output: str) -> list[_Marked]:
    """Mark the words that only one of the two texts has."""
    texts = [composed(_shortened(text)) for text in (reference, output)]
    units = [list(UNIT.finditer(text)) for text in texts]
    wanted, given = ([unit[0] for unit in matches] for matches in units)
    changes, results = LCSseq.opcodes(wanted, given).as_list(), []
    for side, (text, matches, tag) in enumerate(zip(texts, units, ("del", "ins"), strict=True)):
        parts, done = [], 0
        for kind, *ranges in changes:
            if kind != "equal" and (changed := matches[ranges[2 * side] : ranges[2 * side + 1]]):
                start, end = changed[0].start(), changed[-1].end()
                parts += [(text[done:start], ""), (text[start:end], tag)]
                done = end
        results.append([*parts, (text[done:], "")])
    return results


def _shortened(text: str) -> str:
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]} …"
