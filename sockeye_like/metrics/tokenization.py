"""Choosing how metrics split text into words."""

from collections.abc import Callable, Sequence

import regex
from sacrebleu.tokenizers.tokenizer_char import TokenizerChar
from sacrebleu.tokenizers.tokenizer_zh import TokenizerZh

from sockeye_like.data.text.scripts import UNSPACED_LANGUAGES, plain_code, unspaced_characters

_LINES_SAMPLED = 1000
#: In a corpus of several languages, this many lines without spaces would already go unscored.
_UNSPACED_SHARE = 0.2
_NOT_HAN = regex.compile(r"[^\p{Han}]")
_ATTACHED, _DETACHED = (regex.compile(rf"{before}[.,!?;:।؟،](\s|$)") for before in (r"[\p{L}\p{M}]", r"\s"))


def choose_tokenizer(references: Sequence[str], language: str | None = None, is_raw: bool | None = None) -> str:
    """One of sacrebleu's names. Where `is_raw` is unknown, the punctuation tells."""
    if language and plain_code(language) in UNSPACED_LANGUAGES:
        return "zh" if plain_code(language) == "zh" else "char"
    sample = references[:: len(references) // _LINES_SAMPLED + 1]
    # Text that another tool has split into words has a space for every two or three characters.
    unspaced = [line for line in sample if 2 * unspaced_characters(line) > sum(map(str.isalpha, line))]
    text = " ".join(unspaced)
    is_split = not is_raw and 5 * (len(text.split()) - len(unspaced)) > unspaced_characters(text)
    if len(unspaced) > _UNSPACED_SHARE * len(sample) and not is_split:
        # The tokenizer zh leaves kana and Thai unsplit.
        others = unspaced_characters("".join(_NOT_HAN.findall(text)))
        return "char" if others > 0.1 * unspaced_characters(text) else "zh"
    if is_raw is None:
        text = "\n".join(sample)
        is_raw = len(_ATTACHED.findall(text)) > len(_DETACHED.findall(text))
    return "13a" if is_raw else "none"


def word_splitter(tokenizer: str) -> Callable[[str], str]:
    """For TER, ROUGE and WER, which count what lies between spaces. It adds spaces where a script has none."""
    splitters: dict[str, Callable[[], Callable[[str], str]]] = {"zh": TokenizerZh, "char": TokenizerChar}
    return splitters[tokenizer]() if tokenizer in splitters else str
