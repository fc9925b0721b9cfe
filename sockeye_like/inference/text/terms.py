"""Getting a glossary's missing terms into a translation, on any engine, in a form that the model chooses."""

import dataclasses
import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sockeye_like.core.languages import UNIT
from sockeye_like.core.results import Translation
from sockeye_like.inference.options import SearchOptions
from sockeye_like.inference.text.drafts import Draft, Drafter

#: If no word loses so much log-probability without a term's source, the model has left that out.
_LEAST_LOSS = 2.0
#: The term is then scored in the place of so many words. The search goes on from the best few places.
_PLACES_SCORED, _PLACES_SEARCHED = 12, 3
_MOST_INSERTIONS = 8


class _Candidate(NamedTuple):
    lacking: list[str]
    faults: int
    draft: Draft
    translation: Translation

    @property
    def rank(self) -> tuple[int, int, float]:
        return len(self.lacking), self.faults, self.translation.score


def with_terms(drafter: Drafter, drafts: Sequence[Draft]) -> Iterator[list[Translation]]:
    """Each sentence's likeliest translations that have its terms, as far as it finds any.

    They come from a wider beam, from showing the terms to a model that has learned them, and from going on after a
    term that is put in the place of a word. All are scored on the plain source, which best tells a wrong ending.
    """
    pools = [[_candidate(drafter, draft, draft.translations[0])] for draft in drafts]

    def search(trials: Sequence[tuple[list[_Candidate], Draft]], options: SearchOptions) -> None:
        drafter.run([trial for _, trial in trials], options)
        for pool, trial in trials:
            pool += _rescored(drafter, trial, pool[0])

    ways = dict.fromkeys((False, drafter.translator.traits.takes_terms))
    search(
        [(pool, dataclasses.replace(pool[0].draft, is_annotated=way)) for pool in pools for way in ways], drafter.wider
    )
    starts = [(pool, pool[0]) for pool in pools]
    for _ in range(_MOST_INSERTIONS):
        search([(pool, trial) for pool, start in starts for trial in _insertions(drafter, start)], drafter.options)
        bests = [min(pool, key=lambda candidate: candidate.rank) for pool, _ in starts]
        pairs = zip(starts, bests, strict=True)
        starts = [(pool, best) for (pool, start), best in pairs if 0 < len(best.lacking) < len(start.lacking)]
    for pool in pools:
        different = dict[str, _Candidate]()
        for candidate in sorted(pool, key=lambda candidate: candidate.rank):
            different.setdefault(candidate.translation.text, candidate)
        # Only those that are chosen get their spans, which is the costly part.
        chosen = list(different.values())[: drafter.options.nbest_size]
        yield [drafter.finished(best.draft, [best.translation])[0] for best in chosen]


def _candidate(drafter: Drafter, draft: Draft, translation: Translation) -> _Candidate:
    faults = set(drafter.faults_of(draft, draft.request.text, translation.text)) - {"term"}
    return _Candidate(drafter.lacking(draft, translation.text), len(faults), draft, translation)


def _rescored(drafter: Drafter, trial: Draft, free: _Candidate) -> list[_Candidate]:
    """The translations of a trial that are worth keeping, with their scores for the plain sentence."""
    prefix = trial.request.target_prefix if free.draft.request.target_prefix else ""
    request = dataclasses.replace(trial.request, target_prefix=prefix)
    plain = dataclasses.replace(trial, request=request, is_annotated=False)
    found = [_candidate(drafter, plain, translation) for translation in trial.translations]
    found = [candidate for candidate in found if len(candidate.lacking) < max(1, len(free.lacking))]
    # The tokens lack a prefix that is dropped, so they cannot be scored.
    if not (trial.is_annotated and found) or (prefix and not request.keep_target_prefix):
        return found
    translator, shown = drafter.translator, drafter.shown(plain)
    rows = translator.token_log_probabilities([(shown, candidate.translation.tokens) for candidate in found])
    penalties, length = translator.penalties(drafter.options.penalties), drafter.input_length(plain)
    for place, row in enumerate(rows):
        translation = dataclasses.replace(found[place].translation, score=penalties.cost(sum(row), len(row), length))
        found[place] = found[place]._replace(translation=translation)
    return found


def _insertions(drafter: Drafter, start: _Candidate) -> Iterator[Draft]:
    """Drafts that must begin as the translation does, up to a word whose place the first missing term takes."""
    draft, text, translator = start.draft, start.translation.text, drafter.translator
    if not (start.lacking and draft.glossary and translator.tokenizers.takes_raw_text) or draft.request.target_prefix:
        return
    shown, split = drafter.shown(draft), translator.tokenizers.target.splitter.split
    terms = draft.glossary.terms_in(shown.text, translator.traits.direction[0])
    if not (term := next((term for term in terms if term.translation == start.lacking[0]), None)):
        return
    places = [unit.start() for unit in UNIT.finditer(text) if unit[0][0].isalnum()] or [0]
    tokens = split(text)
    tokens_before = {place: min(len(split(text[:place])), len(tokens)) for place in places}

    def prefix_at(place: int) -> str:
        return text[:place] + term.translation if place else term.translation[0].upper() + term.translation[1:]

    # The words that become unlikely without the source's term are what the model has made of it.
    without = dataclasses.replace(shown, text=shown.text[: term.start] + shown.text[term.end :])
    if not (rows := translator.token_log_probabilities([(shown, tokens), (without, tokens)])):
        return
    losses = np.add.reduceat(np.subtract(rows[0], rows[1]), list(tokens_before.values()))
    if losses.max() > _LEAST_LOSS:
        scores = {place: loss for place, loss in zip(places, losses, strict=True) if loss > losses.max() / 2}
    else:
        near = sorted(places, key=lambda place: abs(place - term.start * len(text) / len(shown.text)))[:_PLACES_SCORED]
        rows = translator.token_log_probabilities([(shown, split(prefix_at(place))) for place in near])
        scores = {place: sum(row[tokens_before[place] : -1]) for place, row in zip(near, rows, strict=False)}
    for place in heapq.nlargest(_PLACES_SEARCHED, scores, scores.__getitem__):
        request = dataclasses.replace(draft.request, target_prefix=prefix_at(place), keep_target_prefix=True)
        yield dataclasses.replace(draft, request=request)
