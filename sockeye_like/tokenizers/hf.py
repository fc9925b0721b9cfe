"""A Hugging Face text model's tokenizer, and what surrounds each line: prompt, language tokens, start and end."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import Direction, is_near_miss, model_code, nearest_codes
from sockeye_like.tokenizers.hf_splitter import HfSplitter, special_tokens, unknown_id
from sockeye_like.tokenizers.options import SIDES
from sockeye_like.tokenizers.prompts import TARGET_TOKEN, Prompt
from sockeye_like.tokenizers.tokenizer import Frame, Tokenizer, Tokenizers
from sockeye_like.tokenizers.vocabulary import SpecialIds, Vocabulary

#: For each tokenizer class: how a language's code is spelled as a token, and what its codes look like
_LANGUAGE_TOKENS = {
    "Marian": (">>{}<<", r"\w+"),
    "M2M100": ("__{}__", r"[a-z]{2,3}"),
    "Nllb": ("{}", r"[a-z]{3}_[A-Z][a-z]{3}"),
    "MBart": ("{}", r"[a-z]{2}_[A-Z]{2}"),
    "T5": ("<2{}>", r"[a-z]{2,3}(?:_\w+)?"),
}
#: These name only the target's language, and before the source. Of T5's family, that is MADLAD.
_TARGET_ONLY = ("Marian", "T5")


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
    #: As in `model_code`. A tuned model keeps the way by which its languages were matched.
    by_variant: bool = True

    @classmethod
    def of(cls, tokenizer: Any, config: Any, generation: Any, starts_with_language: bool = False) -> "HfTokenizers":
        if hasattr(tokenizer, "src_lang"):
            # The language is replaced in each frame, but without one the tokenizer takes no target.
            tokenizer.tgt_lang = tokenizer.tgt_lang or tokenizer.src_lang
        source = tokenizer.get_vocab() | getattr(tokenizer, "lang_token_to_id", {})
        sides = [(source, config.vocab_size)] * 2
        if getattr(tokenizer, "separate_vocabs", False):
            sides[1] = tokenizer.target_encoder, config.decoder_vocab_size
        text = cls(tokenizer, config, generation, [_by_id(*side) for side in sides], starts_with_language)
        if hasattr(tokenizer, "src_lang") and text._family and not text._has_its_languages():
            raise UserError(
                "This model's tokenizer lacks its language tokens, as transformers reads it without tokenizer.json. "
                "Copy that file from the model that it comes from."
            )
        return text

    def _has_its_languages(self) -> bool:
        return bool(self.languages) and set(self.languages.values()) <= set(self.tokens[0])

    def code_of(self, language: str) -> str | None:
        return model_code(language, self.languages, self.by_variant)

    def near_misses(self, direction: Direction) -> list[str]:
        wanted = ((SIDES[side], language) for side in self._told_sides if (language := direction[side]))
        return [
            f"--{side}-lang {language}: this model has no code for just that, so the nearest is used, {code}."
            for side, language in wanted
            if (code := self.code_of(language)) and is_near_miss(language, code)
        ]

    @property
    def _told_sides(self) -> tuple[int, ...]:
        return (1,) if self._family in _TARGET_ONLY else (0, 1)

    @functools.cached_property
    def declared_ends(self) -> list[int]:
        stated = self.generation.eos_token_id, getattr(self.config, "eos_token_id", None), self.tokenizer.eos_token_id
        ids = (index for entry in stated for index in (entry if isinstance(entry, list) else [entry]))
        return [index for index in dict.fromkeys(ids) if isinstance(index, int) and index < len(self.tokens[1])]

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
        merging = len(target.ids(self._tail(direction))) - len(target.before)
        if not (after := source.after[: len(source.after) - merging]):
            raise UserError("--prompt needs some words after {source}, such as 'English: {source}\\nGerman:'.")
        return Frame.of(
            [*([] if self.prompt.end_of_turn else before), *source.before], after[:-1], after[-1:], [self._end]
        )

    @functools.cached_property
    def languages(self) -> dict[str, str]:
        """From the model's codes to their tokens. It is empty where no token names a language."""
        if not self._family or (self._family == "T5" and self.prompt and TARGET_TOKEN not in self.prompt.template):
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
        sides = self._told_sides
        wanted = dict.fromkeys(code for direction in directions for side in sides if (code := direction[side]))
        new = [code for code in wanted if self.languages and not self.code_of(code)]
        if new and self.reads_language_as_text:
            raise UserError(f"MADLAD cannot gain the language {new[0]}. Give the code of a near one that it has.")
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
            other_ends=[]
            if self.config.is_encoder_decoder
            else [index for index in self.declared_ends if index != end],
        )

    @property
    def reads_language_as_text(self) -> bool:
        """MADLAD's tokenizer puts a space before the token, so that is tokenized with the prompt."""
        return self._family == "T5" and bool(self.languages)

    def prompt_for(self, direction: Direction) -> Prompt:
        """With the languages filled in."""
        token = self.tokens[0][self._language_id(1, direction[1])] if self.reads_language_as_text else ""
        return (self.prompt or Prompt()).with_languages(direction, token)

    def _tail(self, direction: Direction) -> str:
        return self.prompt_for(direction).sections[2].rstrip(" ")

    def _splitters(self, direction: Direction) -> list[HfSplitter]:
        prompt, tail = self.prompt_for(direction), self._tail(direction)
        before_target = "" if self.config.is_encoder_decoder else tail
        if before_target and not before_target.endswith(("\n", *special_tokens(self.tokenizer))):
            before_target += " "
        return [
            HfSplitter(self.tokenizer, self.tokens[side], side, prompt, *around, spells=self.is_extended)
            for side, around in enumerate(((prompt.sections[0], tail), (before_target, "")))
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
        if not (code := self.code_of(language)):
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
