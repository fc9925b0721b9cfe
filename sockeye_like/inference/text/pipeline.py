"""Lines as people write them: split into sentences, translated with their spans and terms, checked, and joined."""

import dataclasses
import functools
import itertools
import logging
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence

import regex

from sockeye_like.core.errors import LinesFailed, UserError
from sockeye_like.core.languages import IN_WORD, plain_code
from sockeye_like.core.results import Translation, by_rank
from sockeye_like.inference.options import SearchOptions
from sockeye_like.inference.text.capitals import is_capitalized
from sockeye_like.inference.text.constraints import constrain
from sockeye_like.inference.text.drafts import Draft, Drafter, with_phrases
from sockeye_like.inference.text.glossary import Glossary
from sockeye_like.inference.text.messages import branches_of, with_branches, with_plain_apostrophes
from sockeye_like.inference.text.requests import Request
from sockeye_like.inference.text.translator import Translator, no_translation
from sockeye_like.metrics.checks import FAULTS, FaultCounts, faults_of
from sockeye_like.storage.lines import LINES_NAMED, describe_lines, is_blank
from sockeye_like.tokenizers.markup import Span, SpanKind, parse
from sockeye_like.tokenizers.sentences import SegmentedLine, Sentence, clause_starts, fits_a_sentence, masked, segmented
from sockeye_like.tokenizers.spans import NUMBER, blanked, find_spans
from sockeye_like.tokenizers.splitters import join_marked_subwords
from sockeye_like.tokenizers.terms import uses_term
from sockeye_like.tokenizers.unknown import UnknownTokens

logger = logging.getLogger(__name__)

#: How many characters a glossary's term may reach around a span
_NEARBY = 200
_LEAST_SECOND_BEAM = 8
_NUMBER = regex.compile(NUMBER)

#: A line's best translations, or why it has none
_Outcome = Sequence[Translation] | UserError
#: Another way to translate sentences that have failed a check
_Remedy = Callable[[Sequence[Draft]], Iterable[_Outcome]]


class Pipeline:
    def __init__(
        self,
        translator: Translator,
        options: SearchOptions,
        glossary: Glossary | None = None,
        encoding: str = "utf-8",
        at_each_step: Callable[[], None] = lambda: None,
    ) -> None:
        """`encoding` is that of the options' glossary, which `glossary` replaces."""
        text, traits, shape = options.text, translator.traits, translator.shape
        # A sentence that is translated twice gets the same random numbers.
        seed = secrets.randbits(64) if options.seed is None else options.seed
        self._options = options = dataclasses.replace(options, seed=seed)
        self._translator, self._patterns, self._language = translator, text.protect_pattern, traits.direction[0]
        if (text.split_sentences or text.protect or self._patterns) and (any(shape.factors) or not shape.has_source):
            raise UserError("--split-sentences and --protect are not for language models, or for models with factors.")
        self._checks = shape.has_source and traits.is_translation
        is_usual = translator.tokenizers.takes_raw_text and self._checks
        #: Whether it keeps spans, line breaks and white space
        self.protects = (is_usual or bool(self._patterns)) if text.protect is None else text.protect
        self._splits = is_usual and not traits.has_paragraphs if text.split_sentences is None else text.split_sentences
        self._retries = retries = (is_usual and options.sample is None) if text.retry is None else text.retry
        if retries and (any(shape.factors) or not self._checks):
            raise UserError("--retry is for translation models without factors.")
        # A model that corrects or rephrases within one language may be right to change nothing.
        self._may_copy = len({plain_code(code) for code in traits.direction if code}) < 2
        self._drafter = Drafter(translator, options, self.protects, at_each_step)
        if text.glossary and not glossary:
            glossary = Glossary.read(text.glossary, encoding, traits.direction)
        self._glossary = glossary
        self._latest_terms: tuple[object, Glossary | None] = None, None
        self._can_constrain = options.sample is None and translator.engine.can_constrain
        self._for_terms: list[tuple[Sequence[str], _Remedy]] = [
            *([(["term"], self._constrained)] if self._can_constrain else ()),
            (["term"], self._with_terms_as_spans),
            (["term"], functools.partial(self._with_terms_as_spans, are_all=True)),
        ]
        self._remedies = [
            (list(FAULTS), self._other_hypotheses),
            (["number"], self._with_numbers_as_spans),
            (["omission", "loop", "copy", "number"], self._in_clauses),
        ] * retries + self._for_terms
        if glossary:
            self._check_takes_a_glossary()
        if not translator.engine.can_select and (flags := options.changed("nvs_thresh")):
            logger.info("%s: no effect without vocabulary selection, which needs the torch engine.", *flags)
        self._unknown, self._faults = UnknownTokens(), FaultCounts()
        self._fenced, self._first_fenced = 0, list[int]()

    def translate(
        self, requests: Sequence[Request], after_each_batch: Callable[[float], object] = lambda _: None
    ) -> list[list[Translation]]:
        """The best translations of each parsed request. If some have none, `LinesFailed` holds the others."""
        if not self._can_constrain and any(request.constraints or request.avoid for request in requests):
            raise UserError('"constraints" and "avoid" cannot be used with --sample, or with --engine ctranslate2.')
        if any(request.glossary for request in requests):
            self._check_takes_a_glossary()
        outcomes, results = self._messages(requests, after_each_batch), []
        for request, outcome in zip(requests, outcomes, strict=True):
            results.append(
                [no_translation(self._translator.shape)] if isinstance(outcome, UserError) else list(outcome)
            )
            self._faults.add(request.line, results[-1][0].faults)
            if request.is_code and self.protects:
                self._fenced, self._first_fenced = self._fenced + 1, [*self._first_fenced, request.line][:LINES_NAMED]
        self._translator.count_unknown(map(self._without_markup, requests), self._unknown)
        if causes := {index: str(outcome) for index, outcome in enumerate(outcomes) if isinstance(outcome, UserError)}:
            raise LinesFailed(results, causes)
        return results

    def report(self, title: str) -> None:
        """Warn of what was wrong with all the lines so far."""
        self._unknown.report(title)
        if self._fenced:
            # A stray fence would leave the rest of a file untranslated.
            lines = describe_lines(self._fenced, "in fenced blocks of code", self._first_fenced)
            logger.warning("%s: %s. They are copied.", title, lines)
        if self._faults.lines:
            logger.warning("%s: some translations fail a check: %s.", title, self._faults)

    def _check_takes_a_glossary(self) -> None:
        if not self._translator.shape.has_source:
            raise UserError("A language model has no source, so it takes no glossary.")

    def _without_markup(self, request: Request) -> Request:
        if not self.protects:
            return request
        prose = "" if request.is_code else blanked(request.text, parse(request.text, request.is_html), lambda _: " ")
        return dataclasses.replace(request, text=self._translator.alphabet.plainer(prose))

    def _messages(self, requests: Sequence[Request], after_each_batch: Callable[[float], object]) -> list[_Outcome]:
        """The branches of ICU messages come first, as lines of their own. Then each message is one span."""
        inner = [branches_of(request) if self.protects else [] for request in requests]
        every = list(itertools.chain.from_iterable(inner))
        translated = iter(self._messages(every, lambda _: None) if every else ())
        branches = [[next(translated) for _ in group] for group in inner]
        best = [[outcome[0] for outcome in group if not isinstance(outcome, UserError)] for group in branches]
        outer = [
            with_branches(request, [branch.text for branch in group])
            if group and len(group) == len(wanted)
            else request
            for request, group, wanted in zip(requests, best, inner, strict=True)
        ]
        outcomes = self._lines([(request, self._segmented) for request in outer], self._remedies, after_each_batch)
        for index, (outcome, group) in enumerate(zip(outcomes, branches, strict=True)):
            if errors := [branch for branch in group if isinstance(branch, UserError)]:
                outcomes[index] = errors[0]
            elif group and not isinstance(outcome, UserError):
                outcomes[index] = [_as_message(translation, best[index]) for translation in outcome]
        return outcomes

    def _lines(
        self,
        jobs: Sequence[tuple[Request, Callable[[Request], SegmentedLine]]],
        remedies: Sequence[tuple[Sequence[str], _Remedy]],
        after_each_batch: Callable[[float], object] = lambda _: None,
    ) -> list[_Outcome]:
        """Each job is a line and the way to split it. Each remedy comes with the faults that it is for."""
        outcomes, lines, drafts = dict[int, _Outcome](), dict[int, SegmentedLine](), dict[int, list[Draft]]()
        for index, (request, segment) in enumerate(jobs):
            try:
                lines[index], glossary = segment(request), self._glossary_of(request)
                parts = enumerate(lines[index].sentences)
                drafts[index] = [self._drafter.draft(sentence, request, part, glossary) for part, sentence in parts]
            except UserError as error:
                outcomes[index] = error
        every = list(itertools.chain.from_iterable(drafts.values()))
        self._drafter.run(every, None, after_each_batch)
        self._drafter.run(
            [draft for index in drafts for draft in constrain(self._drafter, jobs[index][0], drafts[index])]
        )
        for draft in every:
            draft.results = self._finished(draft)
        for names, remedy in remedies:
            failed = [draft for draft in every if not draft.error and set(names) & _faults_to_mend(draft.results)]
            failed = [draft for draft in failed if not self._is_cut_as_asked(draft.results[0])]
            for draft, outcome in zip(failed, remedy(failed) if failed else (), strict=True):
                if outcome and not isinstance(outcome, UserError):
                    results = [self._checked(draft, result) for result in outcome]
                    draft.results = min(draft.results, results, key=lambda choice: _weight(_faults_to_mend(choice)))
        for index, group in drafts.items():
            outcomes[index] = next((draft.error for draft in group if draft.error), None) or self._joined(
                lines[index], group
            )
        return [outcomes[index] for index in range(len(jobs))]

    def _is_cut_as_asked(self, result: Translation) -> bool:
        return result.faults == ("omission",) and len(result.tokens) == self._options.max_output_length

    def _glossary_of(self, request: Request) -> Glossary | None:
        """The lines of a request share their terms, which are then read only once."""
        if request.glossary and request.glossary is not self._latest_terms[0]:
            self._latest_terms = request.glossary, Glossary.of(request.glossary, self._glossary)
        return self._latest_terms[1] if request.glossary else self._glossary

    def _segmented(self, request: Request, keeps_numbers: bool = False, in_clauses: bool = False) -> SegmentedLine:
        text, patterns = request.text, request.protected
        if not (self.protects or self._splits or patterns or keeps_numbers or in_clauses):
            return SegmentedLine.of(Sentence(text, text))
        if is_blank(text) or (request.is_code and self.protects):
            return SegmentedLine([], [text])

        def in_prose(prose: str) -> Iterator["regex.Match[str]"]:
            yield from self._translator.alphabet.unreadable(prose, is_capitalized(prose)) if self.protects else ()
            yield from _NUMBER.finditer(prose) if keeps_numbers else ()

        spans = []
        if self.protects or patterns or keeps_numbers:
            spans, glossary = (
                find_spans(text, [*self._patterns, *patterns], request.is_html, in_prose),
                self._glossary_of(request),
            )
            spans = [span for span in spans if patterns or not self._is_in_a_phrase(span, request, glossary)]
        fits = fits_a_sentence(text, spans)
        # There is no telling how many sentences a prefix covers.
        if request.target_prefix and request.keep_target_prefix and fits:
            return SegmentedLine.of(masked(text, spans))
        cuts = clause_starts(blanked(text, spans), self._language) if in_clauses else ()
        line = segmented(text, spans, self._splits, self._language, cuts)
        if line.sentences or not request.constraints:
            return line
        if not fits:
            raise UserError("it has no words, and is too long to be given constraints. Split it")
        return SegmentedLine.of(masked(text, spans))

    def _is_in_a_phrase(self, span: Span, request: Request, glossary: Glossary | None) -> bool:
        """Such a span needs no protection, since the phrase or the term keeps it together with the words around it."""
        if span.kind is not SpanKind.WORD:
            return False
        first = max(0, span.start - _NEARBY)
        terms = glossary.terms_in(request.text[first : span.end + _NEARBY], self._language) if glossary else ()
        is_required = any(span.text in phrase and span.text != phrase for phrase in request.constraints)
        return is_required or any(term.start <= span.start - first and span.end - first <= term.end for term in terms)

    def _finished(self, draft: Draft) -> list[Translation]:
        texts = (self._drafter.finished(draft, translation) for translation in draft.translations)
        pairs = zip(draft.translations, texts, strict=True)
        return [self._checked(draft, dataclasses.replace(translation, text=text)) for translation, text in pairs]

    def _checked(self, draft: Draft, result: Translation) -> Translation:
        return dataclasses.replace(result, faults=self._faults_of(draft, draft.sentence.original, result.text))

    def _faults_of(self, draft: Draft, source: str, text: str) -> tuple[str, ...]:
        if not self._translator.tokenizers.takes_raw_text:
            source, text = join_marked_subwords(source), join_marked_subwords(text)
        if self._checks and (draft.request.keep_target_prefix or not draft.request.target_prefix):
            return faults_of(source, text, draft.terms, may_copy=self._may_copy)
        return () if all(uses_term(text, term) for term in draft.terms) else ("term",)

    def _other_hypotheses(self, drafts: Sequence[Draft]) -> Iterator[_Outcome]:
        options = self._options
        size = options.beam_size if options.sample is not None else max(_LEAST_SECOND_BEAM, options.beam_size)
        wider = dataclasses.replace(options, greedy=False, beam_size=size, nbest_size=size, beam_search_stop="all")
        trials = [dataclasses.replace(draft) for draft in drafts]
        self._drafter.run(trials, wider)
        for trial in trials:
            # Only those that are chosen get their spans, which is the costly part.
            faults = {found: self._faults_of(trial, trial.request.text, found.text) for found in trial.translations}
            trial.translations = sorted(faults, key=lambda found: _weight(faults[found]))[: options.nbest_size]
            yield self._finished(trial)

    def _constrained(self, drafts: Sequence[Draft]) -> Iterator[_Outcome]:
        trials = []
        for draft in drafts:
            lacking = [term for term in draft.terms if not all(uses_term(found.text, term) for found in draft.results)]
            request = with_phrases(draft, [*draft.request.constraints, *lacking], draft.request.avoid)
            trials.append(dataclasses.replace(draft, request=request))
        self._drafter.run(trials)
        return map(self._finished, trials)

    def _with_numbers_as_spans(self, drafts: Sequence[Draft]) -> list[_Outcome]:
        segment = functools.partial(self._segmented, keeps_numbers=True)
        return self._lines([(_as_line(draft), segment) for draft in drafts], self._for_terms)

    def _in_clauses(self, drafts: Sequence[Draft]) -> list[_Outcome]:
        def segment(request: Request) -> SegmentedLine:
            if len((line := self._segmented(request, in_clauses=True)).sentences) < 2:
                raise UserError("it has only one clause")
            return line

        return self._lines([(_as_line(draft), segment) for draft in drafts], self._for_terms)

    def _with_terms_as_spans(self, drafts: Sequence[Draft], are_all: bool = False) -> list[_Outcome]:
        """The last resort puts a term's translation into the source, and protects it there. So it is not inflected."""
        jobs: list[tuple[Request, Callable[[Request], SegmentedLine]]] = []
        for draft in drafts:
            text, patterns = draft.sentence.original, list(draft.request.protected)
            terms = (
                draft.glossary.terms_in(blanked(text, draft.sentence.spans), self._language) if draft.glossary else []
            )
            for start, end, wanted in reversed(terms):
                if are_all or not all(uses_term(found.text, wanted) for found in draft.results):
                    wanted = wanted[0].upper() + wanted[1:] if not start and text[0].isupper() else wanted
                    text = text[:start] + wanted + text[end:]
                    patterns.append(rf"(?<!{IN_WORD}){regex.escape(wanted)}(?!{IN_WORD})")
            jobs.append((dataclasses.replace(draft.request, text=text, protected=patterns), self._segmented))
        if any(self._translator.shape.factors):
            return [UserError("each word needs its factors")] * len(drafts)
        return self._lines(jobs, ())

    def _joined(self, line: SegmentedLine, drafts: Sequence[Draft]) -> list[Translation]:
        """The n-th translation of a line joins the n-th of each sentence, or its last where it has fewer."""
        if len(drafts) == 1:
            return [dataclasses.replace(result, text=line.join([result.text])) for result in drafts[0].results]
        translations, penalties = [], self._translator.penalties(self._options.penalties)
        input_length = sum(map(self._drafter.input_length, drafts))
        for parts in by_rank([draft.results for draft in drafts]):
            tokens = tuple(token for part in parts for token in part.tokens)
            score = penalties.cost(
                sum(map(self._drafter.log_probability, drafts, parts)), len(tokens) + 1, input_length
            )
            text = line.join([part.text for part in parts])
            translations.append(Translation(text=text, score=score + 0.0, tokens=tokens, faults=_all_faults(parts)))
        return sorted(translations, key=lambda joined: (self._retries and _weight(joined.faults), joined.score))


def _as_line(draft: Draft) -> Request:
    return dataclasses.replace(draft.request, text=draft.sentence.original)


def _as_message(translation: Translation, branches: Sequence[Translation]) -> Translation:
    text, faults = with_plain_apostrophes(translation.text), _all_faults([translation, *branches])
    return dataclasses.replace(translation, text=text, faults=faults)


def _all_faults(parts: Sequence[Translation]) -> tuple[str, ...]:
    return tuple(name for name in FAULTS if any(name in part.faults for part in parts))


def _faults_to_mend(results: Sequence[Translation]) -> set[str]:
    """Those of the best translation. Terms are required of the others too."""
    return {*results[0].faults, *(name for result in results for name in result.faults if name == "term")}


def _weight(faults: Iterable[str]) -> int:
    """A term was asked for, so it outweighs all else."""
    return sum(len(FAULTS) if name == "term" else 1 for name in faults)
