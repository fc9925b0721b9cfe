"""One line to translate, with its marks and the phrases that its translation must have or avoid."""

import dataclasses
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import regex

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import IN_WORD, unspaced_characters
from sockeye_like.families.text.model import TextShape
from sockeye_like.storage.lines import is_blank, split_tokens
from sockeye_like.tokenizers.prompts import DOCUMENT, MESSAGES, Documents, Fields, field_text, turns_of
from sockeye_like.tokenizers.splitters import Pretokenized, join_marked_subwords
from sockeye_like.tokenizers.tokenizer import Tokenizer, split_tag

FACTOR_MARK = "|"
_MOST_PHRASES, _MOST_CHARACTERS = 200, 2000


@dataclass(frozen=True)
class Request:
    text: str
    #: Its place in the whole input, from 1. It seeds sampling and stands in warnings; 0 means to warn of nothing.
    line: int = 0
    #: Text to put before each piece of the source
    source_prefix: str = ""
    #: What the output must begin with
    target_prefix: str = ""
    keep_target_prefix: bool = True
    use_target_prefix_all_chunks: bool = True
    #: A line for each factor of the three texts above
    factors: Sequence[str] = ()
    source_prefix_factors: Sequence[str] = ()
    target_prefix_factors: Sequence[str] = ()
    tag: str = ""
    #: Which sentence of its line it is
    part: int = 0
    #: Phrases that the output must have, and must not
    constraints: Sequence[str] = ()
    avoid: Sequence[str] = ()
    #: The length of its translation without those phrases, which the pipeline has found first
    free_length: int = 0
    #: The name of its lexicon, where there are several
    restrict_lexicon: str = ""
    #: Terms of its own, which go before those of the whole input
    glossary: Mapping[str, str] | None = None
    #: The values for the prompt
    fields: Fields = dataclasses.field(default_factory=dict)
    #: Patterns of further spans
    protected: Sequence[str] = ()
    is_html: bool = False
    is_markdown: bool = False
    #: Whether it lies in a block of code
    is_code: bool = False


class Phrases:
    """The `Constraints` of a search."""

    def __init__(self, tokenizer: Tokenizer, required: Sequence[str], avoided: Sequence[str]) -> None:
        self._tokenizer, self._is_tokenized = tokenizer, isinstance(tokenizer.splitter, Pretokenized)
        self._tokens = [self._within_a_sentence(phrase) for phrase in required]
        if not all(self._tokens):
            raise UserError(f"the phrase {required[self._tokens.index([])]!r} has no tokens in this model. Remove it")
        self.required = list(map(tokenizer.vocabulary.encode, self._tokens))
        join, lacking = tokenizer.splitter.join, tokenizer.vocabulary.lacking
        # A tokenizer may normalize text, and then nothing could ever match the user's spelling.
        spelled = [join(tokens) or phrase for tokens, phrase in zip(self._tokens, required, strict=True)]
        self._wanted = [_pattern_of(self._words(phrase) or phrase) for phrase in spelled]
        self._avoided = [_pattern_of(self._words(phrase) or phrase) for phrase in avoided]
        self._with_unknown = [number for number, tokens in enumerate(self._tokens) if lacking(tokens)]

    def missing_in(self, text: str) -> list[int] | None:
        """The numbers of the required phrases that it lacks, or None if it has one to avoid."""
        text = self._words(text)
        if any(pattern.search(text) for pattern in self._avoided):
            return None
        return [number for number, pattern in enumerate(self._wanted) if not pattern.search(text)]

    def lacking(self, ids: Sequence[int]) -> list[list[int]] | None:
        missing = self.missing_in(self._tokenizer.splitter.join(self.decode(ids)))
        return None if missing is None else [self.required[number] for number in missing]

    def decode(self, ids: Sequence[int]) -> list[str]:
        """Where a phrase has tokens that the vocabulary lacks, they take the place of the unknown symbol."""
        tokens, free = self._tokenizer.vocabulary.decode(ids), list(ids)
        for number in self._with_unknown:
            phrase_ids = self.required[number]
            for start in range(len(ids)):
                places = slice(start, start + len(phrase_ids))
                if free[places] == phrase_ids:
                    tokens[places], free[places] = self._tokens[number], [-1] * len(phrase_ids)
                    break
        return tokens

    def _within_a_sentence(self, phrase: str) -> list[str]:
        """A tokenizer treats the start of a line differently."""
        split, space = self._tokenizer.splitter.split, "" if unspaced_characters(phrase.strip()[0]) else " "
        head, whole = split("1"), split(f"1{space}{phrase.strip()}")
        return whole[len(head) :] if whole[: len(head)] == head and whole != head else split(phrase)

    def _words(self, text: str) -> str:
        return join_marked_subwords(text) if self._is_tokenized else text


def with_fields(request: Request, given: Mapping[str, object], wanted: Sequence[str], documents: Documents) -> Request:
    """Takes the prompt's fields from what is `given` beside a line. Raises ValueError, with the cause.

    Without a text, the last of the messages is the text. `documents` must be given each line in its turn.
    """
    if not wanted:
        return request
    values = {name: given[name] for name in (*wanted, DOCUMENT) if given.get(name) is not None}
    if MESSAGES in values and is_blank(request.text):
        turns = turns_of(values[MESSAGES])
        if not turns or turns[-1][0] != "user":
            raise ValueError(f'the last of the "{MESSAGES}" must be the user\'s')
        request = dataclasses.replace(request, text=turns[-1][1])
        values[MESSAGES] = [{"role": role, "content": content} for role, content in turns[:-1]]
    fields = documents.with_previous(request.text, {name: field_text(name, value) for name, value in values.items()})
    return dataclasses.replace(request, fields=fields)


def parse_request(request: Request, shape: TextShape) -> Request:
    """Take the tag and the factors out of its text. Raises ValueError, with the cause."""
    _check_phrases(request, request.target_prefix if shape.has_source else request.text)
    if not shape.has_source:
        if request.source_prefix or request.target_prefix:
            raise ValueError("a language model continues the text itself, and takes no prefix")
        return dataclasses.replace(request, text="", target_prefix=request.text)
    if is_blank(request.text):
        return Request(request.text, request.line)
    text, tag, (source_count, target_count) = request.text, request.tag, map(len, shape.factors)
    if shape.tags and not tag:
        tag, text = split_tag(text)
        check_tag(tag, shape)
    text, *factors = [text, *request.factors] if request.factors else split_factors(text, source_count)
    for name, words, lines in (
        ("factors", text, factors),
        ("source_prefix_factors", request.source_prefix, request.source_prefix_factors),
    ):
        lengths = [len(split_tokens(line)) for line in lines]
        if (lengths or not is_blank(words)) and lengths != [len(split_tokens(words))] * source_count:
            raise ValueError(f'"{name}" must be {source_count} strings, each with a token for each of the text\'s')
    if len(request.target_prefix_factors) not in (0, target_count):
        raise ValueError(f'"target_prefix_factors" must be {target_count} strings')
    return dataclasses.replace(request, text=text, factors=factors, tag=tag)


def check_tag(tag: str, shape: TextShape) -> None:
    if tag not in shape.tags:
        raise ValueError(f"it must begin with one of the tags {' '.join(shape.tags)}, not with {tag!r}")


def split_factors(line: str, factor_count: int) -> list[str]:
    """From ``word|factor|...`` tokens to a line of words and one for each factor."""
    if not factor_count:
        return [line]
    tokens = [token.rsplit(FACTOR_MARK, factor_count) for token in split_tokens(line)]
    for parts in tokens:
        if len(parts) <= factor_count or not all(parts):
            form = FACTOR_MARK.join(["word", *["factor"] * factor_count])
            raise ValueError(f"{FACTOR_MARK.join(parts)!r} is not of the form {form}")
    return [" ".join(parts[column] for parts in tokens) for column in range(factor_count + 1)]


def _check_phrases(request: Request, prefix: str) -> None:
    phrases = [*request.constraints, *request.avoid]
    if any(map(is_blank, phrases)):
        raise ValueError('a phrase in "constraints" or "avoid" is blank')
    if sum(map(len, request.constraints)) > _MOST_CHARACTERS or len(phrases) > _MOST_PHRASES:
        raise ValueError(f"the limit is {_MOST_PHRASES} phrases, and {_MOST_CHARACTERS:,} characters of constraints")
    for avoided in request.avoid:
        if forced := next(filter(_pattern_of(avoided).search, [*request.constraints, prefix]), None):
            raise ValueError(f"{forced!r} is required, but {avoided!r} is to be avoided")


def _pattern_of(phrase: str) -> "regex.Pattern[str]":
    """A pattern that matches whole words. The first letter may be a capital, as at the start of a sentence."""
    phrase = unicodedata.normalize("NFC", " ".join(phrase.split()))
    before = f"(?<!{IN_WORD})" if regex.match(IN_WORD, phrase[0]) else ""
    after = f"(?!{IN_WORD})" if regex.match(IN_WORD, phrase[-1]) else ""
    first = "|".join(map(regex.escape, dict.fromkeys((phrase[0], phrase[0].upper()))))
    return regex.compile(f"{before}(?:{first}){regex.escape(phrase[1:])}{after}")
