"""Phrases that a translation must have or avoid. They are judged on its text, so any split into subwords counts."""

import unicodedata
from collections.abc import Sequence

import regex

from sockeye_like.core.errors import UserError
from sockeye_like.data.text.scripts import IN_WORD, unspaced_characters
from sockeye_like.data.text.splitters import Pretokenized, join_marked_subwords
from sockeye_like.data.text.tokenizers import Tokenizer


def pattern_of(phrase: str) -> "regex.Pattern[str]":
    """For whole words. The first letter may be a capital, as at the start of a sentence."""
    phrase = unicodedata.normalize("NFC", " ".join(phrase.split()))
    before = f"(?<!{IN_WORD})" if regex.match(IN_WORD, phrase[0]) else ""
    after = f"(?!{IN_WORD})" if regex.match(IN_WORD, phrase[-1]) else ""
    first = "|".join(map(regex.escape, dict.fromkeys((phrase[0], phrase[0].upper()))))
    return regex.compile(f"{before}(?:{first}){regex.escape(phrase[1:])}{after}")


class Phrases:
    """The `Constraints` of a search."""

    def __init__(self, tokenizer: Tokenizer, required: Sequence[str], avoided: Sequence[str]) -> None:
        self._tokenizer, self._is_tokenized = tokenizer, isinstance(tokenizer.splitter, Pretokenized)
        self._tokens = [self._within_a_sentence(phrase) for phrase in required]
        if not all(self._tokens):
            raise UserError(f"the phrase {required[self._tokens.index([])]!r} has no tokens in this model. Remove it")
        self.required = list(map(tokenizer.vocabulary.encode, self._tokens))
        # A tokenizer may normalize text, and then nothing could ever match the user's own spelling.
        spelled = [tokenizer.splitter.join(own) or phrase for own, phrase in zip(self._tokens, required, strict=True)]
        self._wanted = [pattern_of(self._words(one) or one) for one in spelled]
        self._avoided = [pattern_of(self._words(one) or one) for one in avoided]
        self._with_unknown = [number for number, own in enumerate(self._tokens) if tokenizer.vocabulary.lacking(own)]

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
            own = self.required[number]
            for start in range(len(ids)):
                places = slice(start, start + len(own))
                if free[places] == own:
                    tokens[places], free[places] = self._tokens[number], [-1] * len(own)
                    break
        return tokens

    def _within_a_sentence(self, phrase: str) -> list[str]:
        """A tokenizer treats the start of a line differently."""
        split, space = self._tokenizer.splitter.split, "" if unspaced_characters(phrase.strip()[0]) else " "
        head, whole = split("1"), split(f"1{space}{phrase.strip()}")
        return whole[len(head) :] if whole[: len(head)] == head and whole != head else split(phrase)

    def _words(self, text: str) -> str:
        return join_marked_subwords(text) if self._is_tokenized else text
