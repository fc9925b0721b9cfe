"""A Hugging Face text model's tokenizer, and what surrounds each line: prompt, language tokens, start and end."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import Direction, english_name, model_code, nearest_codes
from sockeye_like.tokenizers.hf_splitter import HfSplitter, special_tokens, unknown_id
from sockeye_like.tokenizers.options import SIDES, SOURCE_PLACE, LanguageOptions
from sockeye_like.tokenizers.tokenizer import Frame, Tokenizer, Tokenizers
from sockeye_like.tokenizers.vocabulary import SpecialIds, Vocabulary

_PLAIN_PROMPT = "{source_lang}: {source}\n{target_lang}:"
_CHAT_PROMPT = "Translate from {source_lang} to {target_lang}:\n{source}"
_ANSWER = "{target}"
#: For each tokenizer class: how a language's code is spelled as a token, and what its codes look like
_LANGUAGE_TOKENS = {
    "Marian": (">>{}<<", r"\w+"),
    "M2M100": ("__{}__", r"[a-z]{2,3}"),
    "Nllb": ("{}", r"[a-z]{3}_[A-Z][a-z]{3}"),
    "MBart": ("{}", r"[a-z]{2}_[A-Z]{2}"),
}


@dataclass(frozen=True)
class Prompt:
    """A prompt is stored with its model, since a chat template may hold the date of the day on which it is rendered."""

    template: str = SOURCE_PLACE
    #: The token that ends the assistant's turn, if the template is a chat's
    end_of_turn: str | None = None

    @classmethod
    def choose(cls, options: LanguageOptions, tokenizer: Any, for_encoder: str | None) -> "Prompt":
        """`for_encoder` is the default template of a model that has an encoder."""
        given = options.prompt and options.prompt.replace("\\n", "\n")
        if for_encoder:
            return cls(given or for_encoder)
        if not (options.chat_template and tokenizer.chat_template):
            return cls(given or _PLAIN_PROMPT)
        turns = [{"role": "user", "content": given or _CHAT_PROMPT}, {"role": "assistant", "content": _ANSWER}]
        asked, answered = (
            tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=is_open, enable_thinking=False)
            for chat, is_open in ((turns[:1], True), (turns, False))
        )
        if asked.count(SOURCE_PLACE) != 1:
            raise UserError("This model's chat template changes the message. Add --chat-template false.")
        closing = answered.rpartition(_ANSWER)[2].strip()
        endings = [token for token in tokenizer.get_added_vocab() if closing.startswith(token)]
        return cls(asked, max(endings, key=len, default=tokenizer.eos_token))

    @property
    def names_languages(self) -> bool:
        return "{source_lang}" in self.template or "{target_lang}" in self.template

    def around_source(self, direction: Direction) -> tuple[str, str]:
        """The text before the source, and that after it."""

        def name(place: re.Match[str]) -> str:
            if code := direction[place[1] == "target"]:
                return english_name(code)
            raise UserError(
                f"--{place[1]}-lang is needed, since this model is told the languages by a prompt. "
                "Or give a --prompt of your own."
            )

        head, _, tail = re.sub(r"\{(source|target)_lang\}", name, self.template).partition(SOURCE_PLACE)
        return head, tail


@dataclass(frozen=True)
class HfTokenizers:
    #: transformers' tokenizer, configuration and generation settings
    tokenizer: Any
    config: Any
    generation: Any
    #: For each side, the token of each row of the embeddings
    tokens: Sequence[Sequence[str]]
    #: Whether the decoder starts from the target's language token
    starts_with_language: bool = False
    #: A language model has none.
    prompt: Prompt | None = None
    #: The codes of the languages that ``--extend-vocab`` has added
    new_languages: Sequence[str] = ()
    #: Whether it may have added characters
    is_extended: bool = False

    @classmethod
    def of(cls, tokenizer: Any, config: Any, generation: Any, starts_with_language: bool = False) -> "HfTokenizers":
        if hasattr(tokenizer, "src_lang"):
            # The language is replaced in each frame, but without one the tokenizer takes no target.
            tokenizer.tgt_lang = tokenizer.tgt_lang or tokenizer.src_lang
        source = tokenizer.get_vocab() | getattr(tokenizer, "lang_token_to_id", {})
        sides = [(source, config.vocab_size)] * 2
        if getattr(tokenizer, "separate_vocabs", False):
            sides[1] = tokenizer.target_encoder, config.decoder_vocab_size
        return cls(tokenizer, config, generation, [_by_id(*side) for side in sides], starts_with_language)

    def tokenizers(self, direction: Direction) -> Tokenizers:
        sides = zip(self._splitters(direction), self.tokens, strict=True)
        return Tokenizers(*(Tokenizer(splitter, self._vocabulary(tokens)) for splitter, tokens in sides))

    def frame(self, direction: Direction) -> Frame:
        source, target = self._splitters(direction)
        before, after = self._special_ids(0, direction[0])
        if self.config.is_encoder_decoder:
            if self._family == "Marian" and self.languages:
                before = [self._language_id(1, direction[1]), *before]
            first, last = self._special_ids(1, direction[1])
            start = last[-1] if self.starts_with_language else self.generation.decoder_start_token_id
            return Frame.of([*before, *source.before], [*source.after, *after], [start, *first], last or [self._end])
        if not self.prompt:
            start = self.tokenizer.bos_token_id
            return Frame.of([], [], [before[0] if before else self._end if start is None else start], [self._end])
        # White space at the prompt's end may merge with the target's first token, and then counts as the target's.
        merging = len(target.ids(self._around_source(direction)[1])) - len(target.before)
        if not (after := source.after[: len(source.after) - merging]):
            raise UserError("--prompt needs some words after {source}, such as 'English: {source}\\nGerman:'.")
        return Frame.of(
            [*([] if self.prompt.end_of_turn else before), *source.before], after[:-1], after[-1:], [self._end]
        )

    @functools.cached_property
    def languages(self) -> dict[str, str]:
        """From the model's codes to their tokens. It is empty where no token names a language."""
        if not self._family:
            return {}
        spelling, code = _LANGUAGE_TOKENS[self._family]
        pattern = re.compile(spelling.format(f"({code})"))
        candidates = special_tokens(self.tokenizer) if spelling == "{}" else self.tokens[0]
        tokens = {match[1]: token for token in candidates if (match := pattern.fullmatch(token))}
        return tokens | {code: spelling.format(code) for code in self.new_languages}

    def extended(self, directions: Sequence[Direction]) -> "HfTokenizers":
        """A copy with a token for each language that it lacks, ready to gain characters."""
        if list(self.tokens[0]) != list(self.tokens[1]):
            raise UserError("--extend-vocab cannot extend a Marian model that has a vocabulary for each side.")
        sides = (1,) if self._family == "Marian" else (0, 1)
        wanted = dict.fromkeys(code for direction in directions for side in sides if (code := direction[side]))
        new = [code for code in wanted if self.languages and not model_code(code, self.languages)]
        tokens = [*self.tokens[0], *(_LANGUAGE_TOKENS[self._family][0].format(code) for code in new)]
        if len(set(tokens)) < len(tokens):
            raise UserError(
                f"{' or '.join(new)} already is a piece of this model's text. Add a script, as in xyz_Latn."
            )
        return dataclasses.replace(
            self, tokens=[tokens] * 2, new_languages=[*self.new_languages, *new], is_extended=True
        )

    @functools.cached_property
    def _family(self) -> str:
        return next((name for name in _LANGUAGE_TOKENS if type(self.tokenizer).__name__.startswith(name)), "")

    @functools.cached_property
    def _end(self) -> int:
        end = (self.prompt and self.prompt.end_of_turn) or self.tokenizer.eos_token
        if end not in self.tokens[1]:
            raise UserError("This model's tokenizer has no end-of-sequence token, so its outputs could never end.")
        return self.tokens[1].index(end)

    def _vocabulary(self, tokens: Sequence[str]) -> Vocabulary:
        unknown, control = unknown_id(self.tokenizer), {*special_tokens(self.tokenizer), *self.languages.values()}
        end = self._end
        single_words = [ids[0] for ids in self.generation.bad_words_ids or () if len(ids) == 1]
        return Vocabulary(
            tokens,
            # A frame has the start and does the padding.
            SpecialIds(pad=end, unknown=end if unknown is None else unknown, start=end, end=end),
            control=[index for index, token in enumerate(tokens) if token in control],
            suppressed=[*(self.generation.suppress_tokens or ()), *single_words],
        )

    def _around_source(self, direction: Direction) -> tuple[str, str]:
        head, tail = self.prompt.around_source(direction) if self.prompt else ("", "")
        return head, tail.rstrip(" ")

    def _splitters(self, direction: Direction) -> list[HfSplitter]:
        head, tail = self._around_source(direction)
        before_target = "" if self.config.is_encoder_decoder else tail
        if before_target and not before_target.endswith(("\n", *special_tokens(self.tokenizer))):
            before_target += " "
        return [
            HfSplitter(self.tokenizer, self.tokens[side], side, *around, spells=self.is_extended)
            for side, around in enumerate(((head, tail), (before_target, "")))
        ]

    def _special_ids(self, side: int, language: str | None) -> tuple[list[int], list[int]]:
        """What the tokenizer itself puts before and after a line, with the token of this language."""
        text = {("text", "text_target")[side]: "a"}
        ids, bare = (self.tokenizer(**text, add_special_tokens=adds)["input_ids"] for adds in (True, False))
        first = next(place for place in range(len(ids)) if ids[place : place + len(bare)] == bare)
        languages = set(self.languages.values())
        before, after = (
            [self._language_id(side, language) if self.tokens[side][index] in languages else index for index in part]
            for part in (ids[:first], ids[first + len(bare) :])
        )
        return before, after

    def _language_id(self, side: int, language: str | None) -> int:
        flag, codes = f"--{SIDES[side]}-lang", self.languages
        if not language:
            raise UserError(f"{flag} is needed, since this model has {len(codes)} languages, such as {min(codes)}.")
        if not (code := model_code(language, codes)):
            raise UserError(
                f"{flag} {language}: this model has no such language. The nearest of its {len(codes)} codes are "
                f"{', '.join(nearest_codes(language, codes))}. Fine-tuning with --extend-vocab adds a language."
            )
        return self.tokens[0].index(codes[code])


def _by_id(ids: dict[str, int], rows: int) -> list[str]:
    """Embeddings often have spare rows, which get spare tokens that a search never emits."""
    tokens = [f"<pad{index}>" for index in range(rows)]
    for token, index in ids.items():
        if index < rows:
            tokens[index] = token
    return tokens
