"""The text around each source line of a pretrained model: a task prefix, a prompt or a chat template."""

import re
from dataclasses import dataclass
from typing import Any

from sockeye_like.config.pretrained import SOURCE_PLACE, T5_TYPES, Direction, LanguageOptions
from sockeye_like.core.errors import UserError
from sockeye_like.data.text.languages import english_name

_T5_PROMPT = "translate {source_lang} to {target_lang}: {source}"
_PLAIN_PROMPT = "{source_lang}: {source}\n{target_lang}:"
_CHAT_PROMPT = "Translate from {source_lang} to {target_lang}:\n{source}"
_ANSWER = "{target}"


@dataclass(frozen=True)
class Prompt:
    """It is stored with a model, since a chat template may hold the date of the day on which it is rendered."""

    template: str = SOURCE_PLACE
    #: The token that ends the assistant's turn, if the template is a chat's
    end_of_turn: str | None = None

    @classmethod
    def choose(cls, options: LanguageOptions, tokenizer: Any, model_type: str, has_encoder: bool) -> "Prompt":
        given = options.prompt and options.prompt.replace("\\n", "\n")
        if has_encoder:
            return cls(given or (_T5_PROMPT if model_type in T5_TYPES else SOURCE_PLACE))
        if not (options.chat_template and tokenizer.chat_template):
            return cls(given or _PLAIN_PROMPT)
        turns = [{"role": "user", "content": given or _CHAT_PROMPT}, {"role": "assistant", "content": _ANSWER}]
        asked, answered = (
            tokenizer.apply_chat_template(own, tokenize=False, add_generation_prompt=is_open, enable_thinking=False)
            for own, is_open in ((turns[:1], True), (turns, False))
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
