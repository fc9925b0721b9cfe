"""From a line to its sentences and their spans, as a model, the flags and a glossary call for."""

from collections.abc import Iterator

import regex

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import plain_code
from sockeye_like.inference.options import TextOptions
from sockeye_like.inference.text.capitals import is_capitalized
from sockeye_like.inference.text.glossary import Glossary
from sockeye_like.inference.text.requests import Request
from sockeye_like.inference.text.translator import Translator
from sockeye_like.storage.lines import is_blank
from sockeye_like.tokenizers.markup import Span, SpanKind
from sockeye_like.tokenizers.sentences import SegmentedLine, Sentence, clause_starts, fits_a_sentence, masked, segmented
from sockeye_like.tokenizers.spans import NUMBER, blanked, find_spans

#: How many characters a glossary's term may reach around a span
_NEARBY = 200
_NUMBER = regex.compile(NUMBER)
_ITEM_NUMBER = regex.compile(r"(?m)\d{1,3}(?<=^[ \t>*+\-]{0,40}\d{1,3})[.)] {1,4}(?=\S)")
#: In these, "1. Mai" is a date.
_WITH_DOTTED_ORDINALS = set("bs cs da de et eu fi fo hr hu is lv nb nn no pl sk sl sr tr".split())


class Segmenter:
    def __init__(self, translator: Translator, options: TextOptions, glossary: Glossary | None) -> None:
        traits, shape, self._patterns = translator.traits, translator.shape, options.protect_pattern
        if (options.split_sentences or options.protect or self._patterns) and (
            any(shape.factors) or not shape.has_source
        ):
            raise UserError("--split-sentences and --protect are not for language models, or for models with factors.")
        is_usual = translator.translates_raw_text
        #: Whether spans, line breaks and white space are kept
        self.protects = (is_usual or bool(self._patterns)) if options.protect is None else options.protect
        self._splits = options.split_sentences
        if self._splits is None:
            self._splits = is_usual and not traits.has_paragraphs
        self._alphabet, self._language, self._glossary = translator.alphabet, traits.direction[0], glossary
        self._latest_terms: tuple[object, Glossary | None] = None, None

    def glossary_of(self, request: Request) -> Glossary | None:
        """The lines of a request share their terms, which are then read only once."""
        if request.glossary and request.glossary is not self._latest_terms[0]:
            self._latest_terms = request.glossary, Glossary.of(request.glossary, self._glossary)
        return self._latest_terms[1] if request.glossary else self._glossary

    def segment(self, request: Request, keeps_numbers: bool = False, in_clauses: bool = False) -> SegmentedLine:
        text, has_spans = request.text, self.protects or request.protected or keeps_numbers
        if not (has_spans or self._splits or in_clauses):
            return SegmentedLine.of(Sentence(text, text))
        if is_blank(text) or (request.is_code and self.protects):
            return SegmentedLine([], [text])
        spans = self._spans(request, keeps_numbers) if has_spans else []
        fits = fits_a_sentence(text, spans)
        # There is no telling how many sentences a prefix covers.
        if request.target_prefix and request.keep_target_prefix and fits:
            return SegmentedLine.of(masked(text, spans))
        cuts = clause_starts(blanked(text, spans), self._language) if in_clauses else ()
        line = segmented(text, spans, bool(self._splits), self._language, cuts)
        if line.sentences or not request.constraints:
            return line
        if not fits:
            raise UserError("it has no words, and is too long to be given constraints. Split it")
        return SegmentedLine.of(masked(text, spans))

    def _spans(self, request: Request, keeps_numbers: bool) -> list[Span]:
        def in_prose(prose: str) -> Iterator["regex.Match[str]"]:
            yield from self._alphabet.unreadable(prose, is_capitalized(prose)) if self.protects else ()
            yield from _NUMBER.finditer(prose) if keeps_numbers else ()

        spans = find_spans(request.text, [*self._patterns, *request.protected], request.is_html, in_prose)
        spans = [span for span in spans if request.protected or not self._is_in_a_phrase(span, request)]
        return self._with_item_numbers(spans, request) if self.protects and not request.is_html else spans

    def _with_item_numbers(self, spans: list[Span], request: Request) -> list[Span]:
        """A model may drop a list's numbers, so they are kept like its bullets."""
        may_be_ordinal = not request.is_markdown and plain_code(self._language or "") in _WITH_DOTTED_ORDINALS
        items = [item for item in _ITEM_NUMBER.finditer(request.text) if not (may_be_ordinal and "." in item[0])]
        if not items:
            return spans
        ends = {item.start(): item.end() for item in items}
        others = [span for span in spans if span.end > ends.get(span.start, 0)]
        prose = blanked(request.text, others)
        numbers = [
            Span(item[0], SpanKind.BLOCK, item.start()) for item in items if prose.startswith(item[0], item.start())
        ]
        return sorted([*others, *numbers], key=lambda span: span.start)

    def _is_in_a_phrase(self, span: Span, request: Request) -> bool:
        """Such a span needs no protection, since the phrase or the term keeps it together with the words around it."""
        if span.kind is not SpanKind.WORD:
            return False
        first, glossary = max(0, span.start - _NEARBY), self.glossary_of(request)
        terms = glossary.terms_in(request.text[first : span.end + _NEARBY], self._language) if glossary else ()
        is_required = any(span.text in phrase and span.text != phrase for phrase in request.constraints)
        return is_required or any(term.start <= span.start - first and span.end - first <= term.end for term in terms)
