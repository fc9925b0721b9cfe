"""What can be told of a language without a model: its plain code, and whether it is written with spaces."""

import re
from collections.abc import Iterable, Sequence

import regex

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
#: A word, a character of a script without spaces, or any other sign. \X would join an Arabic number sign to its number.
UNIT = regex.compile(rf"{IN_WORD}+(?:['’-]{IN_WORD}+)*|{FLAG}|\p{{GCB=Prepend}}|(?!\s)\X")

_UNSPACED = regex.compile(f"[{UNSPACED}]")


def plain_code(language: str) -> str:
    """``de`` for de, de-DE, deu_Latn and German."""
    first = re.split(r"[-_ (]", language.strip().casefold())[0]
    return _CODES.get(first, first)


def may_be_same(one: str | None, other: str | None) -> bool:
    """A language that is unknown fits any, and one without a script or a region fits all its variants."""
    if not (one and other):
        return True
    first, second = (re.split("[-_]", code.casefold())[1:] for code in (one, other))
    return plain_code(one) == plain_code(other) and (first == second or not (first and second))


def is_same_direction(one: Sequence[str | None], other: Sequence[str | None]) -> bool:
    return all(map(may_be_same, one, other))


def describe_directions(directions: Iterable[Sequence[str | None]]) -> str:
    return ", ".join(dict.fromkeys(" to ".join(code or "any language" for code in one) for one in directions))


def is_language(name: str) -> bool:
    """Whether the whole `name` is one of the usual languages, perhaps with a script or a region."""
    match = re.fullmatch(r"(\w+?)([-_][a-z]{4})?([-_]([a-z]{2}|\d{3}))?( \([^()]{2,30}\))?", name.strip().casefold())
    return bool(match and match[1] in _CODES)


def unspaced_characters(text: str) -> int:
    return 0 if text.isascii() else len(_UNSPACED.findall(text))
