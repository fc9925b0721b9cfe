"""Language codes. Users write ``de``, and models spell it ``de``, ``deu``, ``deu_Latn`` or ``de_DE``."""

import difflib
import re
from collections.abc import Collection
from typing import NamedTuple

from babel import Locale
from babel.core import get_global

from sockeye_like.core.errors import UserError

#: Unicode's tables keep these apart from the language that models mean by them.
_SAME = {"no": "nb"}


class _Language(NamedTuple):
    code: str
    script: str | None


def own_code(wanted: str, codes: Collection[str]) -> str | None:
    """Which of a model's `codes` means the language `wanted`. Without a script, that is its usual one."""
    if wanted in codes:
        return wanted
    language = _parsed(wanted)
    same = [code for code in sorted(codes) if _parsed(code).code == language.code]
    fitting = [code for code in same if _parsed(code).script == language.script]
    if not fitting and len(same) == 1 and not re.search("[-_]", wanted):
        return same[0]
    # Such as ara beside ara_Latn, or the macrolanguage beside its main member
    return min(fitting, key=lambda code: (code.partition("_")[0] != wanted, len(code)), default=None)


def nearest_codes(wanted: str, codes: Collection[str]) -> list[str]:
    same = [code for code in sorted(codes) if _parsed(code).code == _parsed(wanted).code]
    return same or difflib.get_close_matches(wanted, codes, 5, 0)


def is_same_language(one: str, other: str) -> bool:
    return _parsed(one) == _parsed(other)


def english_name(code: str) -> str:
    """For a prompt. A capitalized word is taken for the name itself."""
    if code.istitle() and len(code) > 3:
        return code
    language, english = _parsed(code), Locale("en")
    if name := english.languages.get(language.code):
        is_usual = language.script in (_parsed(language.code).script, None)
        return str(name) if is_usual else f"{name} ({english.scripts.get(language.script, language.script)})"
    raise UserError(f"The prompt needs the name of the language {code!r}, which is unknown. Give it, such as German.")


def _parsed(code: str) -> _Language:
    first, *rest = re.split("[-_]", code)
    language = str(get_global("language_aliases").get(first.lower(), first.lower())).partition("_")[0]
    language, likely = _SAME.get(language, language), get_global("likely_subtags")
    usual = likely.get("_".join([language, *map(str.upper, rest[-1:])])) or likely.get(language) or ""
    return _Language(language, _written_script(code) or _written_script(usual))


def _written_script(code: str) -> str | None:
    return next((part.title() for part in re.split("[-_]", code)[1:] if len(part) == 4), None)
