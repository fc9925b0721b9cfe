"""Sentences on their way through a model: what it is shown, and from what it writes to checked text."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import plain_code
from sockeye_like.core.results import Translation
from sockeye_like.inference.options import SearchOptions
from sockeye_like.inference.text.capitals import in_ordinary_case
from sockeye_like.inference.text.glossary import Glossary
from sockeye_like.inference.text.requests import Request
from sockeye_like.inference.text.restoring import as_written, restored, word_alignment
from sockeye_like.inference.text.translator import Translator
from sockeye_like.metrics.checks import faults_of
from sockeye_like.tokenizers.markup import SpanKind
from sockeye_like.tokenizers.prompts import PREVIOUS, TERMS, as_previous, listed_terms
from sockeye_like.tokenizers.sentences import Sentence
from sockeye_like.tokenizers.spans import blanked, placeholder
from sockeye_like.tokenizers.splitters import join_marked_subwords
from sockeye_like.tokenizers.terms import MARKS, annotated, uses_term

#: Among spans, a model's unknown token would be taken for a tag. It is then written as SentencePiece writes it.
_UNKNOWN_SIGN = "⁇"
#: A model would take long to copy a longer span, and hardly ever get it right.
_LONGEST_SHOWN = 200
_LEAST_SECOND_BEAM = 8


@dataclass
class Draft:
    sentence: Sentence
    #: Its text is the sentence as it was written, masked or in ordinary case. `Drafter.shown` adds the terms.
    request: Request
    glossary: Glossary | None = None
    #: The glossary's translations for its words
    terms: Sequence[str] = ()
    is_masked: bool = False
    is_in_capitals: bool = False
    is_annotated: bool = False
    #: As the model has written them
    translations: Sequence[Translation] = ()
    #: Why it has no translation
    error: UserError | None = None
    #: With the spans, and checked
    results: Sequence[Translation] = ()


class Drafter:
    def __init__(
        self, translator: Translator, options: SearchOptions, protects: bool, at_each_step: Callable[[], None]
    ) -> None:
        self.translator, self.options = translator, options
        size = options.beam_size if options.sample is not None else max(_LEAST_SECOND_BEAM, options.beam_size)
        #: For a search that gives many hypotheses to choose from
        self.wider = dataclasses.replace(
            options, greedy=False, mbr=None, beam_size=size, nbest_size=size, beam_search_stop="all"
        )
        self._protects, self._at_each_step, self._language = protects, at_each_step, translator.traits.direction[0]
        # A model that corrects or rephrases within one language may be right to change nothing.
        self._may_copy = len({plain_code(code) for code in translator.traits.direction if code}) < 2

    def draft(self, sentences: Sequence[Sentence], line: Request, part: int, glossary: Glossary | None) -> Draft:
        """A model that can spell the spans gets them as they are, since it may have been trained on their like."""
        sentence, fields = sentences[part], dict(line.fields)
        found = glossary.terms_in(sentence.masked, self._language) if glossary else []
        if found:
            fields[TERMS] = listed_terms((sentence.masked[start:end], term) for start, end, term in found)
        if part:
            fields[PREVIOUS] = as_previous(sentences[part - 1].original)
        request = dataclasses.replace(line, text=sentence.original, part=part, constraints=(), avoid=(), fields=fields)
        if part and not line.use_target_prefix_all_chunks:
            request = dataclasses.replace(request, target_prefix="")
        draft = Draft(sentence, request, glossary, list(dict.fromkeys(term.translation for term in found)))
        alphabet, split = self.translator.alphabet, self.translator.tokenizers.source.splitter.split
        can_recase = self._protects and not (line.target_prefix or line.constraints or line.avoid)
        if can_recase and (ordinary := in_ordinary_case(sentence.masked, split)):
            draft.request = dataclasses.replace(request, text=ordinary)
            draft.is_masked, draft.is_in_capitals = True, sentence.masked.isupper()
        elif any(
            span.branches or len(span.text) > _LONGEST_SHOWN or not alphabet.reads(span.text) for span in sentence.spans
        ):
            _mask(draft)
        return draft

    def shown(self, draft: Draft) -> Request:
        """What the model is given."""
        text = draft.request.text
        if draft.is_annotated and draft.glossary:
            prose = text if draft.is_masked else blanked(text, draft.sentence.spans)
            text = annotated(text, draft.glossary.terms_in(prose, self._language))
        if self._protects:
            text = " ".join(self.translator.alphabet.plainer(text).split())
        return dataclasses.replace(draft.request, text=text)

    def run(
        self,
        drafts: Sequence[Draft],
        options: SearchOptions | None = None,
        after_each_batch: Callable[[float], object] = lambda _: None,
    ) -> None:
        """Translates them, and again in a safer form where the model has broken a span or repeated an annotation."""
        if not drafts:
            return
        requests, options = list(map(self.shown, drafts)), options or self.options
        results, again = self.translator.translate(requests, options, self._at_each_step, after_each_batch), []
        for draft, result in zip(drafts, results, strict=True):
            draft.translations, draft.error = ((), result) if isinstance(result, UserError) else (result, None)
            # A wider search is only for choosing from, so its faulty results are simply left out.
            sound = [translation for translation in draft.translations if self._is_sound(draft, translation.text)]
            if len(sound) == len(draft.translations) or (sound and options is not self.options):
                draft.translations = sound
                continue
            if any(_repeats_marks(draft, translation.text) for translation in draft.translations):
                draft.is_annotated = False
            else:
                _mask(draft)
            again.append(draft)
        self.run(again, options)

    def finished(self, draft: Draft, chosen: Sequence[Translation] = ()) -> list[Translation]:
        """Its translations, or those `chosen`, with their spans and checked."""
        whole = (
            dataclasses.replace(found, text=self._with_spans(draft, found)) for found in chosen or draft.translations
        )
        return [self.checked(draft, translation) for translation in whole]

    def checked(self, draft: Draft, result: Translation) -> Translation:
        return dataclasses.replace(result, faults=self.faults_of(draft, draft.sentence.original, result.text))

    def faults_of(self, draft: Draft, source: str, text: str) -> tuple[str, ...]:
        translator, request = self.translator, draft.request
        if not translator.tokenizers.takes_raw_text:
            source, text = join_marked_subwords(source), join_marked_subwords(text)
        # An output whose prefix is dropped rightly lacks a part.
        is_whole = request.keep_target_prefix or not request.target_prefix
        is_checked = translator.shape.has_source and translator.traits.is_translation and is_whole
        faults = faults_of(source, text, may_copy=self._may_copy) if is_checked else ()
        return (*faults, "term") if self.lacking(draft, text) else faults

    def lacking(self, draft: Draft, *texts: str) -> list[str]:
        """The terms that any of these translations lacks."""
        language = self.translator.traits.direction[1]
        return [term for term in draft.terms if not all(uses_term(text, term, language) for text in texts)]

    def _with_spans(self, draft: Draft, translation: Translation) -> str:
        text, sentence = translation.text, draft.sentence
        recase = str.upper if draft.is_in_capitals else str
        if not sentence.spans:
            return recase(text)
        if (unknown := self.translator.tokenizers.target.vocabulary.unknown_token) not in sentence.original:
            text = text.replace(unknown, _UNKNOWN_SIGN)
        if not draft.is_masked:
            return as_written(sentence, text) or text
        self._at_each_step()
        align = functools.partial(word_alignment, self.translator, draft.request)
        prefix = draft.request.target_prefix if draft.request.keep_target_prefix else ""
        return restored(sentence, text, align, recase, prefix)

    def input_length(self, draft: Draft) -> float:
        request = self.shown(draft)
        if self.options.penalties.is_learned:
            return self.translator.input_length(request, self.options)
        return len(self.translator.tokenizers.source.splitter.split(request.text)) + 1

    def log_probability(self, draft: Draft, translation: Translation) -> float:
        penalties = self.translator.penalties(self.options.penalties)
        return penalties.log_probability(translation.score, len(translation.tokens) + 1, self.input_length(draft))

    def _is_sound(self, draft: Draft, text: str) -> bool:
        has_spans = draft.is_masked or not draft.sentence.spans or as_written(draft.sentence, text) is not None
        return has_spans and not _repeats_marks(draft, text)


def with_phrases(draft: Draft, required: Sequence[str], avoided: Sequence[str] = ()) -> Request:
    free_length = len(draft.translations[0].tokens)
    return dataclasses.replace(draft.request, constraints=required, avoid=avoided, free_length=free_length)


def _repeats_marks(draft: Draft, text: str) -> bool:
    if not draft.is_annotated:
        return False
    given = "".join([draft.request.text, draft.request.target_prefix, *draft.terms, *draft.request.constraints])
    return any(text.count(mark) > given.count(mark) for mark in MARKS)


def _mask(draft: Draft) -> None:
    """Give the model placeholders for the spans, in the target prefix too."""
    prefix, spans = draft.request.target_prefix, draft.sentence.spans
    words = [span for span in spans if span.kind is SpanKind.WORD]
    for span in spans if prefix else ():
        prefix = prefix.replace(span.text, placeholder(words.index(span)) if span.kind is SpanKind.WORD else "", 1)
    draft.request = dataclasses.replace(draft.request, text=draft.sentence.masked, target_prefix=prefix)
    draft.is_masked = True
