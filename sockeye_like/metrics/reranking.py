"""Reordering an n-best list by a sentence-level metric. Translations that tie keep their order."""

import functools
import re
from typing import Any

from sockeye_like.core.metric_names import CORPUS_METRICS
from sockeye_like.metrics.isometric import characters
from sockeye_like.metrics.options import RerankSettings
from sockeye_like.metrics.scores import MOST_CHARACTERS, choose_tokenizer
from sockeye_like.metrics.table import corpus_metric

#: The keys whose lists have an entry for each translation
_LISTS = ("translations", "scores", "translations_factors")
_metric = functools.cache(corpus_metric)
_NO_TEXT = re.compile("[\n\ud800-\udfff]")


def reranked(nbest: Any, reference: str, settings: RerankSettings) -> dict[str, Any]:
    """`nbest` is a line of translate's JSON output. Raises ValueError, with the cause."""
    texts = nbest.get("translations") if isinstance(nbest, dict) else None
    if not isinstance(texts, list) or not all(isinstance(text, str) and not _NO_TEXT.search(text) for text in texts):
        raise ValueError('it has no "translations" that are lines of text')
    lists = {key: nbest[key] for key in _LISTS if key in nbest}
    if not all(isinstance(values, list) and len(values) == len(texts) for values in lists.values()):
        raise ValueError(f"{' and '.join(lists)} must be lists of one length")
    if len(texts) < 2:
        return dict(nbest)
    spec = CORPUS_METRICS.get(settings.metric)
    scores = _scores(nbest, reference, settings.metric) if spec else _mixed_with_costs(nbest, settings)
    order = sorted(range(len(texts)), key=scores.__getitem__, reverse=not spec or spec.higher_is_better)
    if order[0] and "translation" in nbest:
        nbest = {key: value for key, value in nbest.items() if key != "faults"} | _as_best(lists, order[0])
    if settings.return_score:
        lists, nbest = lists | {"scores": scores}, nbest | {"score": scores[order[0]]}
    return {**nbest, **{key: [values[place] for place in order] for key, values in lists.items()}}


def _as_best(lists: dict[str, list[Any]], place: int) -> dict[str, Any]:
    """The keys that repeat the first translation's entries beside the lists."""
    text, scores, factors = (lists[key][place] if key in lists else None for key in _LISTS)
    best = {"translation": text} | (factors if isinstance(factors, dict) else {})
    for number, score in enumerate(scores if isinstance(scores, list) else [scores] * (scores is not None)):
        best[f"factor{number}_score" if number else "score"] = score
    return best


def _scores(nbest: dict[str, Any], reference: str, name: str) -> list[float]:
    metric, texts = _metric(name, choose_tokenizer([reference], is_raw=True)), nbest["translations"]
    if CORPUS_METRICS[name].is_quadratic and max(map(len, [reference, *texts])) > MOST_CHARACTERS:
        raise ValueError(f"{name} takes lines of at most {MOST_CHARACTERS:,} characters")
    return metric.of_candidates(texts, reference, _source(nbest, name) if metric.needs_sources else "")


def _mixed_with_costs(nbest: dict[str, Any], settings: RerankSettings) -> list[float]:
    """These two weigh length against the model's own scores, and so are no metrics of the text."""
    name, alpha = settings.metric, settings.isometric_alpha
    wanted, lengths = characters(_source(nbest, name)), map(characters, nbest["translations"])
    gaps = [length / max(1, wanted) if name == "isometric-ratio" else abs(length - wanted) for length in lengths]
    try:
        costs = [float(scores[0]) for scores in nbest["scores"]]
    except (LookupError, TypeError, OverflowError) as error:
        raise ValueError(f'{name} needs "scores", with a list of numbers for each translation') from error
    return [alpha / (1 + gap) - (1 - alpha) * cost for cost, gap in zip(costs, gaps, strict=True)]


def _source(nbest: dict[str, Any], name: str) -> str:
    if not isinstance(source := nbest.get("text"), str):
        raise ValueError(f'{name} needs the source as "text", which translate keeps with --json-input')
    return source
