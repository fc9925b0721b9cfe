"""Cheap checks of a translation that need no reference."""

import collections
import statistics
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import regex

from sockeye_like.core.languages import UNIT
from sockeye_like.storage.lines import LineCount
from sockeye_like.tokenizers.markup import parse
from sockeye_like.tokenizers.spans import blanked

#: Each fault's name in results, and how a count of lines goes on
FAULTS = {
    "omission": "with a sentence or most of the line left out",
    "number": "with a changed number",
    "loop": "with a loop",
    "copy": "left untranslated",
    "placeholder": "with a lost placeholder or tag",
    "term": "without a term of the glossary",
}

#: A character of these scripts says about as much as so many letters.
_DENSE = {r"\p{Han}": 3.0, r"\p{Hangul}": 2.3, r"[\p{Hiragana}\p{Katakana}]": 1.4}
#: Shorter sources vary too much to be judged by their length.
_LEAST_LETTERS, _SPARE_LETTERS = 30, 20
#: Shares of the usual length: the least for any line, the least for one with fewer sentences, and the most
_LEAST_SHARE, _LEAST_SHARE_IF_FEWER, _MOST_SHARE = 0.45, 0.75, 2.5
_LEAST_COPIED_WORDS, _LINES_FOR_A_RATIO = 4, 20
_SENTENCE_END = regex.compile(r"""\p{Sentence_Terminal}["'”’»“)\s]*+\s["'„“«¿¡(\s]*+[\p{Lu}\p{Lo}\0]|[。！？]\p{L}""")
_SURE_END = regex.compile(r"""(?:[\p{Ll}\0]{3}\.|[!?])["'”’»“)]*+\s++["'„“«¿¡(]*+[\p{Lu}\p{Lo}]|[。！？।؟]\s*+\p{L}""")
_NUMBER = regex.compile(r"(?<![a-zA-Z\d])\d++(?:[.,:/'’٫٬]\d++|[ \xa0\u202f]\d{3}(?!\d))*+")
_THOUSANDS = regex.compile(r"(?<!^0)\D(?=\d{3}(?!\d))")
#: These count in ten thousands, so a large number gets other zeros.
_MYRIADS = regex.compile(r"[万萬億亿만억]")
_PLACEHOLDER = regex.compile(r"[$%#]?\{|%|</?[a-zA-Z]\w*[\s/>]")
_LONGEST_LOOP, _REPEATS = 12, 4


def faults_of(source: str, translation: str, usual_ratio: float = 1.0, may_copy: bool = False) -> tuple[str, ...]:
    """Names from `FAULTS`, other than a term. `usual_ratio` is that of a translation's `letters` to its source's."""
    spans = [list(parse(text)) for text in (source, translation)]
    given, written = blanked(source, spans[0]), blanked(translation, spans[1])
    expected, length = usual_ratio * letters(given), letters(written)
    is_judged = expected >= usual_ratio * _LEAST_LETTERS
    has_fewer = length < expected and len(_SENTENCE_END.findall(written)) < len(_SURE_END.findall(given))
    least = expected * (_LEAST_SHARE_IF_FEWER if has_fewer else _LEAST_SHARE) if is_judged else 0
    found = {
        # Translators also set words as code, so what they have marked up counts as written.
        "omission": (length < least and letters(translation) - letters(source) + letters(given) < least)
        or bool(expected and not translation.strip()),
        "number": _changes_a_number(source, translation),
        "loop": length > _MOST_SHARE * expected + _SPARE_LETTERS or (_loops(written) and not _loops(given)),
        "copy": not may_copy and _is_copy(given, written),
        "placeholder": any(
            _PLACEHOLDER.match(span.text) and not span.branches and span.text not in translation for span in spans[0]
        ),
    }
    return tuple(name for name in FAULTS if found.get(name))


def all_faults(of_parts: Iterable[Sequence[str]]) -> tuple[str, ...]:
    found = {name for faults in of_parts for name in faults}
    return tuple(name for name in FAULTS if name in found)


def letters(text: str) -> float:
    """A length that is about the same in any script."""
    count = sum(map(str.isalnum, text))
    if text.isascii():
        return count
    marks = len(regex.findall(r"\p{M}", text))
    return count + marks + sum((weight - 1) * len(regex.findall(script, text)) for script, weight in _DENSE.items())


def usual_ratio_of(sources: Sequence[str], translations: Sequence[str]) -> float:
    pairs = ((letters(source), letters(text)) for source, text in zip(sources, translations, strict=True))
    ratios = [length / given for given, length in pairs if given >= _LEAST_LETTERS and length]
    return statistics.median(ratios) if len(ratios) >= _LINES_FOR_A_RATIO else 1.0


class FaultCounts:
    def __init__(self) -> None:
        self.lines = 0
        self._by_fault = collections.defaultdict[str, LineCount](LineCount)

    def add(self, line: int, faults: Sequence[str]) -> None:
        self.lines += bool(faults)
        for name in faults:
            self._by_fault[name].add(line)

    def __str__(self) -> str:
        return "; ".join(self._by_fault[name].describe(FAULTS[name]) for name in FAULTS if name in self._by_fault)


def _changes_a_number(source: str, translation: str) -> bool:
    """A small number may become a word, but no other number."""
    given, written = (_NUMBER.findall(text) for text in (source, translation))
    if not given:
        return False
    has_myriads = bool(_MYRIADS.search(source + translation))
    lost, new = (list(_unmatched(*sides, has_myriads)) for sides in ((given, written), (written, given)))
    before, after = ({_value(number, has_myriads) for number in numbers} for numbers in (given, written))
    return bool(before - after and new) or any(len(number.strip("0")) > 2 for number in lost)


def _unmatched(numbers: Sequence[str], others: Sequence[str], has_myriads: bool) -> Iterator[str]:
    values = {_value(other, has_myriads) for other in others}
    groups = {group for other in others for group in _groups(other)}
    for number in numbers:
        # Dates and times have their parts in another order, with other signs, or by a clock of 24 hours.
        parts = ".".join(_groups(number)).rstrip(".").split(".")
        hour = int(parts[0] or 0) if len(parts[0]) <= 2 else -99
        first = {parts[0], *(str(other) for other in (hour + 12, hour - 12) if 0 < other <= 24)}
        if _value(number, has_myriads) not in values and not (first & groups and groups.issuperset(parts[1:])):
            yield number


def _groups(number: str) -> list[str]:
    """Its runs of digits in ASCII, without leading zeros. Thousands make no run of their own."""
    digits = "".join(str(unicodedata.digit(sign, sign)) for sign in number)
    return [group.lstrip("0") for group in regex.split(r"\D", _THOUSANDS.sub("", digits))]


def _value(number: str, has_myriads: bool) -> str:
    return "".join(_groups(number)).strip("0") if has_myriads else ".".join(_groups(number))


def _loops(text: str) -> bool:
    """Whether some words come many times in a row. A long phrase needs to come less often."""
    units = UNIT.findall(text.lower().replace("\0", "").replace("-", " "))
    if max(collections.Counter(units).values(), default=0) < _REPEATS - 1:
        return False
    for period in range(1, min(_LONGEST_LOOP, len(units) // 3) + 1):
        run, needed = 0, period * (_REPEATS - 1 - (period > 3))
        for unit, earlier in zip(units[period:], units, strict=False):
            run = run + 1 if unit == earlier else 0
            if run >= needed and unit[0].isalpha():
                return True
    return False


def _is_copy(given: str, written: str) -> bool:
    """Names and titles are rightly copied, and so only words in lower case or without case count."""
    words, others = (regex.findall(r"[\p{L}\p{M}]+", text) for text in (given, written))
    if words != others:
        return False
    plain = sum(len(word) > 1 and word == word.lower() for word in words)
    return plain >= _LEAST_COPIED_WORDS or letters(given) - len(given) > _LEAST_LETTERS
