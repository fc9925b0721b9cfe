"""Lines as people write them: split into sentences, with spans protected and terms enforced, and joined again."""

import dataclasses
import functools
import heapq
import logging
import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import regex

from sockeye_like.core.errors import LinesFailed, UserError
from sockeye_like.core.extras import import_extra, install_command
from sockeye_like.core.results import Translation, by_rank
from sockeye_like.inference.options import SearchOptions
from sockeye_like.inference.text.glossary import Glossary
from sockeye_like.inference.text.requests import Phrases, Request
from sockeye_like.inference.text.restoring import is_intact, restored, word_alignment
from sockeye_like.inference.text.translator import Translator, no_translation
from sockeye_like.storage.lines import LINES_NAMED, describe_lines, is_blank
from sockeye_like.tokenizers.markup import Span, SpanKind, find_spans, placeholder
from sockeye_like.tokenizers.sentences import (
    SegmentedLine,
    Sentence,
    can_split_sentences,
    fits_a_sentence,
    masked,
    may_be_paragraph,
    segmented,
)
from sockeye_like.tokenizers.unknown import UnknownTokens

logger = logging.getLogger(__name__)


_WORD = regex.compile(r"\b[\p{L}\p{M}'’]+\b")
#: A word that begins in lower case, or a letter of a script without case, as beside an acronym in Chinese
_NO_CAPITAL = regex.compile(r"(?<![\p{L}\p{M}\p{N}'’-])\p{Ll}|(?![ªº])\p{Lo}")
_LEAST_CAPITALS = 4
#: A model that was trained on capitals has pieces for them, and gains less than this.
_MOST_TOKENS = 0.75
#: How many characters a glossary's term may reach around a span
_NEARBY = 200
#: Among spans, a model's unknown token would be taken for a tag. It is then written as SentencePiece writes it.
_UNKNOWN_SIGN = "⁇"
#: A constraint on a paragraph is searched for in so many of its sentences, whose fit is this near to the best one's.
_SENTENCES_TRIED, _FIT_MARGIN = 3, 13.0


@dataclass
class _Work:
    """One sentence on its way."""

    sentence: Sentence
    #: What the model is given
    request: Request
    is_masked: bool = False
    is_in_capitals: bool = False
    translations: Sequence[Translation] = ()
    #: Why it has no translation
    error: UserError | None = None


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
        self._options = dataclasses.replace(options, seed=seed)
        self._translator, self._at_each_step, self._patterns = translator, at_each_step, text.protect_pattern
        if (text.split_sentences or text.protect or self._patterns) and (any(shape.factors) or not shape.has_source):
            raise UserError("--split-sentences and --protect are not for language models, or for models with factors.")
        is_usual = translator.tokenizers.takes_raw_text and shape.has_source and traits.is_translation
        self._protects = (is_usual or bool(self._patterns)) if text.protect is None else text.protect
        self._splits = is_usual and not traits.has_paragraphs if text.split_sentences is None else text.split_sentences
        if text.split_sentences:
            import_extra("sentencex", "data", "--split-sentences")
        #: Whether paragraphs should be split, but the library for that is not installed
        self.lacks_splitter = self._splits and not can_split_sentences()
        if text.glossary and not glossary:
            glossary = Glossary.read(text.glossary, encoding, traits.direction)
        self._glossary = glossary
        if self._glossary:
            self._check_can_constrain("A glossary")
            if not shape.has_source:
                raise UserError("A language model has no source, so it takes no glossary.")
        if not translator.engine.can_select and (flags := options.changed("nvs_thresh")):
            logger.info("%s: no effect without vocabulary selection, which needs the torch engine.", *flags)
        self._unknown, self._unsplit, self._first_unsplit = UnknownTokens(), 0, list[int]()

    def translate(
        self, requests: Sequence[Request], after_each_batch: Callable[[float], object] = lambda _: None
    ) -> list[list[Translation]]:
        """The best translations of each parsed request. If some have none, `LinesFailed` holds the others."""
        if any(request.constraints or request.avoid for request in requests):
            self._check_can_constrain('"constraints" and "avoid"')
        lines, causes = dict[int, SegmentedLine](), dict[int, str]()
        for index, request in enumerate(requests):
            try:
                lines[index] = self._segmented(request)
            except UserError as error:
                causes[index] = str(error)
        works = {
            index: [self._first_try(sentence, requests[index], part) for part, sentence in enumerate(line.sentences)]
            for index, line in lines.items()
        }
        every = [work for group in works.values() for work in group]
        self._run(every, after_each_batch)
        self._mask_where_spans_broke(every)
        breaking = [work for index, group in works.items() for work in self._constrain(requests[index], group)]
        self._run(breaking)
        self._mask_where_spans_broke(breaking)
        self._translator.count_unknown((work.request for work in every), self._unknown)
        causes |= {index: str(work.error) for index, group in works.items() for work in group if work.error}
        results = [
            [no_translation(self._translator.shape)] if index in causes else self._joined(lines[index], works[index])
            for index in range(len(requests))
        ]
        if causes:
            raise LinesFailed(results, dict(sorted(causes.items())))
        return results

    def report(self, title: str) -> None:
        """Warn of what was wrong with all the lines so far."""
        self._unknown.report(title)
        if self._unsplit:
            lines = describe_lines(self._unsplit, "with several sentences", self._first_unsplit)
            message = "%s: %s. They were translated whole, which loses sentences. To split them: %s"
            logger.warning(message, title, lines, install_command("data"))

    def _check_can_constrain(self, what: str) -> None:
        if self._options.sample is not None or not self._translator.engine.can_constrain:
            raise UserError(f"{what} cannot be used with --sample, or with --engine ctranslate2.")

    def _segmented(self, request: Request) -> SegmentedLine:
        text = request.text
        if is_blank(text) or not (self._protects or self._splits):
            return SegmentedLine([Sentence(text, text)], ["", ""])
        spans = find_spans(text, self._patterns) if self._protects else []
        spans = [span for span in spans if not self._is_in_a_phrase(span, request)]
        fits = fits_a_sentence(text, spans)
        # There is no telling how many sentences a prefix covers.
        if request.target_prefix and request.keep_target_prefix and fits:
            return SegmentedLine([masked(text, spans)], ["", ""])
        if self.lacks_splitter and may_be_paragraph(text):
            self._unsplit, self._first_unsplit = self._unsplit + 1, [*self._first_unsplit, request.line][:LINES_NAMED]
        line = segmented(text, spans, self._splits and not self.lacks_splitter, self._translator.traits.direction[0])
        if line.sentences or not request.constraints:
            return line
        if not fits:
            raise UserError("it has no words, and is too long to be given constraints. Split it")
        return SegmentedLine([masked(text, spans)], ["", ""])

    def _is_in_a_phrase(self, span: Span, request: Request) -> bool:
        """Such a span needs no protection, since the search keeps it together with the words around it."""
        if span.kind is not SpanKind.WORD:
            return False
        nearby = request.text[max(0, span.start - _NEARBY) : span.end + _NEARBY]
        is_required = any(span.text in phrase and span.text != phrase for phrase in request.constraints)
        return is_required or bool(self._glossary and self._glossary.covers(span.text, nearby))

    def _first_try(self, sentence: Sentence, line: Request, part: int) -> _Work:
        """A model that can spell the spans gets them as they are, since it may have been trained on their like."""
        request = dataclasses.replace(line, text=sentence.original, part=part, constraints=(), avoid=())
        if part and not line.use_target_prefix_all_chunks:
            request = dataclasses.replace(request, target_prefix="")
        work, source = _Work(sentence, request), self._translator.tokenizers.source
        can_recase = self._protects and not (line.target_prefix or line.constraints or line.avoid)
        if can_recase and (ordinary := in_ordinary_case(sentence.masked, source.splitter.split)):
            work.request = dataclasses.replace(request, text=ordinary)
            work.is_masked, work.is_in_capitals = True, sentence.masked.isupper()
        elif not all(source.has_pieces_for(span.text) for span in sentence.spans):
            _mask(work)
        return work

    def _run(self, works: Sequence[_Work], after_each_batch: Callable[[float], object] = lambda _: None) -> None:
        if not works:
            return
        requests = [work.request for work in works]
        results = self._translator.translate(requests, self._options, self._at_each_step, after_each_batch)
        for work, result in zip(works, results, strict=True):
            work.translations, work.error = ((), result) if isinstance(result, UserError) else (result, None)

    def _mask_where_spans_broke(self, works: Sequence[_Work]) -> None:
        unmasked = [work for work in works if work.sentence.spans and not work.is_masked]
        broken = [
            work
            for work in unmasked
            if not all(is_intact(work.sentence, translation.text, self._patterns) for translation in work.translations)
        ]
        for work in broken:
            _mask(work)
        self._run(broken)

    def _constrain(self, line: Request, works: Sequence[_Work]) -> list[_Work]:
        """Give each sentence its phrases. Returns those that must be translated again for them."""
        if not (works and (self._glossary or line.constraints or line.avoid)) or any(work.error for work in works):
            return []
        required = [self._glossary.translations_for(work.sentence.masked) if self._glossary else [] for work in works]
        spans = {span.text for work in works for span in work.sentence.spans}
        phrases = [phrase for phrase in line.constraints if phrase not in spans]
        try:
            for phrase, sentence in zip(phrases, self._sentences_for(phrases, works), strict=True):
                required[sentence].append(phrase)
            for work, wanted in zip(works, required, strict=True):
                work.request = _with_phrases(work, list(dict.fromkeys(wanted)), line.avoid)
            return [work for work in works if not self._keeps_its_phrases(work)]
        except UserError as error:
            works[0].error = error
            return []

    def _keeps_its_phrases(self, work: _Work) -> bool:
        phrases = Phrases(self._translator.tokenizers.target, work.request.constraints, work.request.avoid)
        return all(phrases.missing_in(translation.text) == [] for translation in work.translations)

    def _sentences_for(self, required: Sequence[str], works: Sequence[_Work]) -> list[int]:
        """For each phrase, the sentence that has it already, or else the one that it costs least."""
        if len(works) == 1 or not required:
            return [0] * len(required)
        phrases, numbers = Phrases(self._translator.tokenizers.target, required, ()), set(range(len(required)))
        texts = [[translation.text for translation in work.translations] for work in works]
        lacking = [{number for text in nbest for number in phrases.missing_in(text) or ()} for nbest in texts]
        chosen = {number: place for place in reversed(range(len(works))) for number in numbers - lacking[place]}
        candidates = self._places_to_try(phrases, numbers - chosen.keys(), works)
        chosen |= {number: places[0] for number, places in candidates.items() if len(places) == 1}
        trials = {
            (number, place): dataclasses.replace(works[place], request=_with_phrases(works[place], [required[number]]))
            for number, places in candidates.items()
            for place in places
            if number not in chosen
        }
        self._run(list(trials.values()))
        losses = {(number, place): self._loss(works[place], trial) for (number, place), trial in trials.items()}
        for number, place in sorted(losses, key=losses.__getitem__):
            chosen.setdefault(number, place)
        return [chosen[number] for number in range(len(required))]

    def _places_to_try(self, phrases: Phrases, numbers: set[int], works: Sequence[_Work]) -> dict[int, Sequence[int]]:
        """A search of every sentence for every phrase would grow with the square of a paragraph."""
        if not numbers:
            return {}
        requests, best = [work.request for work in works], [work.translations[0] for work in works]
        fits = list(zip(*self._translator.phrase_fits(requests, best, phrases, self._options), strict=True))
        return {number: _nearest(fits[number]) for number in sorted(numbers)}

    def _log_probability(self, work: _Work, translation: Translation) -> float:
        penalties = self._translator.penalties(self._options.penalties)
        return penalties.log_probability(translation.score, len(translation.tokens) + 1, self._input_length(work))

    def _loss(self, work: _Work, trial: _Work) -> float:
        """How much log-probability the constraint of `trial` has cost its sentence."""
        if not trial.translations:
            return math.inf
        return self._log_probability(work, work.translations[0]) - self._log_probability(trial, trial.translations[0])

    def _input_length(self, work: _Work) -> float:
        if self._options.penalties.is_learned:
            return self._translator.input_length(work.request, self._options)
        return len(self._translator.tokenizers.source.splitter.split(work.request.text)) + 1

    def _joined(self, line: SegmentedLine, works: Sequence[_Work]) -> list[Translation]:
        """The n-th translation of a line joins the n-th of each sentence, or its last where it has fewer."""
        if len(works) == 1 and not (works[0].is_masked or any(line.glue)):
            return list(works[0].translations)
        translations, has_tags = [], "<" in "".join(line.glue)
        penalties = self._translator.penalties(self._options.penalties)
        input_length = sum(map(self._input_length, works))
        for parts in by_rank([work.translations for work in works]):
            tokens = tuple(token for part in parts for token in part.tokens)
            score = penalties.cost(sum(map(self._log_probability, works, parts)), len(tokens) + 1, input_length)
            texts = [self._restored(work, part.text, has_tags) for work, part in zip(works, parts, strict=True)]
            translations.append(Translation(text=line.join(texts), score=score + 0.0, tokens=tokens))
        return sorted(translations, key=lambda translation: translation.score)

    def _restored(self, work: _Work, text: str, has_tags: bool) -> str:
        unknown = self._translator.tokenizers.target.vocabulary.unknown_token
        if (has_tags or work.sentence.spans) and unknown not in work.sentence.original:
            text = text.replace(unknown, _UNKNOWN_SIGN)
        recase = str.upper if work.is_in_capitals else str
        if not (work.is_masked and work.sentence.spans):
            return recase(text)
        self._at_each_step()
        align = functools.partial(word_alignment, self._translator, work.request)
        prefix = work.request.target_prefix if work.request.keep_target_prefix else ""
        return restored(work.sentence, text, align, recase, prefix)


def in_ordinary_case(text: str, split: Callable[[str], list[str]]) -> str | None:
    """The text recased, or None unless every word begins with a capital and the model is not used to that."""
    if _NO_CAPITAL.search(text) or sum(letter.isupper() and letter.isalpha() for letter in text) < _LEAST_CAPITALS:
        return None
    is_upper, first = text.isupper(), next(place for place, letter in enumerate(text) if letter.isalnum())

    def recased(match: "regex.Match[str]") -> str:
        lower, capitalized = match[0].lower(), match[0].capitalize()
        if match.start() <= first or match[0].replace("’", "'").partition("'")[0] == "I":
            return capitalized if is_upper else match[0]
        # The tokenizer has learned its longest pieces from the spelling that is usual.
        spellings = (lower, capitalized, match[0]) if is_upper or len(lower) == 1 else (match[0], lower)
        return min(spellings, key=lambda word: len(split(f"a {word}")))

    ordinary = _WORD.sub(recased, text)
    return ordinary if len(split(ordinary)) <= _MOST_TOKENS * len(split(text)) else None


def _nearest(fits: Sequence[float]) -> list[int]:
    best, *others = heapq.nlargest(_SENTENCES_TRIED, range(len(fits)), fits.__getitem__)
    return [best, *(place for place in others if fits[place] >= fits[best] - _FIT_MARGIN)]


def _with_phrases(work: _Work, required: Sequence[str], avoided: Sequence[str] = ()) -> Request:
    free_length = len(work.translations[0].tokens)
    return dataclasses.replace(work.request, constraints=required, avoid=avoided, free_length=free_length)


def _mask(work: _Work) -> None:
    """Give the model placeholders for the spans, in the target prefix too."""
    prefix, words = work.request.target_prefix, [span for span in work.sentence.spans if span.kind is SpanKind.WORD]
    for span in work.sentence.spans if prefix else ():
        prefix = prefix.replace(span.text, placeholder(words.index(span)) if span.kind is SpanKind.WORD else "", 1)
    work.request = dataclasses.replace(work.request, text=work.sentence.masked, target_prefix=prefix)
    work.is_masked = True
