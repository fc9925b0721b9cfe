"""One self-contained page that shows how systems score, and where they differ."""

import html
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from rapidfuzz.distance import LCSseq

from sockeye_like.core.errors import shown_as_text
from sockeye_like.core.languages import UNIT
from sockeye_like.metrics.comparison import Comparison
from sockeye_like.metrics.scores import composed, confidence_interval, corpus_metrics, word_count

_LINES_SHOWN, _LENGTH_GROUPS, _ERRORS_SHOWN = 10, 5, 15
#: Shown of a line
_MOST_CHARACTERS = 3000
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Evaluation</title>
<style>
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; margin: .5rem 0 1rem }
th, td { padding: .3rem .8rem; border-bottom: 1px solid #8884; text-align: right; vertical-align: top }
th:first-child, .lines td:last-child { text-align: left }
td { font-variant-numeric: tabular-nums }
.lines { width: 100% } .lines td:last-child { width: 100% }
dl { display: grid; grid-template-columns: fit-content(12rem) 1fr; gap: 0 .8rem; margin: 0 }
dd { margin: 0; text-align: start } dd, dt, h2 { overflow-wrap: anywhere }
dt, small { opacity: .7 }
summary { cursor: pointer; font-weight: 600; margin-top: .6rem }
ins { background: #e8590c44; text-decoration: underline }
del { background: #1c7ed644; text-decoration: underline dotted }
</style>
<h1>Evaluation</h1>
"""


def page(comparison: Comparison) -> str:
    systems = (part for number in range(len(comparison.systems)) for part in _lines_of(comparison, number))
    return "\n".join(
        [_HEAD, *_scores(comparison), *_by_length(comparison), *_word_errors(comparison), *systems, "</html>\n"]
    )


def _scores(comparison: Comparison) -> Iterator[str]:
    yield f"<p>{len(comparison.references[0]):,} lines, against {_text(', '.join(comparison.reference_names))}.</p>"
    rows = []
    for number, (name, counts) in enumerate(zip(comparison.names, comparison.counts, strict=True)):
        cells = []
        for key, metric in comparison.metrics.items():
            low, high = confidence_interval(metric, counts[key])
            test = f"<br><small>p = {comparison.p_values[number][key]:.4f}</small>" if number else ""
            cells.append(f"<b>{comparison.score(number, key):.2f}</b> <small>{low:.2f} to {high:.2f}</small>{test}")
        rows.append([_text(name), *cells])
    yield "<h2>Scores</h2>" + _table(["system", *comparison.metrics], rows)
    notes = ["Ranges are 95% confidence intervals, by bootstrap resampling of the lines."]
    if len(rows) > 1:
        notes.append("p tests the difference from the first system, by paired approximate randomization.")
    notes += [_text(f"{key}: {one.signature()}") for key, one in comparison.metrics.items() if one.signature]
    yield f"<p><small>{'<br>'.join(notes)}</small></p>"


def _by_length(comparison: Comparison) -> Iterator[str]:
    lengths = np.array(list(map(word_count(comparison.tokenizer), comparison.references[0])))
    edges = np.unique(np.quantile(lengths, np.arange(1, _LENGTH_GROUPS) / _LENGTH_GROUPS, method="lower"))
    numbers = np.searchsorted(edges, lengths)
    groups = [numbers == number for number in np.unique(numbers)]
    titles = [
        " to ".join(map(str, dict.fromkeys((lengths[own].min(), lengths[own].max()))))
        + f"<br><small>{own.sum():,} lines</small>"
        for own in groups
    ]
    yield "<h2>Scores by length</h2><p>Lines are grouped by the number of words in the reference.</p>"
    for key, metric in comparison.metrics.items():
        rows = [
            [_text(name), *(f"{metric.score(counts[key][own].sum(0).tolist()):.2f}" for own in groups)]
            for name, counts in zip(comparison.names, comparison.counts, strict=True)
        ]
        yield _table([key, *titles], rows)


def _word_errors(comparison: Comparison) -> Iterator[str]:
    if comparison.word_errors:
        yield "<h2>Commonest word errors</h2><p>The reference's word comes first.</p>"
    for name, errors in zip(comparison.names, comparison.word_errors, strict=False):
        kinds = errors.kinds()
        columns = [
            [
                f"{' → '.join(f'<bdi>{_text(word)}</bdi>' for word in pair if word)} <small>{count:,}</small>"
                for pair, count in own.most_common(_ERRORS_SHOWN)
            ]
            for own in kinds.values()
        ]
        rows = [[str(rank), *cells] for rank, cells in enumerate(itertools.zip_longest(*columns, fillvalue=""), 1)]
        yield _table([_text(name), *(f"{own.total():,} {kind}" for kind, own in kinds.items())], rows)


def _lines_of(comparison: Comparison, number: int) -> Iterator[str]:
    """Lines are ranked by chrF, since BLEU is 0 for many single sentences."""
    scores = _line_scores(comparison, number)
    order, shown = np.argsort(scores, kind="stable"), min(_LINES_SHOWN, (len(scores) + 1) // 2)
    yield f"<h2>{_text(comparison.names[number])}</h2>"
    yield "<p>Marked: <del>words that the output lacks</del>, and <ins>words that the reference lacks</ins>.</p>"
    yield _lines("Worst lines", comparison, order[:shown], [number], scores, "chrF", is_open=True)
    yield _lines("Best lines", comparison, order[::-1][:shown], [number], scores, "chrF")
    if number:
        gains, first = scores - _line_scores(comparison, 0), _text(comparison.names[0])
        for title, sign in ((f"Largest gains over {first}", 1), (f"Largest losses against {first}", -1)):
            lines = [line for line in np.argsort(-sign * gains, kind="stable")[:_LINES_SHOWN] if sign * gains[line] > 0]
            yield _lines(title, comparison, lines, [0, number], gains, "chrF change") if lines else ""


def _line_scores(comparison: Comparison, number: int) -> np.ndarray:
    chrf, counts = corpus_metrics("none")["chrf"], comparison.counts[number].get("chrf")
    counts = chrf.counts(comparison.systems[number], comparison.references) if counts is None else counts
    return np.array([chrf.score(line.tolist()) for line in counts])


def _lines(
    title: str,
    comparison: Comparison,
    lines: Iterable[int],
    systems: Sequence[int],
    scores: np.ndarray,
    score_name: str,
    is_open: bool = False,
) -> str:
    rows = []
    for line in lines:
        marked = [_marked(comparison.references[0][line], comparison.systems[number][line]) for number in systems]
        entries = [("source", _text(_shortened(comparison.sources[line])))] if comparison.sources else []
        entries.append(("reference", marked[-1][0]))
        for number, (_, output) in zip(systems, marked, strict=True):
            entries.append((_text(comparison.names[number]) if len(systems) > 1 else "output", output))
        listed = "".join(f'<dt>{name}</dt><dd dir="auto">{text}</dd>' for name, text in entries)
        rows.append([str(line + 1), f"{scores[line]:.1f}", f"<dl>{listed}</dl>"])
    table = _table(["line", score_name, ""], rows, "lines")
    return f"<details{' open' if is_open else ''}><summary>{title}</summary>{table}</details>"


def _marked(reference: str, output: str) -> list[str]:
    """Both, with the words that only one of them has marked."""
    texts = [composed(_shortened(text)) for text in (reference, output)]
    units = [list(UNIT.finditer(text)) for text in texts]
    wanted, found = ([unit[0] for unit in own] for own in units)
    changes = LCSseq.opcodes(wanted, found).as_list()
    results = []
    for side, (text, own, tag) in enumerate(zip(texts, units, ("del", "ins"), strict=True)):
        parts, done = [], 0
        for kind, *ranges in changes:
            if kind != "equal" and (changed := own[ranges[2 * side] : ranges[2 * side + 1]]):
                start, end = changed[0].start(), changed[-1].end()
                parts.append(f"{_text(text[done:start])}<{tag}>{_text(text[start:end])}</{tag}>")
                done = end
        results.append("".join(parts) + _text(text[done:]))
    return results


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]} …"


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]], style: str = "") -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{title}</th>" for title in titles)
    body = "\n".join(f"<tr><th>{row[0]}</th>{''.join(f'<td>{cell}</td>' for cell in row[1:])}</tr>" for row in rows)
    return f'<table class="{style}"><tr>{head}</tr>\n{body}</table>'


def _text(text: str) -> str:
    return html.escape(shown_as_text(text))
