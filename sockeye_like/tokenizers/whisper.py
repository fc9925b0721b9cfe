"""Whisper's tokenizer, and its tokens for languages, tasks and times. Their ids differ between its releases."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import regex

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import CHINESE_OR_JAPANESE, model_code, nearest_codes, plain_code, unspaced_characters
from sockeye_like.tokenizers.units import composed
from sockeye_like.tokenizers.vocabulary import vocabulary_name

TIMESTAMP_SECONDS = 0.02
#: This size tells an English-only model whose generation settings are missing, or too old to say so.
_ENGLISH_ONLY_CLASSES = 51864
#: A token of Thai or its like is often less than a syllable, so their words are the phrases between spaces.
_BEGINS_WORD = regex.compile(rf"[\s{CHINESE_OR_JAPANESE}]")


class WhisperTokens:
    kind = "whisper"

    def __init__(self, tokenizer: Any, generation: Any, config: Any) -> None:
        self._tokenizer, self._ids = tokenizer, tokenizer.get_vocab()
        self.classes: int = config.vocab_size
        self.positions: int = config.max_target_positions
        self.end, self.start, self.no_times = (
            self._ids[f"<|{name}|>"] for name in ("endoftext", "startoftranscript", "notimestamps")
        )
        self.no_speech: int = self._ids.get("<|nospeech|>") or self._ids["<|nocaptions|>"]
        named = ((re.fullmatch(r"<\|([a-z]{2,3})\|>", token), index) for token, index in self._ids.items())
        #: The English-only models have these tokens too, but were never given them.
        self.languages: dict[str, int] = {}
        if getattr(generation, "is_multilingual", self.classes != _ENGLISH_ONLY_CLASSES):
            self.languages = {match[1]: index for match, index in sorted(named, key=lambda pair: pair[1]) if match}
        self._published_languages = self.languages
        #: For each language that tuning has added, the one whose token it has
        self.lenders: dict[str, str] = {}
        #: What a search must never emit, and what it must not begin with
        self.banned = sorted({*(generation.suppress_tokens or ()), *range(self.end + 1, self.classes)} - {self.end})
        self.banned_first: list[int] = list(generation.begin_suppress_tokens or ())

    def code_of(self, language: str) -> str:
        """Its own code for a language in any spelling or, if it lacks that, the plain one."""
        codes, plain = self.languages or ["en"], plain_code(language)
        return model_code(language, codes) or model_code(plain, codes) or plain

    def language(self, wanted: str, advice: str = "") -> str:
        codes = self.languages or ["en"]
        if (code := self.code_of(wanted)) in codes:
            return code
        nearest = ", ".join(nearest_codes(wanted, codes))
        raise UserError(f"This model does not have the language {wanted}. The nearest are {nearest}.{advice}")

    def lend(self, lender: str, code: str) -> None:
        """Gives a language's token to a new one. An added token would move the times', and break every export."""
        others = {name: other for name, other in self.lenders.items() if name != lender}
        self.adopt(others | {code: self.lenders.get(lender, lender)})

    def adopt(self, lenders: Mapping[str, str]) -> None:
        borrowers, self.lenders = {lender: code for code, lender in lenders.items()}, dict(lenders)
        self.languages = {borrowers.get(code, code): index for code, index in self._published_languages.items()}

    def prompt(self, language: str, target: str | None, has_times: bool = False) -> list[int]:
        """The task token for translating means English, until a run teaches it another `target`."""
        task = self._ids["<|transcribe|>" if target in (None, language) else "<|translate|>"]
        return [
            self.start,
            *([self.languages[language], task] if self.languages else []),
            *[self.no_times] * (not has_times),
        ]

    def generation_settings(self) -> dict[str, Any]:
        """Under transformers' names."""
        settings = {"is_multilingual": bool(self.languages), "no_timestamps_token_id": self.no_times}
        languages = {
            "lang_to_id": {f"<|{code}|>": index for code, index in self._published_languages.items()},
            "task_to_id": {task: self._ids[f"<|{task}|>"] for task in ("transcribe", "translate")},
        }
        return {"suppress_tokens": [], "begin_suppress_tokens": [], **settings, **(languages if self.languages else {})}

    def time(self, seconds: float) -> int:
        return min(self.no_times + 1 + round(seconds / TIMESTAMP_SECONDS), self.classes - 1)

    def encode(self, text: str) -> list[int]:
        """A word begins with its space. Text that spells a special token stays text."""
        parts = re.split(r"(?<=<)(?=\|)", composed(text) if unspaced_characters(text[:1]) else f" {composed(text)}")
        return [index for part in parts for index in self._tokenizer.encode(part, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.backend_tokenizer.decode(list(ids)))

    def words(self, ids: Sequence[int]) -> list[tuple[str, int, int]]:
        """Each word, with the places of its first and its last token. In Chinese and Japanese, each token is one."""
        words, first = list[tuple[str, int, int]](), 0
        for last in range(len(ids)):
            text = self.decode(ids[first : last + 1])
            # A token may end in the middle of a character.
            if text.endswith("\ufffd") and last - first < 3 and last + 1 < len(ids):
                continue
            if words and not _BEGINS_WORD.match(text):
                before, first, _ = words.pop()
                text = before + text
            words.append((text, first, last))
            first = last + 1
        return [(" ".join(text.split()), first, last) for text, first, last in words if text.strip()]

    def files(self) -> dict[str, bytes]:
        """The vocabulary, whose digest tells whether prepared data fits this model."""
        return {vocabulary_name("trg"): json.dumps(self._ids, sort_keys=True).encode()}
