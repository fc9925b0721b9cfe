"""Reordering an n-best list by a sentence-level metric. The order is Sockeye's, ties included."""

import re
from typing import Any

import sacrebleu

from sockeye_like.metrics.options import RerankSettings

#: The keys whose lists have an entry for each translation
_LISTS = ("translations", "scores", "translations_factors")
_NOT_COUNTED = re.compile("@@|[▁ ]")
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
    scores = [_score(nbest, place, reference, settings) for place in range(len(texts))]
    order = sorted(range(len(texts)), key=scores.__getitem__)[:: 1 if settings.metric == "isometric-lc" else -1]
    if settings.return_score:
        lists, nbest = lists | {"scores": scores}, nbest | {"score": scores[order[0]]}
    return {**nbest, **{key: [values[place] for place in order] for key, values in lists.items()}}


def _score(nbest: dict[str, Any], place: int, reference: str, settings: RerankSettings) -> float:
    text, metric = nbest["translations"][place], settings.metric
    if metric == "bleu":
        return float(sacrebleu.sentence_bleu(text, [reference], smooth_method="add-k").score)
    if metric == "chrf":
        return float(sacrebleu.sentence_chrf(text, [reference]).score)
    if not isinstance(nbest.get("text"), str):
        raise ValueError(f'{metric} needs the source as "text", which translate keeps with --json-input')
    length, source_length = (len(_NOT_COUNTED.sub("", line)) for line in (text, nbest["text"]))
    if metric == "isometric-lc":
        return 100 * abs(length - source_length) / max(1, source_length)
    gap = length / max(1, source_length) if metric == "isometric-ratio" else abs(length - source_length)
    try:
        cost = float(nbest["scores"][place][0])
    except (LookupError, TypeError, OverflowError) as error:
        raise ValueError(f'{metric} needs "scores", with a list of numbers for each translation') from error
    return (1 - settings.isometric_alpha) * cost + settings.isometric_alpha * (1 / (1 + gap))
