"""Identifying the language of a text, with py3langid from the extra data."""

import collections
import functools
import importlib.util
from collections.abc import Collection, Sequence
from typing import Any

from sockeye_like.core.extras import import_extra
from sockeye_like.core.languages import plain_code
from sockeye_like.tokenizers.splitters import join_marked_subwords

#: A shorter line does not show its language, and the beginning of a longer one is enough.
_LEAST_BYTES, _MOST_CHARACTERS = 24, 300
_LEAST_LINES, _LEAST_SHARE = 20, 0.5
#: How much likelier than the expected language another must be
_ODDS = 100


def can_identify_languages() -> bool:
    return importlib.util.find_spec("py3langid") is not None


def main_language(lines: Sequence[str]) -> str | None:
    """The language of most of the lines, if there is one."""
    texts = list(filter(None, map(_telling, lines)))
    if len(texts) < _LEAST_LINES:
        return None
    ((language, count),) = collections.Counter(_identifier().classify(text)[0] for text in texts).most_common(1)
    # zxx means no language at all.
    return str(language) if count > _LEAST_SHARE * len(texts) and language != "zxx" else None


def likeliest_language(text: str, codes: Collection[str]) -> tuple[str, float] | None:
    """One of the `codes`, and its probability among them. None if one of them cannot be recognized."""
    chances = dict(_identifier().rank(text[:_MOST_CHARACTERS]))
    if not all(plain_code(code) in chances for code in codes):
        return None
    of_codes = {code: float(chances[plain_code(code)]) for code in codes}
    best = max(of_codes, key=of_codes.__getitem__)
    return best, of_codes[best] / (sum(of_codes.values()) or 1)


def have_wrong_language(languages: Sequence[str | None], rows: Sequence[Sequence[str]]) -> list[bool]:
    """A verdict for each row. A side whose language is None is not checked."""
    return [any(code and _is_other(code, line) for code, line in zip(languages, row, strict=False)) for row in rows]


def free_identifier() -> None:
    """Its model takes 70 MB, which training would carry to its end."""
    _identifier.cache_clear()


def _is_other(language: str, line: str) -> bool:
    if not (text := _telling(line)):
        return False
    best, chance = _identifier().classify(text)
    return bool(best not in (language, "zxx") and chance > _ODDS * dict(_identifier().rank(text))[language])


def _telling(line: str) -> str:
    text = join_marked_subwords(line[:_MOST_CHARACTERS])
    return text if len(text.encode()) >= _LEAST_BYTES else ""


@functools.cache
def _identifier() -> Any:
    langid = import_extra("py3langid", "data", "Identifying languages").langid
    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)
