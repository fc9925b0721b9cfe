"""From lines to the tokens of a transformers tokenizer, and back."""

import copy
import json
import re
import threading
import unicodedata
from collections.abc import Container, Iterator, Sequence
from typing import Any

import regex

from sockeye_like.storage.lines import split_tokens
from sockeye_like.tokenizers.prompts import LINE_BREAK, MESSAGES, Fields, Prompt
from sockeye_like.tokenizers.vocabulary import OF_TEMPLATE

#: transformers' tokenizers switch between modes as they work.
_LOCK = threading.Lock()
#: Lines that begin and end differently, to find out which tokens of a prompt stay the same beside any line
_PROBES = ("A b.", "zz 1", "(q)?", '"x,"', "the end")
#: No tokenizer has this character for private use, or changes it. So it holds the place of one that would be changed.
_HOLDER = "\ue000"
NOT_ASCII = re.compile(r"[^\s\x00-\x7f]")
#: Unicode's compatibility forms turn 10³ into 103 and 1½ into 11⁄2.
CHANGES_MEANING = regex.compile(r"[\p{No}\p{Nl}\p{Lm}™℠]")


class HfSplitter:
    """A line is tokenized inside its prompt, as transformers would, since its first and last tokens depend on that.

    `before` and `after` are the ids of the prompt, and `split` gives what lies between them.
    """

    def __init__(
        self,
        tokenizer: Any,
        tokens: Sequence[str],
        side: int,
        prompt: Prompt,
        head: str,
        tail: str,
        spells: bool = False,
    ) -> None:
        """With `spells`, a stretch of unknown characters gives a token for each, which a vocabulary can gain.

        So does a character among the `tokens` that the tokenizer would change: any in a target, and in a source one
        whose meaning would change.
        """
        self.fields, self._prompt = tuple(prompt.fields), prompt
        self._side, self._changes = side, dict[str, bool]()
        self._kept: Container[str] | None = {token for token in tokens if len(token) == 1} if spells else ()
        self._tokenizer, self._tokens, self._head, self._tail, self.spells = tokenizer, tokens, head, tail, spells
        self._argument = ("text", "text_target")[side]
        # Marian's and M2M100's tokenizers give no offsets, but they have a SentencePiece model.
        self._subwords = getattr(tokenizer, ("spm_source", "spm_target")[side], getattr(tokenizer, "sp_model", None))
        self._special = tuple(special_tokens(tokenizer))
        self._unknown = unknown_id(tokenizer)
        inside = [self.ids(head + probe + tail) for probe in _PROBES]
        self.before = _common_start([*inside, self.ids(head.rstrip(" "))])
        self.after = _common_start([ids[::-1] for ids in (*inside, self.ids(tail))])[::-1]
        #: The part of the tail that may merge with a line's last token, and so counts as the line's
        self._merging = self.ids(tail)[: len(self.ids(tail)) - len(self.after)]

    def ids(self, text: str) -> list[int]:
        return list(self._encoding(text)["input_ids"])

    def keeping(self, characters: Container[str] | None) -> "HfSplitter":
        """A copy that leaves other characters unchanged. None stands for all, which a vocabulary is about to gain."""
        other = copy.copy(self)
        other._kept = characters
        return other

    def changes(self, character: str) -> bool:
        """Whether the tokenizer would put something else in the place of this visible character."""
        if character not in self._changes:
            is_visible = len(character) == 1 and unicodedata.category(character)[0] not in "CZ"
            tokens = self._split(f"a{character}a") if is_visible else []
            is_lost = is_visible and character not in self.join(tokens) + "".join(tokens)
            self._changes[character] = is_lost and _HOLDER in self._split(_HOLDER)
        return self._changes[character]

    def split(self, line: str, fields: Fields | None = None) -> list[str]:
        """With `fields`, it gives all of the prompt from its first place to its last."""
        held = list[str]()

        def hold(match: re.Match[str]) -> str:
            is_wanted = self._is_kept(match[0]) and (self._side or CHANGES_MEANING.match(match[0]))
            if match[0] != _HOLDER and not (is_wanted and self.changes(match[0])):
                return match[0]
            held.append(match[0])
            return _HOLDER

        def prepared(text: str) -> str:
            text = unicodedata.normalize("NFC", text.replace(LINE_BREAK, "\n").strip())
            return NOT_ASCII.sub(hold, text) if self.spells else text

        if not line.strip():
            return []
        if fields is None:
            tokens = self._split(prepared(line))
        else:
            with _LOCK:
                parts = self._prompt.filled(line, fields, self._tokenizer)
            parts[1::2] = map(prepared, parts[1::2])
            tokens = self._split_filled(parts)
        return [held.pop(0) if held and token == _HOLDER else token for token in tokens]

    def _is_kept(self, character: str) -> bool:
        return self._kept is None or character in self._kept

    def _split(self, line: str) -> list[str]:
        # A line that spells a special token is still text.
        if not any(token in line for token in self._special):
            text = self._head + line + self._tail
            encoding = self._encoding(text)
            ids, first = encoding["input_ids"], len(self.before)
            last = len(ids) - len(self.after)
            if ids[:first] == self.before and ids[last:] == self.after:
                return self._spelled(text, encoding, range(first, last))
        text = f" {line}" if self._head.endswith(" ") else line
        encoding = self._encoding(text, split_special_tokens=True)
        tokens = self._spelled(text, encoding, range(len(encoding["input_ids"])))
        return tokens + [self._tokens[index] for index in self._merging]

    def _split_filled(self, parts: Sequence[str]) -> list[str]:
        """`parts` are the template's text and the user's in turns."""
        tokens, ids = self._of_parts([self._head + parts[0], *parts[1:-1], parts[-1] + self._tail])
        first, last = len(self.before), len(ids) - len(self.after)
        if ids[:first] == self.before and ids[last:] == self.after:
            return tokens[first:last]
        # A field has merged with a token of the frame.
        return self._of_parts(parts)[0] + [self._tokens[index] for index in self._merging]

    def _of_parts(self, parts: Sequence[str]) -> tuple[list[str], list[int]]:
        """Special tokens count as such only in the template."""
        stretches, tokens, ids = [""], list[str](), list[int]()
        # Two fields might also spell one together.
        whole, template = "".join(parts), "\0".join(parts[::2])
        if any(whole.count(token) > template.count(token) for token in self._special):
            pattern = f"({'|'.join(map(re.escape, sorted(self._special, key=len, reverse=True)))})"
            for number, part in enumerate(parts):
                first, *rest = [part] if number % 2 else re.split(pattern, part)
                stretches[-1:] = [stretches[-1] + first, *rest]
        else:
            stretches.append(whole)
        for number, text in enumerate(stretches):
            encoding = self._encoding(text, split_special_tokens=not number % 2)
            spelled = self._spelled(text, encoding, range(len(encoding["input_ids"])))
            tokens += [OF_TEMPLATE + token if number % 2 and token in self._special else token for token in spelled]
            ids += encoding["input_ids"]
        return tokens, ids

    def join(self, tokens: Sequence[str]) -> str:
        with _LOCK:
            text = self._tokenizer.convert_tokens_to_string(list(tokens)) if tokens else ""
        # A line break would shift every later line of a translation.
        return text.strip() if MESSAGES in self.fields else " ".join(split_tokens(text))

    @property
    def signature(self) -> str:
        """What the tokens of a line depend on beside the vocabulary."""
        filled = [self._prompt.sections[1], self._prompt.system] if self.fields else []
        return json.dumps([self._head[-2:] if self._head[-1:].isspace() else "", self._merging, self.spells, *filled])

    def _encoding(self, text: str, **more: bool) -> Any:
        if text.startswith(">>") and hasattr(self._tokenizer, "remove_language_code"):
            # Marian's tokenizer would take a quotation for a language's token. It drops the space.
            text = f" {text}"
        with _LOCK:
            offsets = {"return_offsets_mapping": True} if self._tokenizer.is_fast else {}
            return self._tokenizer(**{self._argument: text}, add_special_tokens=False, verbose=False, **offsets, **more)

    def _spelled(self, text: str, encoding: Any, places: range) -> list[str]:
        """An unknown token is given as the text that it stands for."""
        ids = encoding["input_ids"]
        stretches = {}
        if self._unknown in ids:
            unknown = [place for place, index in enumerate(ids) if index == self._unknown]
            stretches = dict(zip(unknown, self._unknown_stretches(text, encoding, unknown), strict=False))
        tokens: list[str] = []
        for place in places:
            stretch = stretches.get(place)
            # A stretch of which the vocabulary has gained nothing stays one unknown token, as the model knows it.
            is_spelled = self.spells and any(
                self._is_kept(character) or character == _HOLDER for character in stretch or ""
            )
            tokens += stretch if stretch and is_spelled else [stretch or self._tokens[ids[place]]]
        return tokens

    def _unknown_stretches(self, text: str, encoding: Any, places: Sequence[int]) -> Iterator[str]:
        if self._tokenizer.is_fast:
            return ("".join(text[slice(*encoding["offset_mapping"][place])].split()) for place in places)
        pieces = self._subwords.encode(text, out_type=str) if self._subwords else []
        ids = encoding["input_ids"]
        return (pieces[place] for place in places if len(pieces) == len(ids))


def special_tokens(tokenizer: Any) -> list[str]:
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return list(dict.fromkeys([*tokenizer.all_special_tokens, *added]))


def unknown_id(tokenizer: Any) -> int | None:
    """A tokenizer of bytes knows all text, and names no such token, or one that means something else."""
    return tokenizer.unk_token_id if "unk" in (tokenizer.unk_token or "").lower() else None


def _common_start(sequences: Sequence[list[int]]) -> list[int]:
    shared = []
    for first, *others in zip(*sequences, strict=False):
        if any(other != first for other in others):
            break
        shared.append(first)
    return shared
