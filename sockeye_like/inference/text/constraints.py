"""Sharing a line's required phrases out among its sentences."""

import dataclasses
import heapq
import math
from collections.abc import Sequence

from sockeye_like.core.errors import UserError
from sockeye_like.inference.text.drafts import Draft, Drafter, with_phrases
from sockeye_like.inference.text.requests import Phrases, Request

#: A constraint on a paragraph is searched for in so many of its sentences, whose fit is this near to the best one's.
_SENTENCES_TRIED, _FIT_MARGIN = 3, 13.0


def constrain(drafter: Drafter, line: Request, drafts: Sequence[Draft]) -> list[Draft]:
    """Gives each freely translated sentence its phrases. Returns those that must be translated again for them."""
    if not (drafts and (line.constraints or line.avoid)) or any(draft.error for draft in drafts):
        return []
    spans = {span.text for draft in drafts for span in draft.sentence.spans}
    phrases = [phrase for phrase in dict.fromkeys(line.constraints) if phrase not in spans]
    try:
        chosen = list(zip(phrases, _sentences_for(drafter, phrases, drafts), strict=True))
        for number, draft in enumerate(drafts):
            draft.request = with_phrases(draft, [phrase for phrase, place in chosen if place == number], line.avoid)
        return [draft for draft in drafts if not _keeps_its_phrases(drafter, draft)]
    except UserError as error:
        drafts[0].error = error
        return []


def _keeps_its_phrases(drafter: Drafter, draft: Draft) -> bool:
    phrases = Phrases(drafter.translator.tokenizers.target, draft.request.constraints, draft.request.avoid)
    return all(phrases.missing_in(translation.text) == [] for translation in draft.translations)


def _sentences_for(drafter: Drafter, required: Sequence[str], drafts: Sequence[Draft]) -> list[int]:
    """For each phrase, the sentence that has it already, or else the one that it costs least."""
    if len(drafts) == 1 or not required:
        return [0] * len(required)
    phrases, numbers = Phrases(drafter.translator.tokenizers.target, required, ()), set(range(len(required)))
    texts = [[translation.text for translation in draft.translations] for draft in drafts]
    lacking = [{number for text in nbest for number in phrases.missing_in(text) or ()} for nbest in texts]
    chosen = {number: place for place in reversed(range(len(drafts))) for number in numbers - lacking[place]}
    candidates = _places_to_try(drafter, phrases, numbers - chosen.keys(), drafts)
    chosen |= {number: places[0] for number, places in candidates.items() if len(places) == 1}
    trials = {
        (number, place): dataclasses.replace(drafts[place], request=with_phrases(drafts[place], [required[number]]))
        for number, places in candidates.items()
        for place in places
        if number not in chosen
    }
    drafter.run(list(trials.values()))
    losses = {(number, place): _loss(drafter, drafts[place], trial) for (number, place), trial in trials.items()}
    for number, place in sorted(losses, key=losses.__getitem__):
        chosen.setdefault(number, place)
    return [chosen[number] for number in range(len(required))]


def _places_to_try(
    drafter: Drafter, phrases: Phrases, numbers: set[int], drafts: Sequence[Draft]
) -> dict[int, list[int]]:
    """A search of every sentence for every phrase would grow with the square of a paragraph."""
    if not numbers:
        return {}
    requests, best = list(map(drafter.shown, drafts)), [draft.translations[0] for draft in drafts]
    fits = list(zip(*drafter.translator.phrase_fits(requests, best, phrases, drafter.options), strict=True))
    return {number: _nearest(fits[number]) for number in sorted(numbers)}


def _nearest(fits: Sequence[float]) -> list[int]:
    best, *others = heapq.nlargest(_SENTENCES_TRIED, range(len(fits)), fits.__getitem__)
    return [best, *(place for place in others if fits[place] >= fits[best] - _FIT_MARGIN)]


def _loss(drafter: Drafter, draft: Draft, trial: Draft) -> float:
    """How much log-probability the constraint of `trial` has cost its sentence."""
    if not trial.translations:
        return math.inf
    return drafter.log_probability(draft, draft.translations[0]) - drafter.log_probability(trial, trial.translations[0])
