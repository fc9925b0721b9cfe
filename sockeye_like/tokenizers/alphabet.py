"""Which words a model cannot read, and which signs it can be shown in a plainer form."""

import functools
import unicodedata
from collections.abc import Iterator

import regex

from sockeye_like.core.languages import UNSPACED
from sockeye_like.tokenizers.hf_splitter import CHANGES_MEANING, NOT_ASCII
from sockeye_like.tokenizers.spans import BLANK
from sockeye_like.tokenizers.splitters import Subwords
from sockeye_like.tokenizers.tokenizer import Tokenizer

_LOOKALIKES = str.maketrans("‘’‚‛“”„«»‐‑–—−", '\'\'\'\'"""""-----')
_WORD_OR_SIGN = regex.compile(
    rf"(?:(?![{UNSPACED}\p{{Lm}}])[\p{{L}}\p{{M}}\p{{Nd}}]|(?<=\d)[.,:](?=\d)){{1,100}}|[^\s{BLANK}]"
)


def lookalike(character: str) -> str:
    """A plainer spelling that means the same. Invisible characters have none."""
    if unicodedata.category(character) == "Cf":
        return ""
    if CHANGES_MEANING.match(character):
        return character
    return unicodedata.normalize("NFKC", character).translate(_LOOKALIKES)


class Alphabet:
    def __init__(self, tokenizer: Tokenizer, seldom_read: str) -> None:
        self._tokenizer, self._seldom_read = tokenizer, set(seldom_read)
        self.reads = functools.lru_cache(2**16)(self._can_read)

    def plainer(self, text: str) -> str:
        """With lookalikes for the signs that the model lacks, such as curly quotes."""
        return NOT_ASCII.sub(lambda match: match[0] if self.reads(match[0]) else lookalike(match[0]), text)

    def unreadable(self, prose: str, in_any_case: bool) -> Iterator["regex.Match[str]"]:
        """The words and signs that would reach the model as unknown tokens, or with another meaning."""
        if CHANGES_MEANING.search(prose) or not self._can_read(prose.replace(BLANK, " ")):
            for match in _WORD_OR_SIGN.finditer(prose):
                word = self.plainer(match[0])
                if not any(map(self.reads, (word, word.lower(), word.capitalize()) if in_any_case else (word,))):
                    yield match

    def _can_read(self, text: str) -> bool:
        splitter = self._tokenizer.splitter
        tokens = splitter.split(text)
        # A model of ours has a piece for each character that it has seen, so it has not learned what bytes mean.
        has_bytes = isinstance(splitter, Subwords) and any(token.startswith("<0x") for token in tokens)
        if has_bytes or self._seldom_read.intersection(text) or set(self._tokenizer.vocabulary.lacking(tokens)) - {"▁"}:
            return False
        signs = CHANGES_MEANING.findall(text)
        return not signs or set(signs) <= set(splitter.join(tokens))
