"""The demo's corpus: numbers below a million in English and German words.

There is something real to learn: German says "one and twenty", and "eins" becomes "ein" before a larger unit.
"""

import random

_ENGLISH = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
).split()
_ENGLISH_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
_GERMAN = (
    "null ein zwei drei vier fünf sechs sieben acht neun zehn elf zwölf dreizehn vierzehn fünfzehn sechzehn "
    "siebzehn achtzehn neunzehn"
).split()
_GERMAN_TENS = "zwanzig dreißig vierzig fünfzig sechzig siebzig achtzig neunzig".split()


def english(number: int) -> str:
    for unit, name in ((1000, "thousand"), (100, "hundred")):
        if number >= unit:
            count, rest = divmod(number, unit)
            link = "" if not rest else " and " if rest < 100 else " "
            return f"{english(count)} {name}{link}{english(rest) if rest else ''}"
    if number < 20:
        return _ENGLISH[number]
    tens, ones = divmod(number, 10)
    return _ENGLISH_TENS[tens - 2] + (f" {_ENGLISH[ones]}" if ones else "")


def german(number: int) -> str:
    """With spaces between the parts, which German itself writes as one word."""
    return _german_parts(number) + ("s" if number % 100 == 1 else "")


def _german_parts(number: int) -> str:
    for unit, name in ((1000, "tausend"), (100, "hundert")):
        if number >= unit:
            count, rest = divmod(number, unit)
            return f"{_german_parts(count)} {name}" + (f" {_german_parts(rest)}" if rest else "")
    if number < 20:
        return _GERMAN[number]
    tens, ones = divmod(number, 10)
    return (f"{_GERMAN[ones]} und " if ones else "") + _GERMAN_TENS[tens - 2]


def distinct_numbers(count: int) -> list[int]:
    """Always the same ones, in random order, with short ones far commoner than their share of a million."""
    generator = random.Random(0)
    numbers: set[int] = set()
    while len(numbers) < count:
        numbers.add(generator.randrange(10 ** generator.randint(2, 6)))
    return generator.sample(sorted(numbers), count)
