"""A spreadsheet's numbers and dates as their cells show them. What depends on the viewer's settings is English."""

import datetime
import decimal
import locale
import re

_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|y+|m+|d+|h+|s+|[0#?][0#?,]*(?:\.[0#?]*,*)?(?:e[-+]0+)?|\.[0#?]+|.',
    re.IGNORECASE,
)
#: Excel shows these two of its built-in formats in the viewer's own order of day and month.
_OF_THE_VIEWER = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}
_ROUNDING = decimal.Context(prec=700, rounding=decimal.ROUND_HALF_UP)

Moment = datetime.datetime | datetime.date | datetime.time | datetime.timedelta


def shown_number(value: float, pattern: str) -> str:
    sections = _sections(pattern)
    # The sections are for positive numbers, negative ones, and zero.
    number = 1 if value < 0 else 2 if value == 0 else 0
    tokens, sign = (sections[number], "") if number < len(sections) else (sections[0], "-" if value < 0 else "")
    digits = [token for token in tokens if re.match(r"\.?[0#?]", token)]
    exact = decimal.Decimal(f"{abs(value):.15g}").scaleb(2 * tokens.count("%"))
    # Fractions and conditions are shown as plain numbers.
    if (digits and "/" in tokens) or re.search(r"\[[<>=]", pattern):
        return shown_number(value, "General")
    if len(digits) > 1:
        # Digits fill a pattern such as 000-0000 from the right.
        whole, shown = _digits(exact, "0" * "".join(digits).count("0")), list[str]()
        for token in reversed(digits[1:]):
            whole, shown = whole[: -len(token)], [whole[-len(token) :], *shown]
        parts = iter([whole, *shown])
    else:
        parts = iter(_digits(exact, token) for token in digits)
    general = f"{exact:f}" if not exact or 1e-9 <= exact < 1e15 else f"{exact:E}"
    texts = (
        next(parts) if token in digits else general if token.lower() in ("general", "@") else _literal(token)
        for token in tokens
    )
    return sign + "".join(texts).strip()


def shown_moment(value: Moment, pattern: str) -> str:
    tokens = _sections(_OF_THE_VIEWER.get(pattern, pattern))[0]
    start = datetime.datetime(1899, 12, 30)
    if isinstance(value, datetime.timedelta):
        moment = start + value
    elif isinstance(value, datetime.time):
        moment = datetime.datetime.combine(start, value)
    else:
        moment = value if isinstance(value, datetime.datetime) else datetime.datetime.combine(value, datetime.time())
    codes = [token.lower() for token in tokens]
    fields = [(place, code.strip("[]")[0]) for place, code in enumerate(codes) if re.match(r"\[?[ymdhs]+\]?$", code)]
    # After hours or before seconds, m is the minute.
    minutes = {
        place
        for number, (place, _) in enumerate(fields)
        if (number and fields[number - 1][1] == "h") or [kind for _, kind in fields[number + 1 : number + 2]] == ["s"]
    }
    language = re.search(r"\[\$[^\]-]*-([0-9a-fA-F]{3,8})\]", pattern)
    name = locale.windows_locale.get(int(language[1], 16) & 0xFFFF, "en") if language else "en"
    texts = []
    for place, (token, code) in enumerate(zip(tokens, codes, strict=True)):
        if re.fullmatch(r"\[(h+|m+|s+)\]", code):
            count = int((moment - start).total_seconds() // {"h": 3600, "m": 60, "s": 1}[code[1]])
            texts.append(str(count).zfill(len(code) - 2))
        elif re.fullmatch(r"\.0+", code):
            texts.append(f".{moment.microsecond:06}"[: len(code)])
        elif code == "am/pm" or code[0] in "ymdhs":
            texts.append(_field(moment, code, place in minutes, "am/pm" in codes, name))
        else:
            texts.append(_literal(token))
    return "".join(texts).strip()


def _field(moment: datetime.datetime, code: str, is_minute: bool, has_half_days: bool, language: str) -> str:
    from babel import dates, localedata

    if code == "am/pm":
        return "AM" if moment.hour < 12 else "PM"
    # In Unicode's notation
    if code[0] == "d" and len(code) > 2:
        field = "E" * min(len(code), 4)
    elif code[0] == "y":
        field = "yy" if len(code) <= 2 else "yyyy"
    elif code[0] == "m" and not (is_minute and len(code) <= 2):
        field = code[:5].upper()
    else:
        field = code[:2].upper() if code[0] == "h" and not has_half_days else code[:2]
    return dates.format_datetime(moment, field, locale=language if localedata.exists(language) else "en")


def _sections(pattern: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(pattern):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _digits(value: decimal.Decimal, pattern: str) -> str:
    """By a pattern such as ``#,##0.00`` or ``0.0E+00``. Each comma at its end divides by a thousand."""
    pattern, _, exponent = pattern.upper().partition("E")
    value = value.scaleb(-3 * (len(pattern) - len(pattern := pattern.rstrip(","))))
    whole, point, fraction = pattern.partition(".")
    power = value.adjusted() if exponent and value else 0
    rounded = _ROUNDING.quantize(value.scaleb(-power), decimal.Decimal(1).scaleb(-len(fraction)))
    before, _, after = f"{rounded:{',' if ',' in whole else ''}f}".partition(".")
    text = before.lstrip("0").zfill(whole.count("0")) + point + after.rstrip("0").ljust(fraction.count("0"), "0")
    return f"{text}E{power:+0{len(exponent)}}" if exponent else text


def _literal(token: str) -> str:
    """Colors and padding show nothing, and ``[$€-407]`` shows its currency."""
    if token.startswith("["):
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    return {'"': token[1:-1], "\\": token[1:], "_": "", "*": ""}.get(token[0], token)
