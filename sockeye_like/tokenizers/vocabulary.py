"""Tokens and their ids, in Sockeye's file format."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sockeye_like.core.errors import UserError

#: The symbols for padding, an unknown word, the start and the end. A vocabulary that we build begins with them.
RESERVED = ("<pad>", "<unk>", "<s>", "</s>")
#: Before a control symbol, it tells that a prompt's template has it, and not a user's text.
OF_TEMPLATE = "\0"
_SPARE_TOKEN = re.compile(r"<pad\d+>")


def vocabulary_name(side: str, number: int = 0) -> str:
    """The file's name. Number 0 is the vocabulary of the words, and the others are those of factors."""
    return f"vocab.{side}.{number}.json"


class SpecialIds(NamedTuple):
    """Two of them may be the same id, as in many pretrained models."""

    pad: int
    unknown: int
    start: int
    end: int


class Vocabulary:
    def __init__(
        self,
        tokens: Sequence[str],
        special: SpecialIds | None = None,
        control: Sequence[int] = (),
        suppressed: Sequence[int] = (),
        other_ends: Sequence[int] = (),
    ) -> None:
        """Without `special`, the reserved symbols tell those ids.

        A pretrained model has further `control` symbols, ordinary tokens that are `suppressed` in decoding, and
        `other_ends` at which a search stops too.
        """
        self.tokens, self._control, self._suppressed = tuple(tokens), control, suppressed
        self.other_ends = tuple(other_ends)
        self._ids = {token: index for index, token in enumerate(tokens)}
        self.special = special or SpecialIds(*(self._ids[symbol] for symbol in RESERVED))
        pad, unknown, start, end = self.special
        self.unknown_token = tokens[unknown]
        #: A vocabulary of bytes has no unknown symbol, and names the end symbol in its place.
        self.unknown_ids = () if unknown == end else (unknown,)
        spare = [index for index, token in enumerate(tokens) if token == f"<pad{index}>"]
        symbols = [index for index in dict.fromkeys((pad, start, *spare, *control)) if index not in (unknown, end)]
        #: The ids that a search must never emit.
        self.banned = tuple(dict.fromkeys([*symbols, *(index for index in suppressed if index != end)]))
        # Text that spells a control symbol is an unknown word: it ends and masks nothing.
        for index in (end, *symbols):
            self._ids[OF_TEMPLATE + tokens[index]] = self._ids.pop(tokens[index])

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, tokens: Iterable[str]) -> list[int]:
        unknown = self.special.unknown
        return [self._ids.get(token, unknown) for token in tokens]

    def lacking(self, tokens: Iterable[str]) -> list[str]:
        return [token for token in tokens if token not in self._ids]

    def decode(self, ids: Iterable[int]) -> list[str]:
        return [self.tokens[index] for index in ids]

    def with_tokens(self, tokens: Sequence[str]) -> "Vocabulary":
        """A vocabulary of other tokens, in which the symbols keep their ids."""
        return Vocabulary(tokens, self.special, self._control, self._suppressed, self.other_ends)

    def to_json(self) -> bytes:
        ids = {token: index for index, token in enumerate(self.tokens)}
        return json.dumps(ids, ensure_ascii=False, indent=1).encode()

    @classmethod
    def from_counts(cls, counts: Mapping[str, int], limit: int, min_count: int, multiple_of: int) -> "Vocabulary":
        return cls(RESERVED).extended(counts, limit, min_count, multiple_of)

    def extended(self, counts: Mapping[str, int], limit: int, min_count: int, multiple_of: int) -> "Vocabulary":
        """Add words by falling count, ties in reverse string order, then spare tokens. A `limit` of 0 keeps all."""
        known = {*self.tokens, *self._ids}
        words = [
            token
            for token, count in counts.items()
            if count >= min_count and token not in known and not _SPARE_TOKEN.fullmatch(token)
        ]
        words.sort(key=lambda token: (counts[token], token), reverse=True)
        tokens = [*self.tokens, *words[: limit or None]]
        size = len(tokens) + -len(tokens) % multiple_of
        return self.with_tokens(tokens + [f"<pad{index}>" for index in range(len(tokens), size)])

    @classmethod
    def read(cls, path: str | Path) -> "Vocabulary":
        entries = _entries(path)
        if problem := _problem(entries):
            raise UserError(f"The vocabulary {path} {problem}.")
        return cls([token for token, _ in sorted(entries, key=lambda entry: entry[1])])


def read_tokens(path: Path) -> list[str]:
    """The tokens of a pretrained model's vocabulary. Only this program writes those, so they are not checked."""
    return [token for token, _ in _entries(path)]


def _entries(path: str | Path) -> Any:
    try:
        # Objects arrive as tuples of pairs, so that a repeated token is seen.
        return json.loads(Path(path).read_bytes(), object_pairs_hook=tuple)
    except OSError as error:
        raise UserError(f"Cannot read the vocabulary {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"The vocabulary {path} is not JSON in UTF-8: {error}.") from error


def _problem(entries: object) -> str | None:
    if not isinstance(entries, tuple) or any(type(index) is not int for _, index in entries):
        return 'must be one JSON object from token to id, such as {"<pad>": 0, "<unk>": 1, "<s>": 2, "</s>": 3, "a": 4}'
    ids: dict[str, int] = {}
    tokens: dict[int, str] = {}
    for token, index in entries:
        if token in ids:
            return f"lists {token!r} twice, as {ids[token]} and {index}. Keep one"
        if index in tokens:
            return f"gives the id {index} to both {tokens[index]!r} and {token!r}"
        if re.search("[\n\ud800-\udfff]", token):
            return f"holds {token!r}, which no line of text can hold"
        ids[token], tokens[index] = index, token
    for symbol in RESERVED:
        if symbol not in ids:
            return f"lacks the symbol {symbol}"
    if missing := set(range(len(tokens))) - tokens.keys():
        return f"has no token with the id {min(missing)}. Ids must run from 0 without a gap"
    return None
