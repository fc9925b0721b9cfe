"""Translating lines sentence by sentence, and trying in other ways where a sentence fails a check."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import regex

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import IN_WORD
from sockeye_like.core.results import Translation, by_rank
from sockeye_like.inference.text.capitals import as_continued
from sockeye_like.inference.text.constraints import constrain
from sockeye_like.inference.text.drafts import Draft, Drafter, with_phrases
from sockeye_like.inference.text.requests import Request
from sockeye_like.inference.text.segmenting import Segmenter
from sockeye_like.inference.text.terms import with_terms
from sockeye_like.metrics.checks import FAULTS, all_faults
from sockeye_like.tokenizers.sentences import SegmentedLine
from sockeye_like.tokenizers.spans import blanked

#: A line's best translations, or why it has none
Outcome = Sequence[Translation] | UserError
#: The faults that it is for, and another way to translate sentences
_Remedy = tuple[Iterable[str], Callable[[Sequence[Draft]], Iterable[Outcome]]]


class Retrier:
    def __init__(self, segmenter: Segmenter, drafter: Drafter, retries: bool) -> None:
        """Terms are enforced whether or not it `retries`."""
        self._segmenter, self._drafter, self._retries = segmenter, drafter, retries
        self._options, self._translator = drafter.options, drafter.translator
        self.can_constrain = (
            self._options.sample is None and not self._options.mbr and self._translator.engine.can_constrain
        )

    def translate(self, requests: Sequence[Request], after_each_batch: Callable[[float], object]) -> list[Outcome]:
        remedies: list[_Remedy] = [
            (set(FAULTS) - {"term"}, self._other_hypotheses),
            (["number"], self._with_numbers_as_spans),
            (["omission", "loop", "copy", "number"], self._in_clauses),
        ]
        return self._lines(
            requests, self._segmenter.segment, self._for_terms(remedies * self._retries), after_each_batch
        )

    def _for_terms(self, before_forcing: Sequence[_Remedy] = ()) -> list[_Remedy]:
        forcing: list[_Remedy] = [(["term"], self._constrained)] * self.can_constrain
        # A term that is put into a line would have no factors.
        if any(self._translator.shape.factors):
            return forcing
        as_spans = [
            (["term"], functools.partial(self._with_terms_as_spans, are_all=are_all)) for are_all in (False, True)
        ]
        return [(["term"], functools.partial(with_terms, self._drafter)), *before_forcing, *forcing, *as_spans]

    def _lines(
        self,
        requests: Sequence[Request],
        segment: Callable[[Request], SegmentedLine],
        remedies: Sequence[_Remedy],
        after_each_batch: Callable[[float], object] = lambda _: None,
    ) -> list[Outcome]:
        drafter, outcomes = self._drafter, dict[int, Outcome]()
        lines, drafts = dict[int, SegmentedLine](), dict[int, list[Draft]]()
        for index, request in enumerate(requests):
            try:
                lines[index], glossary = segment(request), self._segmenter.glossary_of(request)
                sentences = lines[index].sentences
                drafts[index] = [drafter.draft(sentences, request, part, glossary) for part in range(len(sentences))]
            except UserError as error:
                outcomes[index] = error
        every = list(itertools.chain.from_iterable(drafts.values()))
        drafter.run(every, None, after_each_batch)
        drafter.run([draft for index, group in drafts.items() for draft in constrain(drafter, requests[index], group)])
        for draft in every:
            draft.results = drafter.finished(draft)
        for names, remedy in remedies:
            failed = [draft for draft in every if not draft.error and self._to_mend(draft.results).intersection(names)]
            for draft, outcome in zip(failed, remedy(failed) if failed else (), strict=True):
                if outcome and not isinstance(outcome, UserError):
                    results = [drafter.checked(draft, result) for result in outcome]
                    draft.results = min(draft.results, results, key=lambda choice: _weight(self._to_mend(choice)))
        for index, group in drafts.items():
            errors = [draft.error for draft in group if draft.error]
            outcomes[index] = errors[0] if errors else self._joined(lines[index], group)
        return [outcomes[index] for index in range(len(requests))]

    def _to_mend(self, results: Sequence[Translation]) -> set[str]:
        """The faults of the best translation, unless it is only cut as was asked. Terms are required of all."""
        best, terms = results[0], {"term"}.intersection(all_faults(result.faults for result in results))
        is_cut = best.faults == ("omission",) and len(best.tokens) == self._options.max_output_length
        return terms if is_cut else terms.union(best.faults)

    def _other_hypotheses(self, drafts: Sequence[Draft]) -> Iterator[Outcome]:
        drafter, trials = self._drafter, [dataclasses.replace(draft) for draft in drafts]
        drafter.run(trials, drafter.wider)
        for trial in trials:
            # Only those that are chosen get their spans, which is the costly part.
            faults = {found: drafter.faults_of(trial, trial.request.text, found.text) for found in trial.translations}
            best = sorted(faults, key=lambda found: _weight(faults[found]))
            yield drafter.finished(trial, best[: self._options.nbest_size])

    def _with_numbers_as_spans(self, drafts: Sequence[Draft]) -> list[Outcome]:
        segment = functools.partial(self._segmenter.segment, keeps_numbers=True)
        return self._lines(list(map(_as_line, drafts)), segment, self._for_terms())

    def _in_clauses(self, drafts: Sequence[Draft]) -> list[Outcome]:
        def segment(request: Request) -> SegmentedLine:
            if len((line := self._segmenter.segment(request, in_clauses=True)).sentences) < 2:
                raise UserError("it has only one clause")
            return line

        return self._lines(list(map(_as_line, drafts)), segment, self._for_terms())

    def _constrained(self, drafts: Sequence[Draft]) -> Iterator[Outcome]:
        trials = []
        for draft in drafts:
            required = [*draft.request.constraints, *self._lacking(draft)]
            trials.append(dataclasses.replace(draft, request=with_phrases(draft, required, draft.request.avoid)))
        self._drafter.run(trials)
        return map(self._drafter.finished, trials)

    def _with_terms_as_spans(self, drafts: Sequence[Draft], are_all: bool) -> list[Outcome]:
        """The last resort puts a term's translation into the source, and protects it there. So it is not inflected."""
        requests, language = [], self._translator.traits.direction[0]
        for draft in drafts:
            text, patterns = draft.sentence.original, list(draft.request.protected)
            prose = blanked(text, draft.sentence.spans)
            for start, end, term in reversed(draft.glossary.terms_in(prose, language) if draft.glossary else []):
                if are_all or term in self._lacking(draft):
                    term = term[0].upper() + term[1:] if not start and text[0].isupper() else term
                    text = text[:start] + term + text[end:]
                    patterns.append(rf"(?<!{IN_WORD}){regex.escape(term)}(?!{IN_WORD})")
            requests.append(dataclasses.replace(draft.request, text=text, protected=patterns))
        return self._lines(requests, self._segmenter.segment, ())

    def _lacking(self, draft: Draft) -> list[str]:
        return self._drafter.lacking(draft, *(result.text for result in draft.results))

    def _joined(self, line: SegmentedLine, drafts: Sequence[Draft]) -> list[Translation]:
        """The n-th translation of a line joins the n-th of each sentence, or its last where it has fewer."""
        if len(drafts) == 1:
            return [dataclasses.replace(result, text=line.join([result.text])) for result in drafts[0].results]
        translations, penalties = [], self._translator.penalties(self._options.penalties)

        def continued(draft: Draft, part: Translation) -> str:
            language = self._translator.traits.direction[1]
            return as_continued(draft.sentence.masked, part.text, language) if draft.request.part else part.text

        input_length = sum(map(self._drafter.input_length, drafts))
        for parts in by_rank([draft.results for draft in drafts]):
            tokens = tuple(token for part in parts for token in part.tokens)
            log_probability = sum(map(self._drafter.log_probability, drafts, parts))
            translations.append(
                Translation(
                    text=line.join(list(map(continued, drafts, parts))),
                    score=penalties.cost(log_probability, len(tokens) + 1, input_length) + 0.0,
                    tokens=tokens,
                    faults=all_faults(part.faults for part in parts),
                )
            )
        if self._options.mbr:
            return translations
        return sorted(translations, key=lambda joined: (self._retries and _weight(joined.faults), joined.score))


def _as_line(draft: Draft) -> Request:
    return dataclasses.replace(draft.request, text=draft.sentence.original)


def _weight(faults: Iterable[str]) -> int:
    """A term was asked for, so it outweighs all else."""
    return sum(len(FAULTS) if name == "term" else 1 for name in faults)
