"""Language codes, their many spellings, and what the script of a language implies."""

import difflib
import functools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import regex

from sockeye_like.core.errors import UserError

#: Two-letter codes, each with its three-letter codes and its names, as they head the columns of spreadsheets
_LANGUAGES = """af afr afrikaans; am amh amharic; ar ara arb arabic; bg bul bulgarian; bn ben bengali; bo bod tibetan;
ca cat catalan; cs ces cze czech; cy cym welsh; da dan danish dansk; de deu ger german deutsch; dz dzo dzongkha;
el ell gre greek; en eng english englisch anglais inglés; es spa spanish español spanisch; et est estonian;
eu eus basque; fa fas pes persian farsi; fi fin finnish suomi; fr fra fre french français französisch; ga gle irish;
gl glg galician; he heb hebrew; hi hin hindi; hr hrv croatian; hu hun hungarian; hy hye armenian; id ind indonesian;
is isl icelandic; it ita italian italiano; ja jpn japanese 日本語; ka kat georgian; kk kaz kazakh; km khm khmer;
ko kor korean 한국어; lo lao; lt lit lithuanian; lv lav lvs latvian; ms msa zsm malay; my mya burmese;
nl nld dut dutch nederlands; no nb nor nob norwegian norsk; pl pol polish polski; pt por portuguese português;
ro ron romanian; ru rus russian русский; sk slk slovak; sl slv slovenian; sq sqi albanian; sr srp serbian;
sv swe swedish svenska; sw swa swh swahili; ta tam tamil; te tel telugu; th tha thai; tl tgl tagalog;
tr tur turkish; uk ukr ukrainian; ur urd urdu; vi vie vietnamese; zh zho chi cmn yue chinese 中文;
az aze azj azerbaijani; be bel belarusian; bs bos bosnian; eo epo esperanto; gu guj gujarati; ha hau hausa;
ht hat haitian; ig ibo igbo; jv jav javanese; kn kan kannada; ku kur kmr kurdish; ky kir kyrgyz; lb ltz luxembourgish;
mg mlg plt malagasy; mk mkd macedonian; ml mal malayalam; mn mon khk mongolian; mr mar marathi; mt mlt maltese;
ne nep npi nepali; or ori ory odia; pa pan punjabi; ps pus pbt pashto; rw kin kinyarwanda; si sin sinhala;
so som somali; ug uig uyghur; uz uzb uzn uzbek; xh xho xhosa; yo yor yoruba; zu zul zulu"""
_CODES = {name: names.split()[0] for names in _LANGUAGES.split(";") for name in names.split()}

UNSPACED_LANGUAGES = ("zh", "ja", "th", "lo", "km", "my", "bo", "dz")
#: For a character class: the scripts that have no spaces at all. Thai and its like have them between phrases.
CHINESE_OR_JAPANESE = r"\p{Han}\p{Hiragana}\p{Katakana}"
#: For a character class. Unicode's line break class SA is Thai, Lao, Khmer, Burmese and the Tai scripts.
UNSPACED = rf"{CHINESE_OR_JAPANESE}ー\p{{Line_Break=SA}}\p{{Tibetan}}\p{{Yi}}\p{{Javanese}}\p{{Balinese}}"
#: A character beside which a word has not ended
IN_WORD = rf"(?:(?![{UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}])"
#: A country's flag. \X would match it too, but counts back through all the flags before it each time.
FLAG = r"[\U0001f1e6-\U0001f1ff]{1,2}\p{M}*"
#: A word or a number, a character of a script without spaces, or any other sign. \X would join an Arabic number sign
#: to its number.
UNIT = regex.compile(
    rf"(?:\p{{Sc}}(?=\d))?{IN_WORD}+(?:(?:['’-]|(?<=\d)[.,:](?=\d)){IN_WORD}+)*|{FLAG}|\p{{GCB=Prepend}}|(?!\s)\X"
)

_UNSPACED = regex.compile(f"[{UNSPACED}]")
#: Unicode's tables keep these apart from the language that models mean by them.
_SAME = {"no": "nb"}
#: OPUS has codes of its own for these variants.
_VARIANTS = {"pob": "pt-BR", "zhs": "zh-Hans", "zht": "zh-Hant"}
#: The source language and the target language. Either may be unknown.
Direction = tuple[str | None, str | None]


class _Language(NamedTuple):
    code: str
    script: str | None


def plain_code(language: str) -> str:
    """``de`` for de, de-DE, deu_Latn and German."""
    first = re.split(r"[-_ (]", language.strip().casefold())[0]
    return _CODES.get(first, first)


def may_be_same(language: str | None, other: str | None) -> bool:
    """A language that is unknown fits any, and one without a script or a region fits all its variants."""
    if not (language and other):
        return True
    first, second = (re.split("[-_]", code.casefold())[1:] for code in (language, other))
    return plain_code(language) == plain_code(other) and (first == second or not (first and second))


def is_same_direction(direction: Sequence[str | None], other: Sequence[str | None]) -> bool:
    return all(map(may_be_same, direction, other))


def describe_directions(directions: Iterable[Sequence[str | None]]) -> str:
    return ", ".join(dict.fromkeys(" to ".join(code or "any language" for code in pair) for pair in directions))


def is_language(name: str) -> bool:
    """Whether the whole `name` is one of the usual languages, perhaps with a script or a region."""
    match = re.fullmatch(r"(\w+?)([-_][a-z]{4})?([-_]([a-z]{2}|\d{3}))?( \([^()]{2,30}\))?", name.strip().casefold())
    return bool(match and match[1] in _CODES)


def unspaced_characters(text: str) -> int:
    return 0 if text.isascii() else len(_UNSPACED.findall(text))


def model_code(wanted: str, codes: Collection[str], by_variant: bool = True) -> str | None:
    """Which of a model's `codes` means the language `wanted`. Without a script, that is its usual one.

    With `by_variant`, a code for the wanted region goes first, and a macrolanguage finds its one member.
    """
    if wanted in codes:
        return wanted
    language, region = _parsed(wanted), _region(wanted)
    same = [code for code in sorted(codes) if _parsed(code).code == language.code]
    same = same if by_variant else [code for code in same if code not in _VARIANTS]
    if is_member := by_variant and not same:
        same = [code for code in sorted(codes) if _macrolanguage(code) == language.code]
    fitting = [code for code in same if _parsed(code).script == language.script]
    if not fitting and len(same) == 1 and not re.search("[-_]", wanted):
        return same[0]
    if is_member and len(fitting) > 1:
        return None
    if by_variant:
        regions = ([code for code in fitting if _region(code) == choice] for choice in (region, None))
        fitting = next(filter(None, regions), fitting)
    # Several may fit, such as ara beside ara_Latn, or a macrolanguage beside its main member.
    return min(fitting, key=lambda code: (code.partition("_")[0] != wanted, len(code)), default=None)


def is_near_miss(wanted: str, code: str) -> bool:
    """Whether the `code` that `model_code` has chosen is of another variant of the language."""
    language, usual = _parsed(wanted), _likely(_parsed(wanted).code)
    # zh-TW is told by its script.
    is_regional = _region(wanted) not in (None, _region(code), _region(usual)) and language == _parsed(usual)
    return is_regional or language != _parsed(code)


def nearest_codes(wanted: str, codes: Collection[str]) -> list[str]:
    kin = [code for code in sorted(codes) if _macrolanguage(code) == _macrolanguage(wanted)]
    return kin or difflib.get_close_matches(wanted, codes, 5, 0)


def is_same_language(language: str, other: str) -> bool:
    return _parsed(language) == _parsed(other)


def english_name(code: str) -> str:
    """The name of a language, for a prompt. A capitalized word is taken for the name itself."""
    from babel import Locale

    if code.istitle() and len(code) > 3:
        return code
    language, english = _parsed(code), Locale("en")
    if name := english.languages.get(language.code):
        is_usual = language.script in (_parsed(language.code).script, None)
        return str(name) if is_usual else f"{name} ({english.scripts.get(language.script, language.script)})"
    raise UserError(f"The prompt needs the name of the language {code!r}, which is unknown. Give it, such as German.")


@functools.lru_cache(2**12)
def _parsed(code: str) -> _Language:
    # Every command imports this module, and few need babel.
    from babel.core import get_global

    first, *rest = re.split("[-_]", code := _VARIANTS.get(code, code))
    language = str(get_global("language_aliases").get(first.lower(), first.lower())).partition("_")[0]
    language = _SAME.get(language, language)
    usual = _likely("_".join([language, *map(str.upper, rest[-1:])])) or _likely(language)
    return _Language(language, _written_script(code) or _written_script(usual))


def _likely(code: str) -> str:
    """The code with its likeliest script and region, if those are known."""
    from babel.core import get_global

    return str(get_global("likely_subtags").get(code, ""))


def _macrolanguage(code: str) -> str:
    from langcodes.data_dicts import MACROLANGUAGES

    language = _parsed(code).code
    return _parsed(MACROLANGUAGES.get(language, language)).code


def _region(code: str) -> str | None:
    """mBART writes XX for none."""
    parts = re.split("[-_]", _VARIANTS.get(code, code).upper())[1:]
    return next((part for part in parts if re.fullmatch(r"(?!XX)[A-Z]{2}|\d{3}", part)), None)


def _written_script(code: str) -> str | None:
    return next((part.title() for part in re.split("[-_]", code)[1:] if len(part) == 4), None)
