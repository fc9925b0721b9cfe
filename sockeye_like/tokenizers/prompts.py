"""A pretrained model's prompt: its template, the fields that fill it, and conversations."""

import contextlib
import dataclasses
import datetime
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import Direction, english_name
from sockeye_like.tokenizers.options import CONVERSATION, SOURCE_PLACE, LanguageOptions

#: The fields that mean something. Any other is a column of the corpus, or a key of the input.
TERMS, PREVIOUS, DOCUMENT, MESSAGES = "terms", "previous", "document", "messages"
#: Where a token for the target's language goes, for a model that reads it as a part of the text
TARGET_TOKEN = "{target_token}"
#: It stands for a line break in a row of a corpus. Unicode keeps this character for such uses.
LINE_BREAK = "\ufdd0"

Fields = Mapping[str, str]
Turns = Sequence[tuple[str, str]]

_PLAIN_PROMPT = "{source_lang}: {source}\n{target_lang}:"
_CHAT_PROMPT = "Translate from {source_lang} to {target_lang}:\n{source}"
_ANSWER = "{target}"
_PLACE = re.compile(r"\{\{([^\W\d][\w-]*)\}\}|\{([^\W\d][\w-]*)\}")
_NO_FIELDS = {"source", "source_lang", "target_lang", "target_token"}
#: A long paragraph before a line would push many pairs over the length limit.
_MOST_PREVIOUS = 300
_TURNS = 'a list such as [{"role": "user", "content": "Hello"}]'


@dataclass(frozen=True)
class Prompt:
    """A prompt is stored with its model, since a chat template may hold the date of the day on which it is rendered."""

    template: str = SOURCE_PLACE
    #: The token that ends the assistant's turn, if the template is a chat's
    end_of_turn: str | None = None
    #: Only these and the source are filled in. Other braces are text.
    fields: Sequence[str] = ()
    #: For conversations, which are rendered one by one: the system prompt of those without one, and the date
    system: str | None = None
    day: str | None = None

    @classmethod
    def choose(cls, options: LanguageOptions, tokenizer: Any, for_encoder: str | None) -> "Prompt":
        """`for_encoder` is the default template of a model that has an encoder."""
        (given, system), fields = _unescaped(options.prompt, options.system_prompt)
        is_chat = bool(options.chat_template and tokenizer.chat_template and not for_encoder)
        given = given or for_encoder or (_CHAT_PROMPT if is_chat else _PLAIN_PROMPT)
        if given == CONVERSATION:
            day = datetime.date.today().isoformat()
            asked, end = _rendered(tokenizer if is_chat else None, [("user", SOURCE_PLACE)], day)
            return cls(CONVERSATION + asked[asked.index(SOURCE_PLACE) :], end, fields, system, day)
        if not is_chat:
            return cls(f"{system}\n\n{given}" if system else given, None, fields)
        asked, end = _rendered(tokenizer, [*([("system", system)] if system else []), ("user", given)], None)
        return cls(asked, end, fields)

    @property
    def names_languages(self) -> bool:
        return any(place in f"{self.template}{self.system}" for place in ("{source_lang}", "{target_lang}"))

    def with_languages(self, direction: Direction, target_token: str = "") -> "Prompt":
        def name(place: re.Match[str]) -> str:
            if code := direction[place[1] == "target"]:
                return english_name(code)
            raise UserError(
                f"--{place[1]}-lang is needed, since this model is told the languages by a prompt. "
                "Or give a --prompt of your own."
            )

        template, system = (
            re.sub(r"\{(source|target)_lang\}", name, text or "") for text in (self.template, self.system)
        )
        template = template.replace(TARGET_TOKEN, target_token or TARGET_TOKEN)
        return dataclasses.replace(self, template=template, system=system or None)

    @property
    def sections(self) -> tuple[str, str, str]:
        """The text before the first place, that from the first to the last, and that after it."""
        head, *_, tail = _cut_at(self.template, ("source", *self.fields))
        return head, self.template[len(head) : len(self.template) - len(tail)], tail

    def filled(self, line: str, fields: Fields, tokenizer: Any) -> list[str]:
        """The middle section, as the template's text and the user's in turns. It begins and ends with the former."""
        template, values = self.sections[1], {**fields, "source": line}
        if MESSAGES in self.fields:
            turns = json.loads(fields[MESSAGES])
            values |= {f"#{number}": content for number, (_, content) in enumerate(turns)}
            places = [(role, f"{{#{number}}}") for number, (role, _) in enumerate(turns)]
            if self.system and "system" not in dict(turns):
                places.insert(0, ("system", self.system))
            asked, _ = _rendered(tokenizer if self.end_of_turn else None, [*places, ("user", SOURCE_PLACE)], self.day)
            template = asked[: asked.index(SOURCE_PLACE) + len(SOURCE_PLACE)]
        parts = _cut_at(template, [name for name in values if name in self.fields or name not in fields])
        parts[1::2] = (values[name] for name in parts[1::2])
        return parts


def field_text(name: str, value: object) -> str:
    """A field's value as a prompt takes it, from JSON or from Python. Raises ValueError, with the cause."""
    if name == MESSAGES:
        turns = turns_of(value)
        if turns and turns[-1][0] == "user":
            raise ValueError(f'beside a text, "{MESSAGES}" are the turns before it, and must not end with the user\'s')
        return json.dumps(turns, ensure_ascii=False)
    if name == TERMS and isinstance(value, Mapping):
        return listed_terms((str(term), str(translation)) for term, translation in value.items() if translation)
    if not isinstance(value, str | int | float):
        raise ValueError(f'"{name}" must be a string')
    return value if isinstance(value, str) else json.dumps(value)


def listed_terms(terms: Iterable[tuple[str, str]]) -> str:
    return "; ".join(dict.fromkeys(f"{term} = {translation}" for term, translation in terms))


def turns_of(messages: object) -> list[tuple[str, str]]:
    """The role and the text of each message. Raises ValueError, with the cause."""
    if not (isinstance(messages, list | tuple) and all(isinstance(message, Mapping) for message in messages)):
        raise ValueError(f'"{MESSAGES}" must be {_TURNS}')
    turns = list[tuple[str, str]]()
    for number, message in enumerate(messages, 1):
        role, content = str(message.get("role")).strip().lower(), message.get("content")
        if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("text") for part in content):
            content = "".join(str(part["text"]) for part in content)
        expected = ["assistant"] if turns and turns[-1][0] == "user" else ["user"] if turns else ["system", "user"]
        if role not in expected:
            raise ValueError(f"message {number} must have the role {' or '.join(expected)}, not {ascii(role)[:40]}")
        if message.get("tool_calls") or message.get("function_call"):
            raise ValueError(f"message {number} calls a tool, which is not supported")
        if not isinstance(content, str):
            raise ValueError(f'the "content" of message {number} is not text')
        turns.append((role, content.strip()))
    return turns


class Documents:
    """Follows lines in their order, to tell each the one before it in its document."""

    def __init__(self) -> None:
        self._document, self._line = "", ""

    def with_previous(self, line: str, fields: Fields) -> dict[str, str]:
        """A blank line ends a document too. A line may bring its own previous one."""
        document = fields.get(DOCUMENT, "")
        previous = self._line if document == self._document else ""
        self._document, self._line = document, as_previous(line)
        return {PREVIOUS: previous, **fields}


def as_previous(line: str) -> str:
    """The end of a long line, from the start of a word if it has spaces."""
    end = line.strip()[-_MOST_PREVIOUS:]
    return end.split(maxsplit=1)[-1] if len(line.strip()) > _MOST_PREVIOUS else end


def _unescaped(*templates: str | None) -> tuple[list[str], list[str]]:
    """The templates as they are meant, and their fields. Double braces stand for single ones that are text."""
    texts = [(template or "").replace("\\n", "\n") for template in templates]
    places = [place for text in texts for place in _PLACE.findall(text)]
    fields = [name for name in dict.fromkeys(name for _, name in places) if name and name not in _NO_FIELDS]
    if both := [name for name, _ in places if name in (*fields, *_NO_FIELDS)]:
        raise UserError(
            f"The prompt cannot have {{{{{both[0]}}}}} as text, since {{{both[0]}}} is filled in. Rename it."
        )
    if "target" in fields:
        raise UserError(f"The prompt cannot have {_ANSWER}, since the model writes that after it.")
    return [_PLACE.sub(lambda place: f"{{{place[1] or place[2]}}}", text) for text in texts], fields


def _cut_at(template: str, names: Iterable[str]) -> list[str]:
    """Its text and the names of its places in turns."""
    return re.split(rf"\{{({'|'.join(map(re.escape, names))})\}}", template)


def _rendered(tokenizer: Any, turns: Turns, day: str | None) -> tuple[str, str | None]:
    """All up to the assistant's answer, and the token that ends that. Without a `tokenizer` the form is a plain one."""
    if tokenizer is None:
        return "".join(f"{role.title()}: {content}\n" for role, content in turns) + "Assistant:", None
    # Gemma 2 has no system turn, and some templates take a message only as a list of parts.
    folded = [("user", f"{turns[0][1]}\n\n{turns[1][1]}"), *turns[2:]] if turns[0][0] == "system" else turns
    cause = "it changes the message"
    for chat, as_parts in ((turns, False), (turns, True), (folded, False), (folded, True)):
        try:
            asked = _applied(tokenizer, chat, as_parts, day)
        except (jinja2.TemplateError, TypeError) as error:
            cause = " ".join(str(error).split())[:200]
            continue
        if asked.count(SOURCE_PLACE) == 1 and all(content.strip() in asked for _, content in turns):
            break
    else:
        raise UserError(
            f"The chat template of {tokenizer.name_or_path} takes no plain text ({cause}). Add --chat-template false, "
            "and give the model's whole input as --prompt."
        )
    opening = closing = ""
    with contextlib.suppress(jinja2.TemplateError, TypeError):
        opening, _, closing = _applied(tokenizer, [*chat, ("assistant", _ANSWER)], as_parts, day).rpartition(_ANSWER)
    # A model would reason first, and its reasoning would be taken for the answer.
    if opening.startswith(asked) and opening[len(asked) :].strip():
        asked = opening
    elif asked.rstrip().endswith("<think>"):
        asked = f"{asked.rstrip()}\n\n</think>\n\n"
    endings = [token for token in tokenizer.get_added_vocab() if closing.strip().startswith(token)]
    return asked, max(endings, key=len, default=tokenizer.eos_token)


def _applied(tokenizer: Any, turns: Turns, as_parts: bool, day: str | None) -> str:
    messages: Iterator[dict[str, Any]] = (
        {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text} for role, text in turns
    )
    settings = {"strftime_now": datetime.date.fromisoformat(day).strftime} if day else {}
    return str(
        tokenizer.apply_chat_template(
            list(messages),
            tokenize=False,
            add_generation_prompt=turns[-1][0] == "user",
            enable_thinking=False,
            **settings,
        )
    )
